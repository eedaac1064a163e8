"""The codec in plain torch, for any device. It defines the bytes that the fused kernels must produce.

`kernels.Kernels` documents `encode` and `add_decoded`, and `format` documents the bytes. A counter is an index among
the masked values, from 0 to `mask.count`. A position is an index into the whole vector.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from highball.comm.compression.format import (
    FRACTION,
    INFINITY_BITS,
    LARGEST_SCALE,
    NAN_SCALE,
    UNQUANTIZED,
    Block,
    Format,
)
from highball.comm.compression.mask import FEISTEL_ROUNDS, WORD, Mask


def encode(x: Tensor, base: Tensor | None, mask: Mask, format: Format, noise_key: int, payload: Tensor) -> None:
    where = positions(mask, x.device)
    masked = x[where] if base is None else x[where] - base[where]
    for block, counters, rows in _block_batches(mask, format, payload):
        values = masked[counters]
        chosen = _top_k(values, block.kept)
        noise = _noise(counters.gather(1, chosen), noise_key) if format.stochastic else None
        scale, codes = _quantize(values.gather(1, chosen), format.bits, noise)
        fields = [_pack(scale, 16)] if block.scale_bytes else []
        if block.position_bytes and block.index_bits:
            fields.append(_pack(chosen, block.index_bits))
        elif block.position_bytes:
            fields.append(_pack(torch.zeros_like(counters).scatter_(1, chosen, 1), 1))
        rows.copy_(torch.cat([*fields, _pack(codes, format.bits)], dim=1))


def add_decoded(
    payloads: Tensor, mask: Mask, format: Format, weight: float, target: Tensor, second: Tensor | None = None
) -> None:
    where = positions(mask, target.device)
    parts = (part for payload in torch.atleast_2d(payloads) for part in _block_batches(mask, format, payload))
    for block, counters, rows in parts:
        scale, position_bytes, codes = rows.split([block.scale_bytes, block.position_bytes, block.code_bytes], dim=1)
        if block.position_bytes and block.index_bits:
            counters = counters.gather(1, _unpack(position_bytes, block.index_bits, block.kept))
        elif block.position_bytes:
            counters = counters.gather(1, _top_k(_unpack(position_bytes, 1, block.length).float(), block.kept))
        values = _dequantize(scale, _unpack(codes, format.bits, block.kept), format.bits)
        for vector in (target,) if second is None else (target, second):
            vector[where[counters]] += values * weight


def positions(mask: Mask, device: torch.device) -> Tensor:
    """Return the position of each of the mask's counters."""
    counters = torch.arange(mask.count, device=device)
    if not mask.shuffled:
        return (counters * mask.length // mask.count + mask.key) % mask.length
    return permuted(counters, mask)


def permuted(counters: Tensor, mask: Mask) -> Tensor:
    """Apply a shuffled mask's permutation to these counters."""
    where = _feistel(counters, mask)
    while (outside := where >= mask.length).any():
        where[outside] = _feistel(where[outside], mask)
    return where


def _feistel(value: Tensor, mask: Mask) -> Tensor:
    low = (1 << mask.half_bits) - 1
    left = value >> mask.half_bits
    right = value & low
    for round_ in range(FEISTEL_ROUNDS):
        left, right = right, left ^ (_mix((right + (round_ << 16)) ^ mask.key) & low)
    return left << mask.half_bits | right


def _mix(word: Tensor) -> Tensor:
    """Return a 32-bit hash. The multiplier is below 2³¹, so that int64 never overflows."""
    for _ in range(2):
        word = ((word >> 16) ^ word) * 0x45D9F3B & WORD
    return (word >> 16) ^ word


def _noise(counters: Tensor, key: int) -> Tensor:
    """Return a uniform number in [0, 1) for each counter, for stochastic rounding."""
    return (_mix(_mix(counters) ^ key) >> 8).float() / FRACTION


def _block_batches(mask: Mask, format: Format, payload: Tensor) -> Iterator[tuple[Block, Tensor, Tensor]]:
    """Yield the full blocks as one batch, and then the short last block as another.

    A batch is its blocks' layout, their counters as (blocks, length), and their part of the payload as (blocks, bytes).
    """
    block, full, rest = format.blocks(mask.count)
    counters = torch.arange(mask.count, device=payload.device)
    if full:
        yield block, counters[: full * block.length].view(full, -1), payload[: full * block.bytes].view(full, -1)
    if rest.length:
        yield rest, counters[full * block.length :].view(1, -1), payload[full * block.bytes :].view(1, -1)


def _magnitude_bits(values: Tensor) -> Tensor:
    """Return integers that sort as the magnitudes do, with NaN and infinity equal and largest."""
    return (values.view(torch.int32) & 0x7FFFFFFF).clamp(max=INFINITY_BITS).long()


def _top_k(values: Tensor, kept: int) -> Tensor:
    """Return the indices of each row's `kept` largest magnitudes, in ascending order. Ties go to the lowest index."""
    indices = torch.arange(values.shape[1], device=values.device)
    if kept == values.shape[1]:
        return indices.expand(values.shape)
    ranking = (_magnitude_bits(values) << 31) - indices
    return ranking.topk(kept, dim=1, sorted=False).indices.sort(dim=1).values


def _quantize(values: Tensor, bits: int, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """Quantize (blocks, kept) values. Return the bits of each block's bf16 scale, and each value's code."""
    max_bits = _magnitude_bits(values).amax(dim=1, keepdim=True)
    if bits == UNQUANTIZED:
        return max_bits, torch.where(values.isnan(), NAN_SCALE << 16, values.view(torch.int32).long() & WORD)
    usable = (max_bits > 0) & (max_bits < INFINITY_BITS)
    values = torch.where(usable, values, 0.0)
    scale_bits = max_bits
    if bits == 1 and noise is None:
        largest = torch.where(usable, _as_float(max_bits), 1.0)
        steps = (values.abs() / largest * FRACTION).long().sum(dim=1, keepdim=True) // values.shape[1]
        scale_bits = _magnitude_bits(steps.float() / FRACTION * largest)
    rounded_up_to_bf16 = ((scale_bits + 0xFFFF) >> 16).clamp(max=LARGEST_SCALE)
    scale = torch.where(max_bits < INFINITY_BITS, rounded_up_to_bf16, NAN_SCALE)
    if bits == 1 and noise is None:
        return scale, (values < 0).long()
    ratio = values / torch.where(usable, _as_float(scale << 16), 1.0)
    if bits == 1 and noise is not None:
        return scale, (ratio < 2 * noise - 1).long()
    levels = 2 ** (bits - 1) - 1
    rounded = (ratio * levels).round() if noise is None else (ratio * levels + noise).floor()
    return scale, rounded.clamp(-levels, levels).long() + levels


def _dequantize(scale_bytes: Tensor, codes: Tensor, bits: int) -> Tensor:
    if bits == UNQUANTIZED:
        return _as_float(codes)
    scale = _as_float(_unpack(scale_bytes, 16, 1) << 16)
    if bits == 1:
        return (1 - 2 * codes).float() * scale
    levels = 2 ** (bits - 1) - 1
    # The divisor is a tensor because on a GPU torch turns division by a number into a product, which rounds otherwise.
    return (codes - levels).float() / torch.full_like(scale, levels) * scale


def _as_float(bits: Tensor) -> Tensor:
    return bits.int().view(torch.float32)


def _pack(numbers: Tensor, width: int) -> Tensor:
    """Pack each row's numbers, of `width` bits each, into bytes, starting from the lowest bit."""
    shifts = torch.arange(max(width, 8), device=numbers.device)
    bits = (numbers.unsqueeze(2) >> shifts[:width] & 1).flatten(1)
    bits = torch.nn.functional.pad(bits, (0, -bits.shape[1] % 8))
    return (bits.view(len(bits), -1, 8) << shifts[:8]).sum(dim=2).to(torch.uint8)


def _unpack(packed: Tensor, width: int, count: int) -> Tensor:
    """Undo `_pack`, for rows of `count` numbers."""
    shifts = torch.arange(max(width, 8), device=packed.device)
    bits = (packed.long().unsqueeze(2) >> shifts[:8] & 1).flatten(1)
    return (bits[:, : count * width].reshape(len(bits), count, width) << shifts[:width]).sum(dim=2)
