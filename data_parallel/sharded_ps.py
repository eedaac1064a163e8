"""Exact data parallelism with sharded optimizer state: each replica is the parameter server of one shard.

It receives that shard's gradients, sums them in fp32, steps, and returns the weights. The traffic is allreduce's.
"""

import itertools
from collections import deque

import torch
from torch import Tensor

from highball.background import finished
from highball.comm.codec.mask import key_of
from highball.comm.group import Transfer
from highball.data_parallel.mode import WEIGHTS, Context, Mode, Outcome, Shared, copies, return_weights
from highball.optimizer.chunks import Chunk, Piece, Shard
from highball.optimizer.config import OptimizerConfig
from highball.optimizer.rules import needs_whole_tensor

_CHUNKS_IN_FLIGHT = 2  # Each needs room for every peer's gradients of its shard.


def split(chunk: Chunk, servers: int, optimizer: OptimizerConfig) -> list[Shard]:
    """The chunk's shards, by server: even, but for cuts moved out of tensors that the optimizer needs whole."""
    cuts = [chunk.length * index // servers for index in range(servers + 1)]
    for weight, span in chunk.spans.items():
        if needs_whole_tensor(optimizer, weight):
            middle = (span.start + span.stop) / 2
            cuts = [
                (span.start if cut < middle else span.stop) if span.start < cut < span.stop else cut for cut in cuts
            ]
    shards = deque(Shard(chunk, start, stop) for start, stop in itertools.pairwise(cuts))
    shards.rotate(key_of(chunk.name) % servers)  # Blocks are alike, so one server would get every large shard.
    return list(shards)


class ShardedPS(Mode):
    def __init__(self, context: Context) -> None:
        data = context.groups.data
        self._shards = {chunk: split(chunk, data.size, context.optimizer) for chunk in context.weights.chunks}
        self._served = [shards[data.index] for shards in self._shards.values()]
        super().__init__(context, self._served)
        self._arriving: deque[tuple[Transfer, Shard, dict[int, Tensor]]] = deque()
        self._bytes_before = 0

    def gradient_ready(self, chunk: Chunk) -> None:
        data, shards = self.groups.data, self._shards[chunk]
        if not self._arriving:
            self._bytes_before = data.bytes_sent
        self._sum_arrivals(leave=_CHUNKS_IN_FLIGHT - 1)
        theirs = {peer: torch.empty_like(shards[data.index].grad) for peer in data.peers}
        transfer = data.exchange({peer: shards[peer].grad for peer in data.peers}, theirs)
        self._arriving.append((transfer, shards[data.index], theirs))

    def finish_update(self, update: int, loss: Tensor, tokens: int) -> Outcome:
        data = self.groups.data
        self._sum_arrivals(leave=0)
        step = self.updater.step(update, loss, self._served, data)
        if not step.skipped:
            return_weights(data, self._shards.values())
        return Outcome(step, finished(Shared(step.loss, data.bytes_sent - self._bytes_before)))

    def pieces(self) -> list[Piece]:
        return copies(WEIGHTS, self.masters) + self.updater.pieces()

    def _sum_arrivals(self, leave: int) -> None:
        while len(self._arriving) > leave:
            transfer, shard, theirs = self._arriving.popleft()
            transfer.wait()
            for gradient in theirs.values():
                shard.grad.add_(gradient)
