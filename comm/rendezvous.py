"""Where the ranks of a job find each other, trade small JSON values, and learn who failed."""

import contextlib
import json
import logging
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from highball.comm.addresses import address_towards, interface_address, resolve
from highball.comm.config import NetworkConfig
from highball.comm.store import StoreClient, host_store
from highball.errors import HighballError, PeerError, UsageError, first_line
from highball.text import named_ranks

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
_FAREWELL_SECONDS = 3.0
_PATIENCE_SECONDS = 15.0
_LIVING = "living"


class Rendezvous:
    """A job of one rank has no store, and opens no socket."""

    def __init__(self, network: NetworkConfig, rank: int, size: int, attempt: str = "0") -> None:
        self.rank, self.size, self.timeout = rank, size, network.timeout
        self.address = interface_address(network.net_interface) if network.net_interface else "127.0.0.1"
        self.bytes_sent = 0
        self._failure: str | None = None
        self._closed = threading.Event()
        self._server: dist.Store | None = None
        if size == 1:
            return
        host, port = network.address()
        name, host = host, resolve(host)
        self._hint = ""
        # Debian's /etc/hosts gives a machine's own name a loopback address, which no other machine can reach.
        if host.startswith("127.") and name not in (host, "localhost"):
            if network.net_interface:
                host = self.address
            else:
                self._hint = f" {name} is a loopback address here: for other machines to connect, set --net-interface."
        if not network.net_interface:
            self.address = address_towards(host)
        if rank == 0:
            self._server = host_store(host, port)
        self.store = StoreClient(host, port, f"highball/{network.job_id}/{attempt}", network.timeout)
        if self.store.call(lambda store: store.add(f"joined/{rank}", 1)) > 1:
            raise UsageError(
                f"Job {network.job_id!r} on {self.store.where} already has a rank {rank}. Give each process its "
                "own --rank, and each job its own --job-id or port."
            )
        self.store.call(lambda store: store.add("present", 1))
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def gather(self, topic: str, value: Any, task: str = _LIVING) -> list[Any]:
        """Every rank's value, by rank. A busy rank is waited for while it sends a `pulse` for the task.

        Every rank has a heartbeat, which is the pulse of the default task.
        """
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        packed: Any = zlib.compress(json.dumps(value).encode())
        self.bytes_sent += len(packed)
        self.store.call(lambda store: store.set(keys[self.rank], packed))
        started = reviewed = time.monotonic()
        announce = task == _LIVING
        heard = dict.fromkeys(range(self.size), (0, started))
        while not self._unless_failed(lambda store: store.check(keys)):
            now = time.monotonic()
            time.sleep(min(0.2, 0.002 + (now - started) / 10))
            if now - reviewed < HEARTBEAT_SECONDS / 2:
                continue
            reviewed = now
            missing = self._unless_failed(lambda store: [r for r, key in enumerate(keys) if not store.check([key])])
            for rank, beats in self._beats(missing, task=task).items():
                if beats != heard[rank][0]:
                    heard[rank] = (beats, now)
            if silent := [rank for rank in missing if now - heard[rank][1] > self.timeout]:
                advice = "Check that every rank is running, with the same --dist-url and --job-id." + self._hint
                raise HighballError(
                    f"Waited {self.timeout:g} s (--timeout) for {named_ranks(silent)} of {self.size} on "
                    f"{self.store.where}. {advice if task == _LIVING else f'There was no progress in {task}.'}"
                )
            if announce and missing and now - started > _PATIENCE_SECONDS:
                log.info("Waiting for %s.", named_ranks(missing))
                announce = False
        return [json.loads(zlib.decompress(data)) for data in self._unless_failed(lambda store: store.multi_get(keys))]

    def pulse(self, task: str = _LIVING) -> None:
        if self.size > 1:
            self.store.call(lambda store: store.add(f"{task}/{self.rank}", 1))

    def agree(self, topic: str, settings: dict[str, Any]) -> None:
        """Refuse to go on unless every rank has the same settings."""
        first, *others = self.gather(topic, settings)
        for rank, theirs in enumerate(others, start=1):
            names = [name for name in {**first, **theirs} if first.get(name) != theirs.get(name)]
            if names:
                lines = [f"  {n}: {first.get(n)} on rank 0, but {theirs.get(n)} on rank {rank}" for n in names]
                raise UsageError(
                    "\n".join(["The ranks of a job must have the same settings, and these differ:", *lines])
                )

    def explain(self, error: PeerError) -> PeerError:
        """A broken link shows only a neighbour. Find the rank where the trouble began."""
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
                    return PeerError(f"No sign of life from {named_ranks(silent)}. {error}")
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
                report = json.dumps([self.rank, cause, getattr(error, "exit_status", 1)])
                self.store.call(lambda store: store.compare_set("failure", "", report), _FAREWELL_SECONDS)
            present = self.store.call(lambda store: store.add("present", -1), _FAREWELL_SECONDS)
            deadline = time.monotonic() + (_FAREWELL_SECONDS if error else self.timeout)
            while self._server is not None and present and time.monotonic() < deadline:
                time.sleep(0.02)
                present = self.store.call(lambda store: store.add("present", 0))
        self.store.close()
        self._server = None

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
            while not self._closed.is_set():
                self.pulse()
                self._failure = self._failure or self.store.read("failure")
                self._closed.wait(HEARTBEAT_SECONDS)
