"""Weights in flat chunks, a block each: what the optimizer steps, and what replicas trade."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class Weight:
    """A trainable parameter, and how to treat it."""

    name: str
    parameter: nn.Parameter
    decays: bool
    matrix: bool = False  # One of the blocks' matrices, or a stack of them: Muon's share.
    castable: bool = False  # Used only in products that autocast would cast it for.
    from_autograd: bool = True  # False if the loss writes all of its gradient, before backward starts.
    max_lr: float | None = None


class Piece(NamedTuple):
    """A flat run of one named tensor, from element `start`. This is the unit in which state is saved and loaded."""

    kind: str
    name: str
    start: int
    tensor: Tensor
    replica: int | None = None  # Set where each replica has a version of its own.
    copied: bool = False  # Every replica holds this very piece, so one for each disk saves it.


class Chunk:
    """The layout depends on names and shapes alone, so every rank that holds a chunk agrees on it."""

    def __init__(self, name: str, weights: Sequence[Weight], tied: bool = False) -> None:
        self.name = name
        self.tied = tied  # Held by both the first and the last stage.
        self.spans: dict[Weight, slice] = {}
        self.length = 0
        for weight in sorted(weights, key=lambda weight: not weight.castable):
            self.spans[weight] = slice(self.length, self.length + weight.parameter.numel())
            self.length += weight.parameter.numel()
        self.master = torch.empty(self.length)  # On the host until it is filled.
        self.grad = self.working = torch.empty(0)
        for weight in weights:
            weight.parameter.data = self.view(self.master, weight)

    def view(self, buffer: Tensor, weight: Weight) -> Tensor:
        return buffer[self.spans[weight]].view(weight.parameter.shape)

    def start_training(self, device: torch.device, dtype: torch.dtype) -> None:
        """Allocate the gradient, and 16-bit working copies so that weights are cast once for each update."""
        self.master = self.master.to(device)
        self.grad = torch.zeros_like(self.master)
        cast = [weight for weight in self.spans if weight.castable and dtype != torch.float32]
        self.working = self.master[: sum(weight.parameter.numel() for weight in cast)].to(dtype)
        for weight in self.spans:
            weight.parameter.data = self.view(self.working if weight in cast else self.master, weight)

    def publish(self) -> None:
        """Bring the working copies up to date with the master."""
        self.working.copy_(self.master[: len(self.working)])

    def whole(self) -> "Shard":
        return Shard(self, 0, self.length)

    def shard(self, index: int, count: int) -> "Shard":
        return Shard(self, self.length * index // count, self.length * (index + 1) // count)


class Shard(NamedTuple):
    """A range of a chunk."""

    chunk: Chunk
    start: int
    stop: int

    @property
    def master(self) -> Tensor:
        return self.chunk.master[self.start : self.stop]

    @property
    def grad(self) -> Tensor:
        return self.chunk.grad[self.start : self.stop]

    def parts(self, buffer: Tensor) -> Iterator[tuple[Weight, int, Tensor]]:
        """Split a buffer of this shard's length: each weight, where in it the part starts, and the part."""
        for weight, span in self.chunk.spans.items():
            start, stop = max(span.start, self.start), min(span.stop, self.stop)
            if start < stop:
                yield weight, start - span.start, buffer[start - self.start : stop - self.start]

    def pieces(self, kind: str, buffer: Tensor, replica: int | None = None, copied: bool = False) -> list[Piece]:
        return [Piece(kind, weight.name, start, part, replica, copied) for weight, start, part in self.parts(buffer)]


class FlatWeights:
    """A stage's chunks, in the order of its forward pass. Gradients are accumulated in fp32."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = list(chunks)
        self.gradients: Mapping[Tensor, Tensor] = {}
        self._awaited: dict[Chunk, int] = {}
        self._on_ready: Callable[[Chunk], None] = lambda chunk: None

    def start_training(self, device: torch.device, dtype: torch.dtype) -> None:
        gradients: dict[Tensor, Tensor] = {}
        for chunk in self.chunks:
            chunk.start_training(device, dtype)
            for weight in chunk.spans:
                gradients[weight.parameter] = chunk.view(chunk.grad, weight)
                weight.parameter.register_post_accumulate_grad_hook(partial(self._accumulate, chunk))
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
        return all(chunk.master.isfinite().all() for chunk in self.chunks)

    def zero_gradients(self) -> None:
        for chunk in self.chunks:
            chunk.grad.zero_()

    def _accumulate(self, chunk: Chunk, parameter: Tensor) -> None:
        assert parameter.grad is not None
        self.gradients[parameter].add_(parameter.grad)
        parameter.grad = None
        if self._awaited:
            if not self._awaited.get(chunk):
                raise RuntimeError(f"A gradient reached {chunk.name} after it had been declared complete.")
            self._awaited[chunk] -= 1
            self._announce()

    def _announce(self) -> None:
        while self._awaited and not self._awaited[next(reversed(self._awaited))]:
            self._on_ready(self._awaited.popitem()[0])
