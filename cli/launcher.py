"""Starting and supervising this machine's ranks."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait

from highball.cli.child import Child, Failure, Job
from highball.cli.process import import_trainer, quiet_libraries
from highball.errors import HighballError, Stopped, UsageError
from highball.logs import harmless
from highball.training.config import Config
from highball.training.stopping import ECHO_SECONDS, RELAYED, SIGNALS

_GRACE_SECONDS = 5.0  # For the first cause to show itself, and for other machines to hear of it.


def launch(job: Job, ranks: Sequence[int], method: str | None = None) -> None:
    """Return when all ranks have finished. If one fails for good, end the rest and raise its cause."""
    quiet_libraries()
    method = method or start_method(job.config)
    if method == "fork":  # After the slow imports, so that the ranks start at once and share that memory.
        import_trainer()
    from highball.comm.addresses import free_loopback_url

    config = dataclasses.replace(
        job.config, environment=dataclasses.replace(job.config.environment, launched=tuple(ranks))
    )
    if len(ranks) == config.layout.ranks and config.network.dist_url is None:
        config = config.replace(dist_url=free_loopback_url())
    launcher = _Launcher(job._replace(config=config), method)
    try:
        for rank in ranks:
            launcher.start(rank)
        with launcher.relaying_signals():
            whole_job = len(ranks) == config.layout.ranks
            failure = launcher.supervise_elastic() if config.elastic.elastic else launcher.supervise(whole_job)
    finally:
        for child in launcher.running.values():
            child.kill()
    if failure:
        if sys.stdout.isatty():
            print("\x1b[?25h", flush=True)  # Rank 0's display may have died with the cursor hidden.
        kind = UsageError if failure.exit_status == 2 else Stopped if failure.orderly else HighballError
        raise kind(failure.message)


def start_method(config: Config) -> str:
    """CUDA does not survive a fork, and an import may have touched it."""
    import torch

    on_cpu = config.layout.use_cuda is False or not (torch.version.cuda and torch.cuda.device_count())
    return "fork" if on_cpu and sys.platform == "linux" else "spawn"


def _tell(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)


class _Launcher:
    def __init__(self, job: Job, method: str) -> None:
        self._job, self._context = job, multiprocessing.get_context(method)
        self.running: dict[int, Child] = {}
        self._signalled: list[float] = []
        self._stopping = False

    def start(self, rank: int) -> None:
        self.running[rank] = Child(self._context, self._job, rank)

    @contextlib.contextmanager
    def relaying_signals(self) -> Iterator[None]:
        numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
        handlers = {number: signal.signal(number, self._relay) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def supervise(self, whole_job: bool) -> Failure | None:
        failures: list[Failure] = []
        deadline = None
        while self.running and (deadline is None or time.monotonic() < deadline):
            failures += [child.failure for child in self._ended() if child.failure]
            if failures:
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
            if any(failure.orderly for failure in failures):
                deadline = None
            elif whole_job and any(failure.first_cause for failure in failures) and 0 not in self.running:
                break  # Rank 0 is given time to write its last metrics.
        return min(failures, key=lambda failure: not failure.first_cause, default=None)

    def supervise_elastic(self) -> Failure | None:
        """A rank that was dropped is not at fault, so only its fruitless starts count against it."""
        config = self._job.config
        restarts = Counter[int]()
        failures = list[Failure]()
        finished: float | None = None
        while self.running:
            for child in self._ended():
                failure, rank = child.failure, child.rank
                if failure is None:
                    finished = finished or (time.monotonic() if child.admitted else None)
                    continue
                restarts[rank] += failure.first_cause or not child.admitted
                if finished or self._stopping or failure.orderly:
                    failures.append(failure)
                elif failure.exit_status == 2 or restarts[rank] > config.elastic.max_restarts:
                    failures.append(failure)
                    healthy = failure.exit_status != 2 or any(other.admitted for other in self.running.values())
                    self._dismiss(config.replace(rank=rank).layout.siblings if healthy else list(self.running))
                    if self.running:
                        _tell(f"Giving up on rank {rank}: {failure.message}")
                else:
                    _tell(f"{failure.message} Starting rank {rank} again.")
                    self.start(rank)
            if finished:  # One that is still on its way would find nobody, and begin a run of its own.
                late = time.monotonic() - finished > config.network.timeout
                self._dismiss([rank for rank, child in self.running.items() if late or not child.admitted])
        return None if finished else min(failures, key=lambda f: (not f.orderly, not f.first_cause), default=None)

    def _dismiss(self, ranks: Sequence[int]) -> None:
        for rank in self.running.keys() & ranks:
            self.running.pop(rank).kill()

    def _ended(self) -> list[Child]:
        wait([handle for child in self.running.values() for handle in child.handles], 0.2)
        return [self.running.pop(rank) for rank, child in list(self.running.items()) if child.has_ended()]

    def _relay(self, number: int, frame: object) -> None:
        self._stopping = True
        if number != RELAYED:
            self._signalled.append(time.monotonic())
        if self._signalled and self._signalled[-1] - self._signalled[0] > ECHO_SECONDS:
            raise HighballError("Stopped at once by a second signal.")
        for child in list(self.running.values()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.process.pid, RELAYED)
