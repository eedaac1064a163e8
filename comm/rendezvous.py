"""Where the ranks of a job find each other, trade small JSON values, and learn who failed."""

import contextlib
import itertools
import json
import logging
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from highball.comm.addresses import interface_address, own_address
from highball.comm.config import NetworkConfig
from highball.comm.secret import Secret
from highball.comm.store import StoreClient, host_store, is_listening, wait_for_listener
from highball.errors import HighballError, PeerError, UsageError, first_line
from highball.text import named_ranks

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
_FAREWELL_SECONDS = 3.0
_PATIENCE_SECONDS = 15.0
_CLOCK_READINGS = 100
_BEATS_BETWEEN_NOTICES = 3
_LIVING = "living"


class Rendezvous:
    """A job of one rank has no store, and opens no socket."""

    def __init__(
        self,
        network: NetworkConfig,
        rank: int,
        size: int,
        attempt: str = "0",
        secret: Secret | None = None,
        first: int = 0,
    ) -> None:
        """Ranks count from 0 here. To the user, they count from `first`."""
        self.rank, self.size, self.first, self.timeout = rank, size, first, network.timeout
        self.secret = secret or Secret()
        self.address = interface_address(network.net_interface) if network.net_interface else "127.0.0.1"
        self.bytes_sent = 0
        self._failure: str | None = None
        self._closed = threading.Event()
        self._server: dist.Store | None = None
        self._notice: Any = None
        self._notices: list[Any] = []
        if size == 1:
            return
        host, port, self.address, self._hint = own_address(network)
        if rank == 0 and not is_listening(host, port, 1):
            self._server = host_store(host, port)
        wait_for_listener(host, port, self.timeout)
        self.store = StoreClient(host, port, network.job_id, self.secret, self.timeout)
        self.store.enter(self._scope_of_this_launch(attempt) if self.store.standalone else attempt)
        if self.store.call(lambda store: store.add(f"joined/{rank}", 1)) > 1:
            raise UsageError(
                f"Job {network.job_id!r} on {self.store.where} already has a rank {first + rank}. Give each "
                "process its own --rank, and each job its own --job-id or port."
            )
        self.store.call(lambda store: store.add("present", 1))
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def _scope_of_this_launch(self, attempt: str) -> str:
        """A store that outlives jobs holds earlier launches too. The current one is where rank 0's heart beats."""
        deadline = time.monotonic() + self.timeout
        while True:
            self.store.enter(attempt)
            launch = self.store.call(lambda store: store.add("launches", 0))
            self.store.enter(f"{attempt}/{launch}")
            before = self._beats([0])
            time.sleep(1.5 * HEARTBEAT_SECONDS if launch else 0.1)
            if self._beats([0]) != before:
                return f"{attempt}/{launch}"
            self.store.enter(attempt)
            if self.rank == 0:
                return f"{attempt}/{self.store.call(lambda store: store.add('launches', 1))}"
            if time.monotonic() > deadline:
                raise HighballError(f"Waited {self.timeout:g} s (--timeout) for rank 0 on {self.store.where}.")

    def gather(self, topic: str, value: Any, task: str = _LIVING, reads: bool = True) -> list[Any]:
        """Every rank's value, by rank. A busy rank is waited for while it sends a `pulse` for the task.

        Every rank has a heartbeat, which is the pulse of the default task.
        """
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        packed: Any = zlib.compress(json.dumps(value).encode())
        self.bytes_sent += len(packed)
        self.store.call(lambda store: store.set(keys[self.rank], packed))
        if not reads:
            return []
        started = reviewed = time.monotonic()
        announce = task == _LIVING
        heard = dict.fromkeys(range(self.size), (0, started))
        while not self._unless_failed(lambda store: store.check(keys)):
            now = time.monotonic()
            time.sleep(min(0.2, 0.002 + (now - started) / 10))
            if now - reviewed < HEARTBEAT_SECONDS / 2:
                continue
            reviewed = now
            self.store.check_secret()
            missing = self._unless_failed(lambda store: [r for r, key in enumerate(keys) if not store.check([key])])
            for rank, beats in self._beats(missing, task=task).items():
                if beats != heard[rank][0]:
                    heard[rank] = (beats, now)
            if silent := [rank for rank in missing if now - heard[rank][1] > self.timeout]:
                advice = "Check that every rank is running, with the same --dist-url and --job-id." + self._hint
                raise HighballError(
                    f"Waited {self.timeout:g} s (--timeout) for {self._named(silent)} of {self.size} on "
                    f"{self.store.where}. {advice if task == _LIVING else f'There was no progress in {task}.'}"
                )
            if announce and missing and now - started > _PATIENCE_SECONDS:
                log.info("Waiting for %s.", self._named(missing))
                announce = False
        return [json.loads(zlib.decompress(data)) for data in self._unless_failed(lambda store: store.multi_get(keys))]

    def collect(self, topic: str, value: Any) -> list[Any]:
        """Like `gather`, but only the first rank waits and gets the values."""
        return self.gather(topic, value, reads=self.rank == 0)

    def pin(self, notice: Any) -> None:
        """The first rank hears of it within a few seconds."""
        self._notice = notice

    def notices(self) -> list[Any]:
        return self._notices

    def first_ranks_zero(self) -> float:
        """One moment, by this rank's `time.perf_counter`, to within half the quickest round trip to the store.

        The store has no clock, so the first rank posts its own for a while, and the others look.
        """
        if self.size == 1:
            return time.perf_counter()
        self.gather("clock/start", None)
        zero, estimates = time.perf_counter(), []
        for _ in range(_CLOCK_READINGS * (3 if self.rank == 0 else 1)):
            before = time.perf_counter()
            if self.rank == 0:
                self.store.call(lambda store: store.set("clock", str(time.perf_counter() - zero)))
                time.sleep(0.001)
            else:
                reading = float(self.store.call(lambda store: store.get("clock")))
                estimates.append((before + time.perf_counter()) / 2 - reading)  # A stale reading makes it too late.
                time.sleep(0.002)
        return min(estimates, default=zero)

    def pulse(self, task: str = _LIVING) -> None:
        if self.size > 1:
            self.store.call(lambda store: store.add(f"{task}/{self.rank}", 1))

    def agree(self, topic: str, settings: dict[str, Any]) -> None:
        """Refuse to go on unless every rank has the same settings."""
        first, *others = self.gather(topic, settings)
        for rank, theirs in enumerate(others, start=1):
            if any(first.get(name) != theirs.get(name) for name in {**first, **theirs}):
                raise differences(first, self.first, theirs, self.first + rank)

    def explain(self, error: PeerError) -> PeerError:
        """A broken link shows only a neighbour. Find the rank where the trouble began."""
        if self.size == 1:
            return error
        others = [rank for rank in range(self.size) if rank != self.rank]
        with contextlib.suppress(PeerError):  # With the store gone, the error is all that is known.
            self._failure = self._failure or self.store.read("failure", _FAREWELL_SECONDS)
            if self._failure is None:
                before = self._beats(others, _FAREWELL_SECONDS)
                time.sleep(2 * HEARTBEAT_SECONDS)
                silent = [
                    rank for rank, beats in self._beats(others, _FAREWELL_SECONDS).items() if beats == before[rank]
                ]
                self._failure = self.store.read("failure", _FAREWELL_SECONDS)
                if silent and self._failure is None:
                    return PeerError(f"No sign of life from {self._named(silent)}. {error}")
        return self._reported_failure() or error

    def close(self, error: BaseException | None = None) -> None:
        """Leave the job, telling the others why. The store's host stays until they have heard."""
        if self.size == 1:
            return
        self._closed.set()
        with contextlib.suppress(PeerError):  # Nobody is left to tell.
            if error is not None:
                known = isinstance(error, HighballError)
                cause = str(error) if known else f"{type(error).__name__}: {first_line(error)}"
                report = json.dumps([self.first + self.rank, cause, getattr(error, "exit_status", 1)])
                self.store.call(lambda store: store.compare_set("failure", "", report), _FAREWELL_SECONDS)
            present = self.store.call(lambda store: store.add("present", -1), _FAREWELL_SECONDS)
            deadline = time.monotonic() + (_FAREWELL_SECONDS if error else self.timeout)
            while self._server is not None and present and time.monotonic() < deadline:
                time.sleep(0.02)
                present = self.store.call(lambda store: store.add("present", 0))
        self.store.close()
        self._server = None

    def _named(self, ranks: list[int]) -> str:
        return named_ranks(self.first + rank for rank in ranks)

    def _unless_failed(self, request: Callable[[dist.Store], Any]) -> Any:
        if failure := self._reported_failure():
            raise failure
        return self.store.call(request)

    def _reported_failure(self) -> PeerError | None:
        if self._failure is None:
            return None
        rank, cause, exit_status = json.loads(self._failure)
        return PeerError(f"Rank {rank} stopped the job: {cause}", exit_status)

    def _beats(self, ranks: list[int], timeout: float | None = None, task: str = _LIVING) -> dict[int, int]:
        return self.store.call(lambda store: {rank: store.add(f"{task}/{rank}", 0) for rank in ranks}, timeout)

    def _beat(self) -> None:
        with contextlib.suppress(PeerError):  # Whoever needs the store next reports its loss.
            for beat in itertools.count():
                self.pulse()
                self._failure = self._failure or self.store.read("failure")
                if self._notice and beat % _BEATS_BETWEEN_NOTICES == 0:
                    self.store.call(self._trade_notices)
                if self._closed.wait(HEARTBEAT_SECONDS):
                    return

    def _trade_notices(self, store: dist.Store) -> None:
        store.set(f"notice/{self.rank}", json.dumps(self._notice))
        keys = [f"notice/{rank}" for rank in range(self.size)]
        if self.rank == 0 and store.check(keys):
            self._notices = list(map(json.loads, store.multi_get(keys)))


def differences(one: dict[str, Any], rank: int, other: dict[str, Any], other_rank: int) -> UsageError:
    one, other = json.loads(json.dumps([one, other]))
    names = [name for name in {**one, **other} if one.get(name) != other.get(name)]
    lines = [
        f"  {n}: {str(one.get(n))[:200]} on rank {rank}, but {str(other.get(n))[:200]} on rank {other_rank}"
        for n in names
    ]
    return UsageError("\n".join(["The ranks of a job must have the same settings, and these differ:", *lines]))
