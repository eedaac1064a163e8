"""Weights in flat chunks, a block each: what the optimizer steps, and what replicas trade."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from highball.comm.transport.shard_spec import ShardSpec
from highball.comm.transport.streams import CPU
from highball.optimizer.pools import BufferLease, Pool, Pools
from highball.optimizer.stateful import TensorShard
from highball.optimizer.working import Working


@dataclass(eq=False)
class Weight:
    """A parameter, and how to treat it."""

    name: str
    parameter: nn.Parameter
    decays: bool
    matrix: bool = False  # One of the blocks' matrices, or a stack of them: Muon's share.
    castable: bool = False  # Forward may read a 16-bit copy of it.
    table: bool = False  # Only looked up, so backward does not read it.
    in_head: bool = False
    from_autograd: bool = True  # False if the loss writes all of its gradient, before backward starts.
    max_lr: float | None = None
    shard_spec: ShardSpec | None = None  # Set if this rank holds a slice of it.
    partial: bool = False  # Whole on every slice, each of which finds only a term of its gradient.
    whole_shape: torch.Size = field(init=False)
    shape: torch.Size = field(init=False)

    def __post_init__(self) -> None:
        self.whole_shape = self.parameter.shape
        self.shape = self.shard_spec.shape(self.whole_shape) if self.shard_spec else self.whole_shape


class Chunk:
    """The layout depends on names and shapes alone, so every rank that holds a chunk agrees on it.

    A buffer covers either the whole chunk, or the shards in `own`, end to end. `Shard.of` reads both.
    """

    def __init__(
        self, name: str, weights: Sequence[Weight], tied: bool = False, places: Collection[int] = (0,)
    ) -> None:
        self.name, self.places = name, set(places)
        self.tied = tied  # Held by both the first and the last stage.
        self.tensor_sharded = weights[0].shard_spec is not None  # If not, every rank of a tensor group holds the same.
        self.trainable = weights[0].parameter.requires_grad
        self.spans: dict[Weight, slice] = {}
        self.length = 0
        for weight in sorted(weights, key=lambda weight: not weight.castable):
            self.spans[weight] = slice(self.length, self.length + weight.shape.numel())
            self.length += weight.shape.numel()
        self.castable = sum(weight.shape.numel() for weight in weights if weight.castable)
        self.buckets = [[self.whole()]]  # Each is gathered in one call, and has a shard for each replica.
        self.own = [self.whole()]
        self.home = Pool(CPU)  # Of the master, the optimizer's state and a sharded gradient.
        self.master = self.grad = self.fresh = torch.empty(0)  # Backward adds to `fresh`, which may be `grad` itself.
        self.working = self.kept = Working(self.master, self.master)  # `kept` is `own` of it, between gathers.
        self.working_lease: BufferLease | None = None
        self.fresh_lease: BufferLease | None = None

    @property
    def own_length(self) -> int:
        return sum(shard.length for shard in self.own)

    @property
    def own_castable(self) -> int:
        return sum(max(0, min(shard.stop, self.castable) - shard.start) for shard in self.own)

    def view(self, buffer: Tensor, weight: Weight) -> Tensor:
        return buffer[self.spans[weight]].view(weight.shape)

    def whole(self) -> "Shard":
        return Shard(self, 0, self.length, 0)

    def shard(self, index: int, count: int) -> "Shard":
        return Shard(self, self.length * index // count, self.length * (index + 1) // count, 0)

    def allocate(self) -> None:
        """The master, on the host. Parameters that it holds whole are views of it, and are filled in place."""
        self.master = torch.empty(self.own_length)
        if self.fills_in_place:
            for weight in self.spans:
                weight.parameter.data = self.view(self.master, weight)

    @property
    def fills_in_place(self) -> bool:
        return len(self.master) == self.length and not self.tensor_sharded

    def keep_own(self) -> None:
        """Take this rank's share from parameters that have been filled whole."""
        for shard in self.own:
            for weight, start, part in shard.parts(shard.master):
                whole = weight.parameter.detach()
                part.copy_(
                    (weight.shard_spec.of(whole) if weight.shard_spec else whole).reshape(-1)[start : start + len(part)]
                )

    def start_training(self, pools: Pools, dtype: torch.dtype, level: int) -> None:
        """Give every buffer its place. 16-bit working copies mean that weights are cast once for each update."""
        narrow = self.castable if dtype != torch.float32 else 0
        stays = pools.placement == "cuda" and self.trainable
        if level == 3:
            self.working_lease = BufferLease(pools.device, Working.size(narrow, self.length))
            self.working = Working.inside(self.working_lease.bytes, narrow, dtype)
            keeper = pools.host if pools.placement == "auto" else pools.device
            self.kept = self._copy_of_master(keeper, narrow and self.own_castable, dtype, share=stays)
        elif level == 0:
            self.working = self._copy_of_master(pools.device, narrow, dtype, share=stays)
        else:
            memory = pools.device.zeros(Working.size(narrow, self.length), torch.uint8)
            self.working = Working.inside(memory, narrow, dtype)
            for shard in self.own:
                self.working.write(shard.start, shard.master)
            self.master = self.working.wide if stays and not narrow else self._at_home(self.master)
        self.show()
        if not self.trainable:
            return
        if level >= 2:
            self.fresh_lease = BufferLease(pools.device, 4 * self.length)
            self.grad = self.home.zeros(self.own_length)
            self.fresh = self.fresh_lease.bytes.view(torch.float32)
        else:
            self.grad = self.fresh = pools.device.zeros(self.length)

    def show(self) -> None:
        for weight, span in self.spans.items():
            weight.parameter.data = self.working.view(span).view(weight.shape)

    def hide(self) -> None:
        """Whatever reads a weight that is not there gets NaN, so that the fault cannot pass unseen."""
        for weight in self.spans:
            weight.parameter.data = weight.parameter.new_full((), torch.nan).expand(weight.shape)

    def publish(self) -> None:
        """Bring this rank's share of the working copy up to date with the master."""
        if self.working_lease:
            self.kept.write(0, self.master)
        else:
            for shard in self.own:
                self.working.write(shard.start, shard.master)

    def _at_home(self, master: Tensor) -> Tensor:
        self.home.claim(master.nbytes)
        return master.to(self.home.device)

    def _copy_of_master(self, pool: Pool, narrow: int, dtype: torch.dtype, share: bool) -> Working:
        filled = self.master
        self.master = self._at_home(self.master) if self.trainable else torch.empty(0)
        if share:
            copy = Working(pool.zeros(narrow, dtype), self.master[narrow:])
        else:
            copy = Working.inside(pool.zeros(Working.size(narrow, len(filled)), torch.uint8), narrow, dtype)
        copy.write(0, self.master if self.trainable else filled)
        return copy


