"""Measuring the link to another machine, over plain TCP."""

import contextlib
import socket
import struct
import time
from typing import NamedTuple

from highball.comm.control.addresses import listen
from highball.common.background import Task

_PING, _FLOOD = b"p", b"f"
_SECONDS = 1.0
_BLOCK = bytes(64 << 10)


class Reading(NamedTuple):
    mbit: float
    round_trip_ms: float


class LinkMeter:
    """The far end: it echoes pings, and says how fast a flood arrives."""

    def __init__(self, address: str) -> None:
        self._listener = listen(address)
        self.door = [address, self._listener.getsockname()[1]]
        Task("link meter", self._serve)

    def _serve(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            with connection, contextlib.suppress(OSError):  # The other end reports what went wrong.
                connection.settimeout(10)
                while (request := connection.recv(1)) == _PING:
                    connection.sendall(_PING)
                if request == _FLOOD:
                    connection.sendall(struct.pack("<d", _arrival_rate(connection)))
                    while connection.recv(1 << 20):
                        pass


def _arrival_rate(connection: socket.socket) -> float:
    """The first half of the time is TCP's slow start and a shaper's burst, and is left out."""
    for _ in range(2):
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < _SECONDS and (data := connection.recv(1 << 20)):
            count += len(data)
    return count / (time.perf_counter() - started)


def measure(address: str, port: int, timeout: float) -> Reading:
    """Raises OSError if there is no way through."""
    with socket.create_connection((address, port), timeout) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        trips = []
        for _ in range(5):
            started = time.perf_counter()
            connection.sendall(_PING)
            connection.recv(1)
            trips.append(time.perf_counter() - started)
        connection.sendall(_FLOOD)

        def flood() -> None:
            with contextlib.suppress(OSError):  # It ends when the connection is shut.
                while True:
                    connection.sendall(_BLOCK)

        Task("link meter", flood)
        connection.settimeout(timeout + 2 * _SECONDS)
        answer = connection.recv(8, socket.MSG_WAITALL)
        drop_what_is_queued = struct.pack("ii", 1, 0)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, drop_what_is_queued)
        connection.shutdown(socket.SHUT_RDWR)
    if len(answer) < 8:
        raise ConnectionError("the connection was closed")
    return Reading(struct.unpack("<d", answer)[0] / 125e3, 1e3 * min(trips))
