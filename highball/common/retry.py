"""Waiting for something that may take arbitrarily long: retrying with back-off, and saying so now and then."""

import logging
import time

from highball.common.logs import ANY_RANK

log = logging.getLogger(__name__)

_LONGEST_SILENCE_SECONDS = 300.0


def backoff_seconds(failures: int, longest: float) -> float:
    """The pause after this many failures in a row. It doubles from 50 ms."""
    return min(longest, 0.05 * 2.0 ** min(failures, 20))


class WaitNotice:
    """Logs what is being waited for: first after `first_seconds`, and then at ever longer intervals."""

    def __init__(self, first_seconds: float) -> None:
        self._due = time.monotonic() + first_seconds
        self._interval = max(first_seconds, 15.0)

    def show(self, message: str) -> None:
        if time.monotonic() >= self._due:
            log.info("%s", message, extra=ANY_RANK)
            self._due = time.monotonic() + self._interval
            self._interval = min(2 * self._interval, _LONGEST_SILENCE_SECONDS)