class Shard(NamedTuple):
    """A range of a chunk. If it is this rank's own, it starts at `at` in the buffers that hold only those."""

    chunk: Chunk
    start: int
    stop: int
    at: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def of(self, buffer: Tensor) -> Tensor:
        first = self.start if len(buffer) == self.chunk.length else self.at
        return buffer[first : first + self.length]

    @property
    def master(self) -> Tensor:
        return self.of(self.chunk.master)

    @property
    def grad(self) -> Tensor:
        return self.of(self.chunk.grad)

    def spans(self) -> Iterator[tuple[Weight, int, slice]]:
        """Each weight that it touches, where in that weight it starts, and where the part lies in the shard."""
        for weight, span in self.chunk.spans.items():
            start, stop = max(span.start, self.start), min(span.stop, self.stop)
            if start < stop:
                yield weight, start - span.start, slice(start - self.start, stop - self.start)

    def parts(self, buffer: Tensor) -> Iterator[tuple[Weight, int, Tensor]]:
        """Split a buffer of this shard's length."""
        return ((weight, start, buffer[span]) for weight, start, span in self.spans())

    def tensor_shards(
        self, kind: str, buffer: Tensor, replica: int | None = None, copied: bool = False
    ) -> list[TensorShard]:
        return [
            TensorShard(kind, w.name, start, part, replica, copied, w.shard_spec)
            for w, start, part in self.parts(buffer)
        ]
