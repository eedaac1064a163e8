"""The two NCCL backends: torch's, and CuPy's. Waiting holds the stream, and never the host.

NCCL runs a communicator's operations in order, and a send ends only when its receive runs. So both backends fuse the
operations of an exchange, and give lone transfers a lane for each pair of members: a communicator and a stream.
"""

import json
import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from highball.comm.transport.group import Group, Work
from highball.comm.transport.streams import Mark, SideStream
from highball.common.background import Task

Pair = tuple[int, ...] | None  # The two members of a lone transfer, or None for the whole group.


class Nccl(ABC):
    """NCCL has no timeouts, and torch's start too early and miss a connection that hangs. So a thread keeps watch."""

    def __init__(self, group: Group, timeout: float, device: torch.device) -> None:
        self._group, self._timeout, self._device = group, timeout, device
        self._streams: dict[Pair, SideStream] = {}
        self._watched: queue.SimpleQueue[tuple[list[Mark], Pair, Sequence[int] | None]] = queue.SimpleQueue()
        Task("nccl watchdog", self._watch)

    @abstractmethod
    def _enqueue_sum(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def _enqueue_exchange(self, pair: Pair, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None: ...

    @abstractmethod
    def _raise_any_error(self, pair: Pair) -> None: ...

    def all_reduce(self, tensor: Tensor) -> list[Work]:
        staged = tensor.to(self._device)
        return _unstaged(self._launch(None, None, lambda: self._enqueue_sum(staged)), [(tensor, staged)], [])

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], lone: bool) -> list[Work]:
        peers = sorted({*outgoing, *incoming})
        pair = tuple(sorted({self._group.index, *peers})) if lone else None
        sent, received = ({p: t.to(self._device) for p, t in tensors.items()} for tensors in (outgoing, incoming))
        work = self._launch(pair, peers, lambda: self._enqueue_exchange(pair, sent, received))
        return _unstaged(work, [(incoming[peer], received[peer]) for peer in incoming], list(sent.values()))

    def _launch(self, pair: Pair, peers: Sequence[int] | None, enqueue: Callable[[], None]) -> Work:
        # A lane's first operation blocks the host until the peers connect, so the watch starts before it.
        ended: list[Mark] = []
        self._watched.put((ended, pair, peers))
        if pair not in self._streams:
            self._streams[pair] = SideStream(self._device)
        with self._streams[pair].after(Mark(self._device)):
            enqueue()
            ended.append(Mark(self._device))
        return Work(ended[0].hold_stream, peers)

    def _watch(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        while True:
            ended, pair, peers = self._watched.get()
            deadline = time.monotonic() + self._timeout
            try:
                while not (ended and ended[0].reached()):
                    self._raise_any_error(pair)
                    if time.monotonic() > deadline:
                        raise RuntimeError(f"NCCL timed out after {self._timeout:g} s")
                    time.sleep(0.05)
            except RuntimeError as error:
                # This ends the process. Aborting the communicator would let training go on with whatever had arrived.
                raise self._group.link_error(peers, error) from None


def _unstaged(work: Work, results: list[tuple[Tensor, Tensor]], kept_alive: list[Tensor]) -> list[Work]:
    """Offloaded state is on the host, and NCCL reads only the GPU."""

    def wait() -> None:
        work.wait()
        kept_alive.clear()
        for tensor, staged in results:
            if staged is not tensor:
                tensor.copy_(staged)

    return [Work(wait, work.peers)]


class TorchNccl(Nccl):
    def __init__(self, store: dist.Store, group: Group, timeout: float, device: torch.device) -> None:
        super().__init__(group, timeout, device)
        options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout = timedelta(days=7)
        self._backend: Any = dist.ProcessGroupNCCL(store, group.index, group.size, options)

    def _enqueue_sum(self, tensor: Tensor) -> None:
        self._backend.allreduce([tensor]).wait()

    def _enqueue_exchange(self, pair: Pair, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        if not pair:
            self._backend._start_coalescing()
        works = [self._backend.recv([tensor], peer, 0) for peer, tensor in incoming.items()]
        works += [self._backend.send([tensor], peer, 0) for peer, tensor in outgoing.items()]
        (works[0] if pair else self._backend._end_coalescing()).wait()

    def _raise_any_error(self, pair: Pair) -> None:
        """torch's own watchdog looks for these, and ends the process."""


class CupyNccl(Nccl):
    def __init__(self, store: dist.Store, group: Group, timeout: float, device: torch.device) -> None:
        from cupy.cuda import nccl

        self._nccl, self._store = nccl, store
        self._types = {torch.uint8: nccl.NCCL_UINT8, torch.float32: nccl.NCCL_FLOAT32, torch.float64: nccl.NCCL_FLOAT64}
        self._communicators: dict[Pair, Any] = {}
        super().__init__(group, timeout, device)

    def _enqueue_sum(self, tensor: Tensor) -> None:
        pointer = tensor.data_ptr()
        kind = self._types[tensor.dtype]
        stream = self._streams[None].pointer
        self._communicator(None).allReduce(pointer, pointer, len(tensor), kind, self._nccl.NCCL_SUM, stream)

    def _enqueue_exchange(self, pair: Pair, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        communicator = self._communicator(pair)
        members = self._members(pair)
        stream = self._streams[pair].pointer
        self._nccl.groupStart()
        for operation, tensors in ((communicator.recv, incoming), (communicator.send, outgoing)):
            for peer, tensor in tensors.items():
                operation(tensor.data_ptr(), len(tensor), self._types[tensor.dtype], members.index(peer), stream)
        self._nccl.groupEnd()

    def _raise_any_error(self, pair: Pair) -> None:
        if pair in self._communicators:
            self._communicators[pair].check_async_error()

    def _members(self, pair: Pair) -> Sequence[int]:
        return pair or range(self._group.size)

    def _communicator(self, pair: Pair) -> Any:
        if pair not in self._communicators:
            members, key = self._members(pair), f"id of {pair}"
            place = members.index(self._group.index)
            if place == 0:
                identity = self._nccl.get_unique_id()  # Bytes since CuPy 14, and a tuple of chars before.
                self._store.set(key, json.dumps([isinstance(identity, bytes), list(identity)]))
            as_bytes, numbers = json.loads(self._store.get(key))
            identity = bytes(numbers) if as_bytes else tuple(numbers)
            self._communicators[pair] = self._nccl.NcclCommunicator(len(members), identity, place)
        return self._communicators[pair]
