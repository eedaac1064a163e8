"""The wire format of a compressed vector, which is called a payload.

The values that a `Mask` selects are split into blocks. Each block keeps its largest values (top-k) and quantizes them.
It is stored as three byte-aligned fields:

    scale      bf16, rounded up: the largest magnitude, or the mean one at 1 bit. Absent at 32 bits.
    positions  a bitmap of the block, or ascending indices if that is smaller. Absent if all are kept.
    codes      one for each kept value, in the order of their positions.

Fields are packed from the lowest bit of the first byte. With L = 2^(bits − 1) − 1, code q stands for
(q − L) / L × scale. At 1 bit it is the sign (1 is negative), and at 32 bits the value itself. A block that holds NaN
or infinity gets a NaN scale, so that the fault is passed on and not hidden.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from highball.comm.compression.mask import Mask

UNQUANTIZED = 32  # The value of `Format.bits` at which values are sent as they are.
NAN_SCALE = 0x7FC0  # The bits of a bf16 NaN.
LARGEST_SCALE = 0x7F7F  # The bits of the largest finite bf16.
INFINITY_BITS = 0x7F800000  # The bits of an fp32 infinity.
# The noise and the 1-bit mean use fixed point with this many steps, since integer sums do not depend on their order.
FRACTION = 1 << 24


class Block(NamedTuple):
    """The layout of a block that keeps `kept` of its `length` values."""

    length: int
    kept: int
    index_bits: int  # 0 for a bitmap.
    scale_bytes: int
    position_bytes: int
    code_bytes: int

    @property
    def bytes(self) -> int:
        return self.scale_bytes + self.position_bytes + self.code_bytes


@dataclass(frozen=True)
class Format:
    """The codec's settings. A full block keeps `bucket_size` values, which are `topk_ratio` of its length."""

    bits: int = 4
    topk_ratio: float = 1.0
    bucket_size: int = 128
    stochastic: bool = False  # Round stochastically, instead of to the nearest level.

    @property
    def block_length(self) -> int:
        return round(self.bucket_size / self.topk_ratio)

    def block(self, length: int) -> Block:
        """Return the layout of a block. The last block may be short, and then keeps its share, rounded up."""
        kept = -(-length * self.bucket_size // self.block_length)
        index_bits = max(1, (length - 1).bit_length())
        if kept * index_bits >= length:
            index_bits = 0
        if kept == length:
            position_bits = 0
        elif index_bits:
            position_bits = kept * index_bits
        else:
            position_bits = length
        scale_bytes = 0 if self.bits == UNQUANTIZED or not length else 2
        return Block(
            length, kept, index_bits, scale_bytes, math.ceil(position_bits / 8), math.ceil(kept * self.bits / 8)
        )

    def blocks(self, count: int) -> tuple[Block, int, Block]:
        """Split `count` values. Return a full block's layout, the number of full blocks, and the remainder's layout."""
        return _blocks(self, count)

    def size(self, count: int) -> int:
        """Return the bytes of the payload for `count` masked values."""
        block, full, rest = self.blocks(count)
        return full * block.bytes + rest.bytes


@functools.lru_cache(4096)
def _blocks(format: Format, count: int) -> tuple[Block, int, Block]:
    """A host asks this several times for each contribution."""
    full, rest = divmod(count, format.block_length)
    return format.block(format.block_length), full, format.block(rest)


def check_sizes(mask: Mask, format: Format, payload: Tensor, *vectors: Tensor) -> None:
    """Raise unless the tensors are contiguous and of the right sizes. The fused kernels do not check bounds."""
    fit = payload.shape == (format.size(mask.count),) and all(vector.shape == (mask.length,) for vector in vectors)
    if not (fit and all(tensor.is_contiguous() for tensor in (payload, *vectors))):
        raise ValueError(f"The payload or the vector does not have the size that {mask} and {format} call for.")
