"""The two NCCL backends: torch's, and CuPy's. Waiting holds the stream, and never the host.

NCCL runs a communicator's operations in order, and a send ends only when its receive runs. So both backends fuse the
operations of an exchange, and give lone transfers a communicator for each pair of members.
"""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from highball.comm.group import Work
from highball.comm.streams import Mark, SideStream
from highball.logs import ANY_RANK

log = logging.getLogger(__name__)


class TorchNccl:
    def __init__(self, store: dist.Store, index: int, size: int, timeout: float) -> None:
        options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout = timedelta(seconds=timeout)
        self._backend: Any = dist.ProcessGroupNCCL(store, index, size, options)

    def all_reduce(self, tensor: Tensor) -> list[Work]:
        return [Work(self._backend.allreduce([tensor]).wait)]

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], lone: bool) -> list[Work]:
        if not lone:
            self._backend._start_coalescing()
        works = [self._backend.recv([tensor], peer, 0) for peer, tensor in incoming.items()]
        works += [self._backend.send([tensor], peer, 0) for peer, tensor in outgoing.items()]
        return [Work((works[0] if lone else self._backend._end_coalescing()).wait, list({*outgoing, *incoming}))]


class CupyNccl:
    """`describe(peers, error)` words a failure. NCCL has no timeouts, so a thread watches every operation."""

    def __init__(
        self,
        store: dist.Store,
        index: int,
        size: int,
        timeout: float,
        device: torch.device,
        describe: Callable[[Sequence[int] | None, RuntimeError], Exception],
    ) -> None:
        from cupy.cuda import nccl

        self._nccl, self._store, self._index, self._device = nccl, store, index, device
        self._everyone, self._timeout, self._describe = tuple(range(size)), timeout, describe
        self._types = {torch.uint8: nccl.NCCL_UINT8, torch.float32: nccl.NCCL_FLOAT32, torch.float64: nccl.NCCL_FLOAT64}
        self._lanes: dict[str, tuple[Any, SideStream]] = {}
        self._watched: queue.SimpleQueue[tuple[Callable[[], bool], Sequence[int] | None]] = queue.SimpleQueue()
        threading.Thread(target=self._watch, name="nccl watchdog", daemon=True).start()

    def all_reduce(self, tensor: Tensor) -> list[Work]:
        def enqueue(communicator: Any, stream: int) -> None:
            pointer = tensor.data_ptr()
            communicator.allReduce(
                pointer, pointer, len(tensor), self._types[tensor.dtype], self._nccl.NCCL_SUM, stream
            )

        return [self._launch("all", self._everyone, enqueue, None)]

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], lone: bool) -> list[Work]:
        peers = sorted({*outgoing, *incoming})
        members = tuple(sorted({self._index, *peers})) if lone else self._everyone

        def enqueue(communicator: Any, stream: int) -> None:
            self._nccl.groupStart()
            for operation, tensors in ((communicator.recv, incoming), (communicator.send, outgoing)):
                for peer, tensor in tensors.items():
                    operation(tensor.data_ptr(), len(tensor), self._types[tensor.dtype], members.index(peer), stream)
            self._nccl.groupEnd()

        return [self._launch(f"pair {members}" if lone else "all", members, enqueue, peers)]

    def _launch(
        self, lane: str, members: tuple[int, ...], enqueue: Callable[[Any, int], None], peers: Sequence[int] | None
    ) -> Work:
        # Connecting blocks the host until the peers come, so the deadline starts before it.
        launched: list[Mark] = []
        self._watched.put((lambda: bool(launched) and self._ended(lane, launched[0]), peers))
        if lane not in self._lanes:
            self._lanes[lane] = self._connect(lane, members), SideStream(self._device)
        communicator, stream = self._lanes[lane]
        with stream.after(Mark(self._device)):
            enqueue(communicator, stream.pointer)
            launched.append(Mark(self._device))
        return Work(launched[0].hold_stream, peers)

    def _connect(self, lane: str, members: tuple[int, ...]) -> Any:
        identity = self._nccl.get_unique_id()  # Bytes since CuPy 14, and a tuple of signed chars before.
        if self._index == members[0]:
            shared: Any = bytes(byte & 0xFF for byte in identity)
            self._store.set(lane, shared)
        shared = self._store.get(lane)
        identity = shared if isinstance(identity, bytes) else tuple(memoryview(shared).cast("b"))
        return self._nccl.NcclCommunicator(len(members), identity, members.index(self._index))

    def _ended(self, lane: str, mark: Mark) -> bool:
        self._lanes[lane][0].check_async_error()
        return mark.reached()

    def _watch(self) -> None:
        while True:
            ended, peers = self._watched.get()
            deadline = time.monotonic() + self._timeout
            try:
                while not ended():
                    if time.monotonic() > deadline:
                        raise RuntimeError(f"NCCL timed out after {self._timeout:g} s")
                    time.sleep(0.05)
            except RuntimeError as error:
                # Aborting the communicator would let training go on with whatever had arrived.
                log.error("%s", self._describe(peers, error), extra=ANY_RANK)
                os._exit(1)
