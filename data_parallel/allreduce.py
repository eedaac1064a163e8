"""Exact data parallelism: every replica sums all gradients in fp32, and takes the same step.

A chunk's sum starts as soon as backward is done with it, and runs behind the rest of backward.
"""

from torch import Tensor

from highball.background import finished
from highball.comm.group import Transfer, wait_all
from highball.data_parallel.mode import WEIGHTS, Context, Mode, Outcome, Shared, copies, return_weights
from highball.optimizer.chunks import Chunk, Piece


class AllReduce(Mode):
    def __init__(self, context: Context) -> None:
        super().__init__(context, [chunk.whole() for chunk in context.weights.chunks])
        self._sums: list[Transfer] = []
        self._bytes_before = 0

    def gradient_ready(self, chunk: Chunk) -> None:
        if not self._sums:
            self._bytes_before = self.groups.data.bytes_sent
        self._sums.append(self.groups.data.all_reduce(chunk.grad))

    def finish_update(self, update: int, loss: Tensor, tokens: int) -> Outcome:
        data = self.groups.data
        wait_all(self._sums)
        self._sums = []
        measured = [chunk.shard(data.index, data.size) for chunk in self.chunks]
        step = self.updater.step(update, loss, measured, data)
        if self.groups.unlike_replicas and not step.skipped:
            return_weights(
                data, [[chunk.shard(index, data.size) for index in range(data.size)] for chunk in self.chunks]
            )
        return Outcome(step, finished(Shared(step.loss, data.bytes_sent - self._bytes_before)))

    def pieces(self) -> list[Piece]:
        return copies(WEIGHTS, self.masters) + self.updater.pieces(copied=True)
