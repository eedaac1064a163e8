"""A stream of JSON and raw tensors between two ranks, each end on a thread of its own."""

import json
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from highball.comm.transport.gloo import PIECE_BYTES
from highball.comm.transport.group import Group
from highball.common.background import Task
from highball.common.errors import PeerError
from highball.common.state_lock import STATE_LOCK

MAX_JSON_BYTES = 64 << 20
Item = tuple[Any, list[Tensor]]


class Sender:
    """Whatever is queued leaves as one parcel, so a long link's delay is not paid for each item."""

    def __init__(self, connect: Callable[[], Group], first: Item, listening: Callable[[], bool]) -> None:
        self._listening = listening
        self._first_bytes = sum(tensor.nbytes for tensor in first[1])
        self._changed = threading.Condition()
        self._queued = list[Item]()
        self._backlog = 0
        self._group: Group | None = None
        self._closed = False
        held = [first]
        Task("state transfer", lambda: self._run(connect, held))

    def put(self, item: Item) -> None:
        """This waits once the backlog is as large as the first item: the link is then too slow to catch up over."""
        with STATE_LOCK.released(), self._changed:
            while not self._closed and self._backlog > max(self._first_bytes, 64 << 20):
                if self._listening():
                    self._changed.wait(0.2)
                else:
                    self.close()
            if not self._closed:
                self._queued.append(item)
                self._backlog += sum(tensor.nbytes for tensor in item[1])
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed, self._queued = True, []
            self._changed.notify_all()
        if self._group:
            self._group.abort()

    def _run(self, connect: Callable[[], Group], items: list[Item]) -> None:
        try:
            self._group = group = connect()
            _send(group, items, joined=False)
            items.clear()
            while not self._closed:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed or self._queued)
                    items, self._queued, self._backlog = self._queued, [], 0
                    self._changed.notify_all()
                _send(group, items, joined=True)
        except PeerError:
            pass  # The newcomer has what it needs, or is gone. Either way its status tells.
        finally:
            self.close()


def _send(group: Group, items: Sequence[Item], joined: bool) -> None:
    text = json.dumps([[facts, [tensor.nbytes for tensor in tensors]] for facts, tensors in items]).encode()
    tensors = [tensor.view(torch.uint8) for _, own in items for tensor in own]
    parts = [torch.tensor([len(text)]), torch.frombuffer(bytearray(text), dtype=torch.uint8)]
    parts += [torch.cat(tensors)] if joined and tensors else tensors
    for transfer in [group.send(part, group.peers[0]) for part in parts]:
        transfer.wait()


class Receiver:
    def __init__(self, group: Group, most_bytes: int, on_progress: Callable[[], None]) -> None:
        self._on_progress = on_progress
        self._group, self._most_bytes = group, most_bytes
        self._parcels: queue.SimpleQueue[list[Item] | PeerError] = queue.SimpleQueue()

    def first(self, targets_for: Callable[[Any], list[Tensor]]) -> Any:
        """The first item's facts. Its tensors arrive in place."""
        ((facts, sizes),) = self._contents()
        targets = targets_for(facts)
        if sizes != [target.nbytes for target in targets]:
            raise PeerError(f"The state that rank {self._peer} offers does not have this model's sizes.")
        hosts = [target.cpu() for target in targets]
        parts = [part for host in hosts for part in host.view(torch.uint8).split(PIECE_BYTES)]
        for transfer in [self._group.receive(part, self._group.peers[0]) for part in parts]:
            transfer.wait()
            self._on_progress()
        for target, host in zip(targets, hosts, strict=True):
            target.copy_(host)
        Task("state transfer", self._run)
        return facts

    def parcel(self, seconds: float) -> list[Item]:
        """Empty if none has come in time."""
        try:
            parcel = self._parcels.get(timeout=seconds)
        except queue.Empty:
            return []
        if isinstance(parcel, PeerError):
            raise parcel
        return parcel

    @property
    def _peer(self) -> int:
        return self._group.ranks[self._group.peers[0]]

    def _run(self) -> None:
        try:
            while True:
                contents = self._contents()
                sizes = [size for _, own in contents for size in own]
                parts = iter(self._bytes(sum(sizes), self._most_bytes).split(sizes) if sizes else ())
                self._parcels.put([(facts, [next(parts).clone() for _ in own]) for facts, own in contents])
        except PeerError as error:
            self._parcels.put(error)

    def _contents(self) -> list[Any]:
        length = int(self._bytes(8, 8).view(torch.int64))
        contents: list[Any] = json.loads(self._bytes(length, MAX_JSON_BYTES).numpy().tobytes())
        return contents

    def _bytes(self, count: int, most: int) -> Tensor:
        if not 0 <= count <= most:
            raise PeerError(f"Rank {self._peer} declared a message of {count:,} bytes, and the limit is {most:,}.")
        buffer = torch.empty(count, dtype=torch.uint8)
        self._group.receive(buffer, self._group.peers[0]).wait()
        return buffer
