"""Weights as forward and backward read them."""

import torch
from torch import Tensor

_ALIGNMENT = 16


class Working:
    """A flat run of weights: the first `len(narrow)` in 16 bits, and the rest in fp32."""

    def __init__(self, narrow: Tensor, wide: Tensor, memory: Tensor | None = None) -> None:
        self.narrow, self.wide, self._memory = narrow, wide, memory

    @staticmethod
    def size(narrow: int, length: int) -> int:
        return _padded(narrow) + 4 * (length - narrow)

    @classmethod
    def inside(cls, memory: Tensor, narrow: int, dtype: torch.dtype) -> "Working":
        """Laid out in one buffer of `size` bytes, so that any range of it travels as one message."""
        return cls(memory[: 2 * narrow].view(dtype), memory[_padded(narrow) :].view(torch.float32), memory)

    @property
    def nbytes(self) -> int:
        return self.size(len(self.narrow), len(self.narrow) + len(self.wide))

    def parts(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        edge = len(self.narrow)
        return self.narrow[start:stop], self.wide[max(0, start - edge) : max(0, stop - edge)]

    def view(self, span: slice) -> Tensor:
        return max(self.parts(span.start, span.stop), key=len)

    def bytes(self, start: int, stop: int) -> Tensor:
        assert self._memory is not None
        edge = len(self.narrow)
        first, last = (2 * at if at < edge else self.size(edge, at) for at in (start, stop))
        return self._memory[first:last]

    def write(self, start: int, values: Tensor) -> None:
        narrow, wide = self.parts(start, start + len(values))
        narrow.copy_(values[: len(narrow)])
        wide.copy_(values[len(narrow) :])  # Free where the two are the same memory.

    def copy(self, start: int, source: "Working", first: int, length: int) -> None:
        for target, part in zip(self.parts(start, start + length), source.parts(first, first + length), strict=True):
            target.copy_(part, non_blocking=True)


def _padded(narrow: int) -> int:
    return -(-2 * narrow // _ALIGNMENT) * _ALIGNMENT
