"""Reduce-scatter for ZeRO. Each replica sends the others their shards, and adds up its own in fp32.

gloo's reduce-scatter would send twice as much.
"""

from collections import deque

import torch
from torch import Tensor

from highball.comm.transport.group import Group, Transfer
from highball.optimizer.chunks import Chunk

SLAB = 1 << 22  # Elements that may be arriving at once, from all peers together.


def in_slabs(chunk: Chunk) -> bool:
    """Whether the chunk's gradient is sent a slab at a time, to bound the buffers that receive it."""
    return any(weight.table for weight in chunk.spans)


class Reducer:
    def __init__(self, data: Group, overlap: bool) -> None:
        self._data = data
        self._overlap = overlap
        self.in_flight: Chunk | None = None
        self._unsent: deque[list[Tensor]] = deque()  # Slabs, each with a part for every replica.
        self._arriving: deque[tuple[Transfer, Tensor, dict[int, Tensor]]] = deque()

    def start(self, chunk: Chunk) -> None:
        """Start summing a chunk's gradient, once the previous chunk is done.

        A block is sent whole, to hide behind compute. An embedding table is often far larger, and has little compute
        to hide behind, so it is sent a slab at a time.
        """
        self.finish()
        self.in_flight = chunk
        most = SLAB // max(1, len(self._data.peers)) if in_slabs(chunk) else chunk.length
        for shards in chunk.buckets:
            for start in range(0, max(shard.length for shard in shards), most):
                self._unsent.append([shard.of(chunk.backward_grad)[start : start + most] for shard in shards])
        for _ in range(1 if in_slabs(chunk) else len(self._unsent)):
            self._send_next()
        if not self._overlap:
            self.finish()

    def finish(self) -> None:
        chunk = self.in_flight
        self.in_flight = None
        while self._arriving:
            self._add_next()
            if self._unsent:
                self._send_next()
        if chunk and chunk.grad_lease:
            for own in chunk.own:
                own.grad.add_(own.of(chunk.backward_grad).to(chunk.grad.device))
            chunk.grad_lease.release()

    def _send_next(self) -> None:
        data = self._data
        parts = self._unsent.popleft()
        theirs = {peer: torch.empty_like(parts[data.index]) for peer in data.peers}
        self._arriving.append(
            (data.exchange({peer: parts[peer] for peer in data.peers}, theirs), parts[data.index], theirs)
        )

    def _add_next(self) -> None:
        transfer, total, theirs = self._arriving.popleft()
        transfer.wait()
        for gradient in theirs.values():
            total.add_(gradient)
