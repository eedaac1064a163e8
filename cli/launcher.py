"""Starting and supervising this machine's ranks."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from highball.cli import rank as one_rank
from highball.cli.process import exit_now, quiet_libraries
from highball.errors import HighballError, PeerError, Stopped
from highball.training.config import Config
from highball.training.stopping import ECHO_SECONDS, RELAYED, SIGNALS

_GRACE_SECONDS = 5.0  # For the first cause to show itself, and for other machines to hear of it.


class _Failure(NamedTuple):
    message: str
    exit_status: int = 1
    first_cause: bool = True
    orderly: bool = False  # The other ranks are ending in the same way, and must be left to it.


class JobFailed(HighballError):
    def __init__(self, failure: _Failure) -> None:
        super().__init__(failure.message)
        self.exit_status = failure.exit_status


def launch(config: Config, ranks: Sequence[int]) -> None:
    """Return when all ranks have finished. If one fails, end the rest and raise its cause."""
    quiet_libraries()
    # Where they can be, the ranks are forked after the slow imports, so they start at once and share that memory.
    importlib.import_module("highball.training.startup")
    from highball.comm.addresses import free_loopback_url

    whole_job = len(ranks) == config.layout.ranks
    if whole_job and config.network.dist_url is None and len(ranks) > 1:
        config = config.replace(dist_url=free_loopback_url())
    context: Any = multiprocessing.get_context(start_method(config))
    running: dict[int, tuple[Any, Connection]] = {}
    try:
        for rank in ranks:
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_run_rank, args=(config.replace(rank=rank), writer), name=f"rank {rank}")
            process.start()
            writer.close()
            running[rank] = process, reader
        failure = _supervise(running, whole_job)
    finally:
        for process, _ in running.values():
            _kill_with_children(process.pid)
            process.join()
    if failure:
        if sys.stdout.isatty():
            print("\x1b[?25h", flush=True)  # Rank 0's display may have died with the cursor hidden.
        raise JobFailed(failure)


def start_method(config: Config) -> str:
    """CUDA does not survive a fork, and an import may have touched it."""
    import torch

    on_cpu = config.layout.use_cuda is False or not (torch.version.cuda and torch.cuda.device_count())
    return "fork" if on_cpu and sys.platform == "linux" else "spawn"


def _supervise(running: dict[int, tuple[Any, Connection]], whole_job: bool) -> _Failure | None:
    signalled: list[float] = []

    def relay(number: int, frame: object) -> None:
        signalled.extend([] if number == RELAYED else [time.monotonic()])
        if signalled and signalled[-1] - signalled[0] > ECHO_SECONDS:
            raise JobFailed(_Failure("Stopped at once by a second signal."))
        for process, _ in running.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, RELAYED)

    handlers = {number: signal.signal(number, relay) for number in SIGNALS}
    failures: list[_Failure] = []
    deadline = None
    try:
        while running and (deadline is None or time.monotonic() < deadline):
            wait([handle for process, reader in running.values() for handle in (process.sentinel, reader)], 0.2)
            for rank, (process, reader) in list(running.items()):
                if reader.poll() or not process.is_alive():
                    failures += filter(None, [_outcome(rank, process, reader)])
                    del running[rank]
            if failures:
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
            if any(failure.orderly for failure in failures):
                deadline = None
            elif whole_job and any(failure.first_cause for failure in failures) and 0 not in running:
                break  # Rank 0 is given time to write its last metrics.
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return min(failures, key=lambda failure: not failure.first_cause, default=None)


def _outcome(rank: int, process: Any, reader: Connection) -> _Failure | None:
    failure: _Failure | None = None
    with contextlib.suppress(EOFError):
        failure = reader.recv() if reader.poll() else None
    process.join()
    if failure or not process.exitcode:
        return failure
    if process.exitcode > 0:
        return _Failure(f"Rank {rank} exited with status {process.exitcode}.")
    hint = " The system does that when memory runs out." if process.exitcode == -signal.SIGKILL else ""
    return _Failure(f"Rank {rank} was killed by {signal.Signals(-process.exitcode).name}.{hint}")


def _run_rank(config: Config, report: Connection) -> None:
    def exit_with_launcher() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    def stop_before_training(number: int, frame: object) -> None:
        report.send(_Failure("Stopped by a signal before training began."))
        exit_now(1)

    threading.Thread(target=exit_with_launcher, daemon=True).start()
    for number in SIGNALS:
        signal.signal(number, stop_before_training)
    try:
        one_rank.run(config)
    except HighballError as error:
        report.send(
            _Failure(str(error), error.exit_status, not isinstance(error, PeerError), isinstance(error, Stopped))
        )
    except BaseException:
        report.send(_Failure(f"Rank {config.layout.rank} crashed:\n{traceback.format_exc().rstrip()}"))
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
