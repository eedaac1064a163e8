"""Exact data parallelism: every replica sums all gradients in fp32, and takes the same step.

A chunk's sum starts as soon as backward is done with it, and runs behind the rest of backward.
"""

from torch import Tensor

from highball.comm.transport.group import Transfer, wait_all
from highball.common.background import finished
from highball.data_parallel.gradient.elastic_allreduce import AgreedSum
from highball.data_parallel.mode import WEIGHTS, Context, Mode, Outcome, Shared, copies
from highball.optimizer.chunks import Chunk
from highball.optimizer.stateful import TensorShard


class AllReduce(Mode):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sums: list[Transfer] = []
        self._agreed = AgreedSum(context, self.updater) if context.consensus.elastic else None

    def gradient_ready(self, chunk: Chunk) -> None:
        if self._agreed:
            self._agreed.start(chunk)
            return
        self._sums.append(self.groups.data.all_reduce(chunk.grad))
        if not self.context.overlap:
            self._sums[-1].wait()

    def finish_update(self, update: int, loss: Tensor, tokens: int) -> Outcome:
        if self._agreed:
            step, bytes_sent = self._agreed.step(update, loss, tokens)
        else:
            data = self.groups.data
            wait_all(self._sums)
            self._sums = []
            step = self.updater.step(update, loss, [chunk.shard(data.index, data.size) for chunk in self.chunks], data)
            if self.groups.heterogeneous_replicas and not step.skipped:
                wait_all([data.share_parts(chunk.master) for chunk in self.chunks])
            bytes_sent = self.bytes_this_update
        self.publish()
        return Outcome(step, finished(Shared(step.loss, bytes_sent)))

    def tensor_shards(self) -> list[TensorShard]:
        return copies(WEIGHTS, self.masters) + self.updater.tensor_shards(copied=True)
