"""A stage's chunks, and the way of gradients into them."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from highball.comm.transport.streams import CPU
from highball.common.errors import HighballError
from highball.optimizer.chunks import Chunk
from highball.optimizer.pools import Pools
from highball.optimizer.sharding import Sharding


class Pass(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    EVALUATION = "evaluation"


class PassObserver(Protocol):
    """Follows the passes through a stage, where a chunk has its weights or its gradient only while it is in use."""

    def begin(self, route: Sequence[int], passes: Sequence[Pass], rehearsal: bool) -> None:
        """`route` is the places of a forward pass. A rehearsal talks to nobody, and its values mean nothing."""

    def reach(self, place: int) -> None: ...

    def end_pass(self) -> None: ...


class FlatWeights:
    """The chunks are in the order of the forward pass. Gradients are accumulated in fp32."""

    def __init__(self, chunks: Sequence[Chunk], sharding: Sharding | None = None) -> None:
        self.sharding = sharding or Sharding()
        self.with_frozen = list(chunks)  # Frozen weights have chunks only where they are sharded.
        self.chunks = [chunk for chunk in chunks if chunk.trainable]
        self.pools = Pools.unbounded(CPU)
        self.observer: PassObserver | None = None
        self.gradients: Mapping[Tensor, Tensor] = {}
        self._awaited: dict[Chunk, int] = {}
        self._on_ready: Callable[[Chunk], None] = lambda chunk: None
        for chunk in chunks:
            self.sharding.divide(chunk)

    def start_training(self, pools: Pools, dtype: torch.dtype, homed: Sequence[Chunk] = ()) -> None:
        """The state of the chunks in `homed` lives on the host."""
        self.pools = pools
        gradients: dict[Tensor, Tensor] = {}
        for chunk in self.with_frozen:
            chunk.home = pools.host if chunk in homed else pools.device
            chunk.start_training(pools, dtype, self.sharding.level)
            if chunk.trainable:
                for weight in chunk.spans:
                    gradients[weight.parameter] = chunk.view(chunk.fresh, weight)
                    weight.parameter.register_post_accumulate_grad_hook(partial(self._accumulate, chunk))
            if chunk.fresh_lease:
                chunk.fresh_lease.release()
            if chunk.working_lease:
                chunk.hide()
                chunk.working_lease.release()
        self.gradients = gradients

    def announce_when_ready(self, on_ready: Callable[[Chunk], None]) -> None:
        """Call before an update's last backward. Chunks are announced last first, in the same order on every rank."""
        self._awaited = {chunk: sum(weight.from_autograd for weight in chunk.spans) for chunk in self.chunks}
        self._on_ready = on_ready
        self._announce()

    def announce_the_rest(self) -> None:
        """Call after that backward: a weight that it did not reach holds up its chunk until now."""
        self._awaited = dict.fromkeys(self._awaited, 0)
        self._announce()

    def publish(self) -> None:
        for chunk in self.chunks:
            chunk.publish()

    def finite(self) -> bool:
        return all(shard.master.isfinite().all() for chunk in self.chunks for shard in chunk.own)

    def zero_gradients(self) -> None:
        self._awaited = {}
        for chunk in self.chunks:
            chunk.grad.zero_()

    def _accumulate(self, chunk: Chunk, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        if (chunk.fresh_lease and not chunk.fresh_lease.held) or (self._awaited and not self._awaited.get(chunk)):
            raise HighballError(
                f"A gradient reached {chunk.name} after it had been declared complete: this model's backward does not "
                "retrace its forward pass. Use --dp-mode allreduce or zero1."
            )
        target = self.gradients[parameter]
        if not gradient.is_sparse:
            target.add_(gradient)
        elif target.is_cuda:  # On each device, the way whose sums come in a fixed order.
            target.index_put_((gradient._indices()[0],), gradient._values().float(), accumulate=True)
        else:
            target.index_add_(0, gradient._indices()[0], gradient._values().float())
        if self._awaited:
            self._awaited[chunk] -= 1
            self._announce()

    def _announce(self) -> None:
        while self._awaited and not self._awaited[next(reversed(self._awaited))]:
            self._on_ready(self._awaited.popitem()[0])
