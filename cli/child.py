"""A rank in a process of the launcher's, and what it reports back."""

import contextlib
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from highball.cli import rank as one_rank
from highball.cli.process import exit_now
from highball.errors import HighballError, PeerError, Stopped
from highball.training.config import Config
from highball.training.stopping import SIGNALS

if TYPE_CHECKING:
    from highball.tasks.supplied import Batches

_ADMITTED = "admitted"


class Failure(NamedTuple):
    message: str
    exit_status: int = 1
    first_cause: bool = True
    orderly: bool = False  # The other ranks are ending in the same way, and must be left to it.


class Job(NamedTuple):
    config: Config
    batches: "Batches | None" = None
    prepare: Callable[[], None] | None = None  # Run in the new process first.


class Child:
    def __init__(self, context: Any, job: Job, rank: int) -> None:
        self.rank, self.admitted = rank, False
        self.failure: Failure | None = None
        self._reader, writer = context.Pipe(duplex=False)
        own = job._replace(config=job.config.replace(rank=rank))
        self.process = context.Process(target=_run_rank, args=(own, writer), name=f"rank {rank}")
        self.process.start()
        writer.close()
        self.handles = (self.process.sentinel, self._reader)

    def has_ended(self) -> bool:
        alive = self.process.is_alive()
        with contextlib.suppress(EOFError):
            while not self.failure and self._reader.poll():
                message = self._reader.recv()
                self.admitted |= message == _ADMITTED
                self.failure = None if message == _ADMITTED else message
        if alive and not self.failure:
            return False
        self.process.join()
        self._reader.close()
        if (code := self.process.exitcode) and not self.failure:
            hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
            how = f"exited with status {code}." if code > 0 else f"was killed by {signal.Signals(-code).name}.{hint}"
            self.failure = Failure(f"Rank {self.rank} {how}")
        return True

    def kill(self) -> None:
        _kill_with_children(self.process.pid)
        self.process.join()


def _run_rank(job: Job, report: Connection) -> None:
    once = threading.RLock()

    def end(failure: Failure) -> NoReturn:
        once.acquire()
        report.send(failure)
        exit_now(1)

    def exit_with_launcher() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=exit_with_launcher, daemon=True).start()
    for number in SIGNALS:
        signal.signal(number, lambda *_: end(Failure("Stopped by a signal before training began.")))
    try:
        if job.prepare:
            job.prepare()
        one_rank.run(
            job.config, lambda why: end(Failure(why, first_cause=False)), lambda: report.send(_ADMITTED), job.batches
        )
    except HighballError as error:
        end(Failure(str(error), error.exit_status, not isinstance(error, PeerError), isinstance(error, Stopped)))
    except BaseException:
        end(Failure(f"Rank {job.config.layout.rank} crashed:\n{traceback.format_exc().rstrip()}"))
    exit_now(0)


def _kill_with_children(pid: int) -> None:
    """The children are wandb's service and the compiler's workers."""
    children = [child for listing in Path(f"/proc/{pid}/task").glob("*/children") for child in _numbers_in(listing)]
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    for child in children:
        _kill_with_children(child)


def _numbers_in(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split()]
    except OSError:  # The thread has ended.
        return []
