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
from highball.cli.rank import LONGEST_RESTART_PAUSE
from highball.common.errors import HighballError, Stopped, UsageError
from highball.common.logs import harmless
from highball.common.retry import backoff_seconds
from highball.training.config.run_config import Config
from highball.training.requests import ECHO_SECONDS, RELAYED, stop_signals

_GRACE_SECONDS = 5.0  # For the first cause to show itself, and for other machines to hear of it.


def launch(job: Job, ranks: Sequence[int], method: str | None = None) -> None:
    """Return when all ranks have finished. If one fails for good, end the rest and raise its cause."""
    quiet_libraries()
    method = method or start_method(job.config)
    if method == "fork":  # After the slow imports, so that the ranks start at once and share that memory.
        import_trainer()
    from highball.comm.control.addresses import free_loopback_url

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

    def start(self, rank: int, restarts: int = 0) -> None:
        config = self._job.config
        config = dataclasses.replace(config, environment=dataclasses.replace(config.environment, restarts=restarts))
        self.running[rank] = Child(self._context, self._job._replace(config=config), rank)

    @contextlib.contextmanager
    def relaying_signals(self) -> Iterator[None]:
        numbers = stop_signals() if threading.current_thread() is threading.main_thread() else ()
        handlers = {number: signal.signal(number, self._relay) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def supervise(self, whole_job: bool) -> Failure | None:
        """Wait for a job whose ranks never change. After a failure, the others get the time to save."""
        failures: list[Failure] = []
        failed_at = None
        while self.running:
            failures += [child.failure for child in self._ended() if child.failure]
            if not failures or any(failure.orderly for failure in failures):
                continue
            failed_at = failed_at or time.monotonic()
            cause_is_known = whole_job and any(failure.first_cause for failure in failures)
            if not any(self._may_still_report(child, failed_at, cause_is_known) for child in self.running.values()):
                break
        return min(failures, key=lambda failure: not failure.first_cause, default=None)

    def supervise_elastic(self) -> Failure | None:
        """Start ranks again until the run ends. Only a rank's own crashes count against --max-restarts."""
        config = self._job.config
        crashes = Counter[int]()
        restarts_in_a_row = Counter[int]()
        restart_at: dict[int, float] = {}
        given_up_at: dict[int, float] = {}
        failures = list[Failure]()
        finished: float | None = None
        while self.running or restart_at:
            for child in self._ended():
                failure, rank = child.failure, child.rank
                if failure is None:
                    finished = finished or (time.monotonic() if child.has_trained else None)
                    continue
                crashes[rank] += failure.first_cause
                restarts_in_a_row[rank] = 1 if child.has_trained else restarts_in_a_row[rank] + 1
                if finished or self._stopping or failure.orderly or rank in given_up_at:
                    failures.append(failure)
                elif failure.exit_status == 2 or crashes[rank] > config.elastic.max_restarts:
                    failures.append(failure)
                    others_go_on = failure.exit_status != 2 or any(c.has_trained for c in self.running.values())
                    lost = (
                        config.replace(rank=rank).layout.topology.replica_ranks
                        if others_go_on
                        else config.environment.launched
                    )
                    given_up_at |= dict.fromkeys(lost, time.monotonic())
                    if self.running.keys() - given_up_at.keys():
                        _tell(f"Giving up on rank {rank}: {failure.message}")
                else:
                    _tell(f"{failure.message} Starting rank {rank} again.")
                    restart_at[rank] = time.monotonic() + backoff_seconds(
                        restarts_in_a_row[rank], LONGEST_RESTART_PAUSE
                    )
            for rank in list(restart_at):
                if finished or self._stopping or rank in given_up_at:
                    del restart_at[rank]
                elif time.monotonic() > restart_at[rank]:
                    del restart_at[rank]
                    self.start(rank, restarts_in_a_row[rank])
            for rank, child in list(self.running.items()):
                # One that is still on its way when the run ends would find nobody, and begin a run of its own.
                too_late = finished and (not child.has_trained or time.monotonic() - finished > config.network.timeout)
                if too_late or (rank in given_up_at and not self._may_still_report(child, given_up_at[rank], True)):
                    self.running.pop(rank).kill()
        if finished:
            return None
        stopped = Failure("Stopped by a signal before training began.") if self._stopping else None
        return min(failures, key=lambda failure: (not failure.orderly, not failure.first_cause), default=stopped)

    def _may_still_report(self, child: Child, failed_at: float, cause_is_known: bool) -> bool:
        """Whether to go on waiting for a rank after another has failed."""
        config, now = self._job.config, time.monotonic()
        if child.last_saving and not child.is_frozen:
            return now < max(child.last_saving, failed_at) + 2 * config.network.timeout + _GRACE_SECONDS
        if child.has_trained and not child.is_frozen:
            return now < failed_at + config.elastic.heartbeat_timeout + _GRACE_SECONDS
        return not cause_is_known and not child.is_frozen and now < failed_at + _GRACE_SECONDS

    def _ended(self) -> list[Child]:
        wait([handle for child in self.running.values() for handle in child.handles], 0.1)
        return [self.running.pop(rank) for rank, child in list(self.running.items()) if child.has_ended()]

    def _relay(self, number: int, frame: object) -> None:
        self._stopping = True
        if number in (signal.SIGINT, signal.SIGTERM):
            self._signalled.append(time.monotonic())
        if self._signalled and self._signalled[-1] - self._signalled[0] > ECHO_SECONDS:
            raise HighballError("Stopped at once by a second signal.")
        for child in list(self.running.values()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.process.pid, RELAYED)
