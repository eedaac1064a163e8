"""Telling the living from the dead: by heartbeats, and at once where a dead process's port refuses connections."""

import contextlib
import errno
import selectors
import socket
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from highball.comm.addresses import family_of, listen
from highball.comm.elastic.roll import Status

_MISSES = 3  # Knocks in a row without an answer, before a living rank counts as unreachable.


class _Seen(NamedTuple):
    id: str
    beat: int
    when: float
    moved: bool


def knock(doors: Mapping[int, list], seconds: float) -> dict[int, bool | None]:
    """By rank: True if its port accepts, False if it refuses, and None without an answer."""
    answers: dict[int, bool | None] = dict.fromkeys(doors)
    with contextlib.ExitStack() as sockets, selectors.DefaultSelector() as selector:
        for rank, (address, port) in doors.items():
            probe = sockets.enter_context(socket.socket(family_of(address)))
            probe.setblocking(False)
            if (code := probe.connect_ex((address, port))) in (0, errno.EINPROGRESS):
                selector.register(probe, selectors.EVENT_WRITE, (rank, probe))
            answers[rank] = False if code == errno.ECONNREFUSED else None
        deadline = time.monotonic() + seconds
        while selector.get_map() and (left := deadline - time.monotonic()) > 0:
            for rank, probe in (key.data for key, _ in selector.select(left)):
                answers[rank] = {0: True, errno.ECONNREFUSED: False}.get(
                    probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                )
                selector.unregister(probe)
    return answers


class Watch:
    def __init__(self, address: str, ranks: int, timeout: float) -> None:
        self._listener, self._ranks, self._timeout = listen(address), ranks, timeout
        self._listener.setblocking(False)
        self.door = [address, self._listener.getsockname()[1]]
        self._seen: dict[int, _Seen] = {}
        self._refusing: dict[int, str] = {}
        self._misses = Counter[int]()
        self._looked = self._since = time.monotonic()

    def restart_clocks(self) -> None:
        self._since = time.monotonic()

    def observe(self, statuses: Mapping[int, Status]) -> None:
        now = time.monotonic()
        if now - self._looked > self._timeout / 2:  # The silence may be this rank's own, or the store's.
            self._since = now
        self._looked = now
        for rank, status in statuses.items():
            seen = self._seen.get(rank)
            if seen is None or (seen.id, seen.beat) != (status.id, status.beat):
                self._seen[rank] = _Seen(status.id, status.beat, now, moved=seen is not None)
                self._refusing.pop(rank, None)
        with contextlib.suppress(OSError):
            while True:
                self._listener.accept()[0].close()

    def quiet(self, statuses: Mapping[int, Status], seconds: float) -> list[int]:
        return [
            rank for rank in statuses if self._looked - self._seen[rank].when >= seconds and rank not in self._refusing
        ]

    def check_doors(self, doors: Mapping[int, list], seconds: float) -> None:
        for rank, answer in knock(doors, seconds).items():
            self._misses[rank] = self._misses[rank] + 1 if answer is None else 0
            if answer is False:
                self._refusing[rank] = self._seen[rank].id if rank in self._seen else ""

    def unreachable(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if self._misses[rank] >= _MISSES]

    def forget_misses(self) -> None:
        self._misses.clear()

    def verdicts(self, statuses: Mapping[int, Status]) -> tuple[set[int], set[int]]:
        """The ranks that are alive, and those that are dead."""
        heard = {
            rank: max(self._since, self._seen[rank].when if rank in self._seen else 0) for rank in range(self._ranks)
        }
        dead = {rank for rank, when in heard.items() if self._looked - when > self._timeout} | set(self._refusing)
        return {rank for rank in statuses if self._seen[rank].moved} - dead, dead
