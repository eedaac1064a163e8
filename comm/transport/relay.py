"""The transport between the stages of a chained pipeline. They only dial out, so their host passes messages on.

A `Relay` is one machine's stream to the host, for one generation of its pipeline. Nothing is acknowledged or sent
again: if any stream breaks, the host begins a new generation, and the stages take the update once more.
"""

import itertools
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.client import HostClient
from highball.comm.rpc.wire import RELAY_PIECE_BYTES, require
from highball.comm.transport.group import ConnectionLost, Work
from highball.common.background import Task
from highball.common.errors import HighballError

Route = tuple[int, int]  # The other stage, and a channel. Messages on one route arrive in order.


class Relay:
    """Sends never wait. Messages are kept as they arrive, up to `max_bytes`, and `on_arrival` is given their route."""

    def __init__(
        self, client: HostClient, opening: pb.RelayPiece, max_bytes: int, on_arrival: Callable[[Route], None]
    ) -> None:
        self.generation = opening.generation
        self.failure = ""  # Why it is closed, once it is.
        self._max_bytes = max_bytes
        self._on_arrival = on_arrival
        self._outgoing: queue.SimpleQueue[pb.RelayPiece | None] = queue.SimpleQueue()
        self._outgoing.put(opening)
        self._changed = threading.Condition()
        self._held_bytes = 0
        self._messages: dict[tuple[Route, int], bytearray] = {}  # By their number on their route.
        self._claimed: dict[Route, int] = defaultdict(int)
        Task("relay", lambda: self._receive_all(client))

    def send(self, route: Route, data: bytes | memoryview) -> None:
        if self.failure:
            raise ConnectionLost(self.failure)
        stage, channel = route
        for start in range(0, len(data), RELAY_PIECE_BYTES):
            stop = start + RELAY_PIECE_BYTES
            self._outgoing.put(
                pb.RelayPiece(stage=stage, channel=channel, data=bytes(data[start:stop]), last=stop >= len(data))
            )

    def has_message(self, route: Route) -> bool:
        return (route, self._claimed[route]) in self._messages

    def receive(self, route: Route, timeout: float) -> Callable[[], bytearray]:
        """Claim the route's next message. Return a function that waits for it."""
        key = (route, self._claimed[route])
        self._claimed[route] += 1

        def wait() -> bytearray:
            with self._changed:
                self._changed.wait_for(lambda: key in self._messages or self.failure, timeout)
                if key not in self._messages:
                    raise ConnectionLost(self.failure or f"nothing arrived for {timeout:g} s (--timeout)")
                self._held_bytes -= len(self._messages[key])
                return self._messages.pop(key)

        return wait

    def close(self, reason: str) -> None:
        """Make the waits fail. Any thread may call this."""
        with self._changed:
            self.failure = self.failure or reason
            self._changed.notify_all()
        self._outgoing.put(None)

    def _receive_all(self, client: HostClient) -> None:
        arriving: dict[Route, bytearray] = defaultdict(bytearray)
        numbers: dict[Route, itertools.count[int]] = defaultdict(itertools.count)
        try:
            for piece in client.stream("Relay", iter(self._outgoing.get, None)):
                route = (piece.stage, piece.channel)
                data = piece.data
                arriving[route] += data
                with self._changed:
                    self._held_bytes += len(data)
                    require(data and self._held_bytes <= self._max_bytes, "amount of data for this stage")
                    if piece.last:
                        self._messages[route, next(numbers[route])] = arriving.pop(route)
                        self._changed.notify_all()
                if piece.last:
                    self._on_arrival(route)
            self.close("the host has regrouped the pipeline")
        except HighballError as error:  # If it is one that lasts, the site's reports meet it too, and end the site.
            self.close(str(error))


class RelayTransport:
    """Carries one group's tensors on one channel of whichever relay is current. `stages` lists the group's members."""

    posts_early = True

    def __init__(
        self, current: Callable[[], Relay], channel: int, stages: Sequence[int], index: int, timeout: float
    ) -> None:
        self._current = current
        self._routes = [(stage, channel) for stage in stages]
        self._index = index
        self._timeout = timeout

    def all_reduce(self, tensor: Tensor) -> list[Work]:
        """Every member sends its term to all, which takes one trip where a ring would take several."""
        terms = [tensor.clone() for _ in self._routes]
        incoming = {peer: term.view(torch.uint8) for peer, term in enumerate(terms) if peer != self._index}
        works = self.exchange(dict.fromkeys(incoming, tensor.view(torch.uint8)), incoming, lone=False)
        return [*works, Work(lambda: torch.sum(torch.stack(terms), dim=0, out=tensor))]

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], lone: bool) -> list[Work]:
        relay = self._current()
        for peer, tensor in outgoing.items():
            relay.send(self._routes[peer], tensor.cpu().numpy().data)
        return [
            Work(partial(_fill, tensor, relay.receive(self._routes[peer], self._timeout)), [peer])
            for peer, tensor in incoming.items()
        ]


def _fill(tensor: Tensor, wait: Callable[[], bytearray]) -> None:
    message = wait()
    if len(message) != len(tensor):
        raise ConnectionLost(f"it sent {len(message)} bytes where {len(tensor)} were due")
    tensor.copy_(torch.frombuffer(message, dtype=torch.uint8))
