"""Gradient syncs from outside the package. Their interface is small, so that it can be kept while the rest changes."""

from abc import ABC, abstractmethod

from torch import Tensor

from highball.comm.transport.group import Group
from highball.comm.transport.groups import Groups
from highball.data_parallel.gradient.allreduce import AllReduce
from highball.data_parallel.gradient.gradient_sync import ReducedGradients
from highball.optimizer.chunks import Chunk
from highball.optimizer.flat import FlatWeights
from highball.optimizer.stateful import MODE_STATE, TensorShard
from highball.optimizer.step import OptimizerStep, StepResult


class GradientMode(ABC):
    """A way for replicas to sum their gradients. Clipping, the step, pipelines and checkpoints stay Highball's."""

    keeps_state = False  # If true, `reduce` gets a tensor that persists, and that checkpoints hold.

    @abstractmethod
    def reduce(self, name: str, gradient: Tensor, state: Tensor | None, group: Group) -> None:
        """Replace this replica's flat fp32 `gradient` of one block, in place, with the sum over the `group`.

        An approximation will do, but it must be the same on every replica. `state` has the gradient's shape, and starts
        as zeros. Under fp16 the gradient carries the loss scale, and may be infinite.
        """


class CustomGradientSync(AllReduce):
    """All-reduce, with a user's GradientMode in place of the sum."""

    def __init__(self, mode: GradientMode, weights: FlatWeights, groups: Groups, optimizer: OptimizerStep) -> None:
        super().__init__(weights, groups)
        self._mode = mode
        self._optimizer = optimizer
        self._states = {chunk: chunk.grad.new_zeros(chunk.length) for chunk in weights.chunks if mode.keeps_state}

    def gradient_ready(self, chunk: Chunk) -> None:
        """It is too early to call the mode, since a checkpoint may still be reading its state."""

    def reduce(self, loss: Tensor, tokens: int) -> ReducedGradients:
        self._optimizer.sum_over_copies()  # So that every copy of a weight builds the same state.
        for chunk in self._weights.chunks:
            self._mode.reduce(chunk.name, chunk.grad, self._states.get(chunk), self._group)
        return super().reduce(loss, tokens)

    def after_step(self, step: StepResult) -> None:
        super().after_step(step)
        if step.skipped:
            for state in self._states.values():
                state.nan_to_num_(0, 0, 0)

    def tensor_shards(self) -> list[TensorShard]:
        shards = []
        for chunk, state in self._states.items():
            shards += chunk.whole().tensor_shards(MODE_STATE, state, replica=self._group.index)
        return shards
