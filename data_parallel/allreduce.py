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
        super().__init__(context)
        self._sums: list[Transfer] = []

    def gradient_ready(self, chunk: Chunk) -> None:
        self._sums.append(self.groups.data.all_reduce(chunk.grad))
        if not self.context.overlap:
            self._sums[-1].wait()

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
        self.publish()
        return Outcome(step, finished(Shared(step.loss, self.bytes_this_update)))

    def pieces(self) -> list[Piece]:
        return copies(WEIGHTS, self.masters) + self.updater.pieces(copied=True)
