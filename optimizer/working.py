"""The working copy of a chunk's weights, which forward and backward read, as opposed to the fp32 master weights."""

import torch
from torch import Tensor

from highball.comm.transport.streams import copy_into

_ALIGNMENT = 16  # In bytes.


class WorkingCopy:
    """A flat sequence of weights in mixed precision: those in `half` (fp16 or bf16), and then those in `full` (fp32).

    Positions count weights from the start of the sequence, across both parts. In fp32 training `half` is empty.
    """

    def __init__(self, half: Tensor, full: Tensor, memory: Tensor | None = None) -> None:
        self.half = half
        self.full = full
        self._memory = memory

    @staticmethod
    def size(half_length: int, length: int) -> int:
        """Return the bytes that `length` weights take, if the first `half_length` are in 16 bits."""
        return _padded_bytes(half_length) + 4 * (length - half_length)

    @classmethod
    def inside(cls, memory: Tensor, half_length: int, dtype: torch.dtype) -> "WorkingCopy":
        """Lay both parts out in one uint8 buffer of `size` bytes, so that any range can be sent as one message."""
        half = memory[: 2 * half_length].view(dtype)
        full = memory[_padded_bytes(half_length) :].view(torch.float32)
        return cls(half, full, memory)

    @property
    def nbytes(self) -> int:
        return self.size(len(self.half), len(self.half) + len(self.full))

    def parts(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Return views of the 16-bit part and the fp32 part of a range. Either may be empty."""
        half_length = len(self.half)
        return self.half[start:stop], self.full[max(0, start - half_length) : max(0, stop - half_length)]

    def view(self, span: slice) -> Tensor:
        """Return a view of a range that lies within one part, as each parameter does."""
        return max(self.parts(span.start, span.stop), key=len)

    def bytes(self, start: int, stop: int) -> Tensor:
        """Return a uint8 view of a range. The copy must have been made with `inside`."""
        assert self._memory is not None
        return self._memory[self._byte_offset(start) : self._byte_offset(stop)]

    def write(self, start: int, values: Tensor) -> None:
        """Store fp32 `values` from position `start` on, casting those that fall in the 16-bit part."""
        half, full = self.parts(start, start + len(values))
        copy_into(half, values[: len(half)])
        copy_into(full, values[len(half) :])  # This costs nothing where `full` shares the master's memory.

    def copy(self, start: int, source: "WorkingCopy", source_start: int, length: int) -> None:
        """Copy `length` weights from another working copy, without waiting for a GPU."""
        targets = self.parts(start, start + length)
        sources = source.parts(source_start, source_start + length)
        for target, part in zip(targets, sources, strict=True):
            copy_into(target, part)

    def _byte_offset(self, position: int) -> int:
        half_length = len(self.half)
        return 2 * position if position < half_length else self.size(half_length, position)


def _padded_bytes(half_length: int) -> int:
    """Return the bytes of the 16-bit part, rounded up so that the fp32 part is aligned."""
    return -(-2 * half_length // _ALIGNMENT) * _ALIGNMENT
