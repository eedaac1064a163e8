"""Telling live ranks from dead ones, by heartbeats and by liveness probes.

A rank whose heartbeat stops counts as dead after a timeout. A liveness probe, which is a TCP connection to the rank's
listener, is quicker where the process has died but its machine has not: the kernel then refuses the connection.
"""

import contextlib
import errno
import selectors
import socket
import time
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum

from highball.comm.control.addresses import family_of, listen
from highball.common.background import Task

Endpoint = tuple[str, int]

# A firewall refuses connections too. So a refusal proves death only once the heartbeat has been silent this long.
_CONFIRMATION_SECONDS = 1.5


class Listener:
    """Accepts liveness probes. It tells each caller the address that it came from, which reveals NAT."""

    def __init__(self, address: str) -> None:
        self._socket = listen(address)
        self.endpoint: Endpoint = (address, self._socket.getsockname()[1])
        self._closed = False
        Task("listener", self._serve)

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This wakes `accept`.
        self._socket.close()

    def _serve(self) -> None:
        while not self._closed:
            try:
                connection, (address, *_) = self._socket.accept()
                with connection:
                    connection.send(address.encode())
            except OSError:  # The caller has hung up, or the listener was closed.
                time.sleep(0.01)


class Probe(Enum):
    ACCEPTED = "accepted"
    REFUSED = "the connection was refused"
    UNANSWERED = "there was no answer"


def probe(endpoints: Mapping[int, Endpoint], seconds: float) -> dict[int, Probe]:
    """Connect to all these ranks' listeners at once, and return the outcome for each."""
    by_error = {0: Probe.ACCEPTED, errno.ECONNREFUSED: Probe.REFUSED, errno.ECONNRESET: Probe.ACCEPTED}
    outcomes = dict.fromkeys(endpoints, Probe.UNANSWERED)
    with contextlib.ExitStack() as sockets, selectors.DefaultSelector() as selector:
        for rank, (address, port) in endpoints.items():
            connection = sockets.enter_context(socket.socket(family_of(address)))
            connection.setblocking(False)
            error = connection.connect_ex((address, port))
            if error == errno.EINPROGRESS:
                selector.register(connection, selectors.EVENT_WRITE, (rank, connection))
            else:
                outcomes[rank] = by_error.get(error, Probe.UNANSWERED)
        deadline = time.monotonic() + seconds
        while selector.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                rank, connection = key.data
                error = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                outcomes[rank] = by_error.get(error, Probe.UNANSWERED)
                selector.unregister(connection)
    return outcomes


def nat_explanation(own_address: str, listeners: Iterable[Endpoint]) -> str | None:
    """If one of these listeners sees this machine under another address than its own, say what that means."""
    for endpoint in listeners:
        with contextlib.suppress(OSError), socket.create_connection(endpoint, 2) as connection:
            seen_as = connection.recv(64).decode(errors="replace")
            if seen_as and seen_as != connection.getsockname()[0]:
                return (
                    f"is behind NAT: its address is {own_address}, but the others see it as {seen_as}, and cannot "
                    "connect to it. Put all the machines on a VPN, such as Tailscale or WireGuard."
                )
    return None


@dataclass
class _Record:
    heartbeat: Hashable
    changed_at: float
    has_changed: bool = False  # One heartbeat alone may be left over from a process that is long dead.
    last_probe: Probe = Probe.ACCEPTED
    failing_since: float | None = None  # The start of an unbroken series of failed probes.


class FailureDetector:
    """Keeps what one rank has seen of the others' heartbeats and listeners. All times are this rank's own."""

    def __init__(self, world_size: int, timeout: float) -> None:
        self._world_size = world_size
        self._timeout = timeout
        self._records: dict[int, _Record] = {}
        self._observed_at = time.monotonic()
        self._listening_since = time.monotonic()

    def restart_clocks(self) -> None:
        """Forget the silence so far, because this rank could not have heard anything."""
        self._listening_since = time.monotonic()

    def observe(self, heartbeats: Mapping[int, Hashable]) -> None:
        now = time.monotonic()
        if now - self._observed_at > max(self._timeout / 2, 1.0):
            self.restart_clocks()  # This rank was suspended, or the store was slow.
        self._observed_at = now
        for rank, heartbeat in heartbeats.items():
            record = self._records.setdefault(rank, _Record(heartbeat, now))
            if record.heartbeat != heartbeat:
                record.heartbeat = heartbeat
                record.changed_at = now
                record.has_changed = True

    def record_probes(self, outcomes: Mapping[int, Probe], started_at: float) -> None:
        for rank, outcome in outcomes.items():
            record = self._records[rank]
            record.last_probe = outcome
            record.failing_since = None if outcome is Probe.ACCEPTED else record.failing_since or started_at

    def forget_probes(self, rank: int) -> None:
        """Call this when a new process has taken the rank."""
        if rank in self._records:
            self.record_probes({rank: Probe.ACCEPTED}, 0)

    def silence(self, rank: int) -> float:
        """The seconds for which the rank's heartbeat has not changed."""
        changed_at = self._records[rank].changed_at if rank in self._records else 0
        return max(0.0, self._observed_at - max(changed_at, self._listening_since))

    def refuses(self, rank: int) -> bool:
        return rank in self._records and self._records[rank].last_probe is Probe.REFUSED

    def seconds_unreachable(self, rank: int) -> float:
        since = self._records[rank].failing_since if rank in self._records else None
        return 0.0 if since is None else time.monotonic() - since

    def dead(self) -> set[int]:
        return {
            rank
            for rank in range(self._world_size)
            if self.silence(rank) > (min(_CONFIRMATION_SECONDS, self._timeout) if self.refuses(rank) else self._timeout)
        }

    def alive(self) -> set[int]:
        """Ranks whose heartbeat has been seen to change, and has not stopped since. A rank may be in neither set."""
        return {rank for rank, record in self._records.items() if record.has_changed} - self.dead()
