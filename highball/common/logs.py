"""What a run says. Only one rank talks, unless a message is about one rank's own trouble."""

import logging
import re
import sys

ANY_RANK = {"any_rank": True}  # As `extra`, for such a message.


def harmless(text: str) -> str:
    """Users' text stays text: control characters cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: repr(found[0])[1:-1], text)


class _Printer(logging.Handler):
    def __init__(self, rank: int, results_on_stdout: bool, speaks: bool) -> None:
        super().__init__()
        self._rank, self._results_on_stdout, self.speaks = rank, results_on_stdout, speaks

    def emit(self, record: logging.LogRecord) -> None:
        if not (self.speaks or hasattr(record, "any_rank")):
            return
        warning = record.levelno >= logging.WARNING
        label = ("Warning: " if warning else "") + (
            f"(rank {self._rank}) " if self._rank and hasattr(record, "any_rank") else ""
        )
        # The streams are looked up each time, as the progress display replaces them.
        stream = sys.stderr if warning or self._results_on_stdout else sys.stdout
        try:
            stream.write(f"{label}{harmless(self.format(record))}\n")
            stream.flush()
        except (OSError, UnicodeError):
            self.handleError(record)  # A closed terminal must not end a run.


def print_logs(rank: int = 0, results_on_stdout: bool = False, speaks: bool = True) -> None:
    logger = logging.getLogger("highball")
    logger.handlers = [_Printer(rank, results_on_stdout, speaks)]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def speak(speaks: bool) -> None:
    """In an elastic job, the rank that talks changes."""
    for handler in logging.getLogger("highball").handlers:
        if isinstance(handler, _Printer):
            handler.speaks = speaks
