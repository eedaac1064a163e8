"""DP modes from outside the package. Their interface is small, so that it can be kept while the rest changes."""

from abc import ABC, abstractmethod

from torch import Tensor

from highball.comm.transport.group import Group
from highball.data_parallel.gradient.allreduce import AllReduce
from highball.data_parallel.mode import Context, Outcome
from highball.optimizer.chunks import Chunk
from highball.optimizer.stateful import TensorShard

MODE_STATE = "mode_state"


class GradientMode(ABC):
    """A way for replicas to sum their gradients. Clipping, the step, pipelines and checkpoints stay Highball's."""

    keeps_state = False  # If true, `reduce` gets a tensor that persists, and that checkpoints hold.

    @abstractmethod
    def reduce(self, name: str, gradient: Tensor, state: Tensor | None, group: Group) -> None:
        """Replace this replica's flat fp32 `gradient` of one block, in place, with the sum over the `group`.

        An approximation will do, but it must be the same on every replica. `state` has the gradient's shape, and starts
        as zeros. Under fp16 the gradient carries the loss scale, and may be infinite.
        """


class Custom(AllReduce):
    def __init__(self, mode: type[GradientMode], context: Context) -> None:
        super().__init__(context)
        self._mode = mode()
        self._states = {chunk: chunk.grad.new_zeros(chunk.length) for chunk in self.chunks if mode.keeps_state}

    def gradient_ready(self, chunk: Chunk) -> None:
        """Too early: a checkpoint may still be reading the state."""

    def finish_update(self, update: int, loss: Tensor, tokens: int) -> Outcome:
        self.updater.sum_over_copies()  # So that every copy of a weight builds the same state.
        for chunk in self.chunks:
            self._mode.reduce(chunk.name, chunk.grad, self._states.get(chunk), self.groups.data)
        outcome = super().finish_update(update, loss, tokens)
        if outcome.step.skipped:
            for state in self._states.values():
                state.nan_to_num_(0, 0, 0)
        return outcome

    def tensor_shards(self) -> list[TensorShard]:
        replica = self.context.replica
        own = [
            tensor_shard
            for chunk, state in self._states.items()
            for tensor_shard in chunk.whole().tensor_shards(MODE_STATE, state, replica)
        ]
        return super().tensor_shards() + own
