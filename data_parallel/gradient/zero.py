"""Exact data parallelism with sharded state (ZeRO; Rajbhandari et al., 2020). Each replica owns a shard of every chunk.

It receives that shard's gradients, sums them in fp32, and steps its fp32 master.

    level 1   Gradients are sent once, during the update's last backward. The new weights go back in 16 bits.
    level 2   A chunk's gradient exists only while backward is in it, so it is sent for every micro-batch.
    level 3   Its weights, too, exist only while they are used, so they are gathered for every pass.
"""

from torch import Tensor

from highball.comm.transport.group import wait_all
from highball.common.background import finished
from highball.data_parallel.gradient.parameter_coordinator import ParameterCoordinator, gather
from highball.data_parallel.gradient.reducer import Reducer
from highball.data_parallel.mode import WEIGHTS, Context, Mode, Outcome, Shared
from highball.optimizer.chunks import Chunk
from highball.optimizer.offload import Cache
from highball.optimizer.stateful import TensorShard


class Zero(Mode):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        weights, data = context.weights, self.groups.data
        self._level = weights.sharding.level
        self._own = [shard for chunk in self.chunks for shard in chunk.own]
        self._reducer = Reducer(data, context.overlap)
        self._cache = context.cache or Cache(weights.pools.device)
        if self._level >= 2:
            weights.observer = ParameterCoordinator(
                weights.with_frozen, data, self._reducer, self._cache, context.overlap
            )
        self.publish()

    def gradient_ready(self, chunk: Chunk) -> None:
        if self._level == 1:
            self._reducer.start(chunk)

    def finish_update(self, update: int, loss: Tensor, tokens: int) -> Outcome:
        self._reducer.finish()
        step = self.updater.step(update, loss, self._own, self.groups.data)
        if not step.skipped:
            self.publish()
        return Outcome(step, finished(Shared(step.loss, self.bytes_this_update)))

    def publish(self) -> None:
        transfers = []
        for chunk in self.chunks:
            chunk.publish()
            transfers += gather(chunk, self.groups.data) if self._level < 3 else []
        self._cache.refresh()
        wait_all(transfers)

    def tensor_shards(self) -> list[TensorShard]:
        masters = [tensor_shard for shard in self._own for tensor_shard in shard.tensor_shards(WEIGHTS, shard.master)]
        return masters + self.updater.tensor_shards()
