"""What replicas send in a compressed sync: a header, and then one codec payload for each chunk."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from highball.comm.compression.format import UNQUANTIZED, Format

_HEADER = struct.Struct("<IQdfff")  # The sync's number, the message's length, and a Tally.
HEADER_BYTES = _HEADER.size


class Tally(NamedTuple):
    """What rides along with a sync. From an owner, it is that of all the replicas that took part."""

    loss: float
    tokens: float
    weight: float = 1.0  # Of the replica in the mean. From an owner: the replicas' speeds in sum, the fastest being 1.
    seconds: float = 0.0  # That an update takes it, where that matters. From an owner: the least.

    @classmethod
    def of_all(cls, tallies: Sequence["Tally"]) -> "Tally":
        tokens = sum(tally.tokens for tally in tallies)
        loss = sum(tally.loss * tally.tokens for tally in tallies if tally.tokens) / max(1, tokens)
        fastest = min((tally.seconds for tally in tallies if tally.seconds), default=0.0)
        return cls(loss, tokens, sum(fastest / tally.seconds if tally.seconds else 1 for tally in tallies), fastest)


class Header(NamedTuple):
    number: int
    length: int
    tally: Tally


def new_message(payload_bytes: int, number: int, tally: Tally, device: torch.device) -> Tensor:
    message = torch.empty(HEADER_BYTES + payload_bytes, dtype=torch.uint8, device=device)
    message[:HEADER_BYTES] = torch.frombuffer(bytearray(_HEADER.pack(number, len(message), *tally)), dtype=torch.uint8)
    return message


def read_headers(messages: Sequence[Tensor]) -> list[Header]:
    rows = torch.stack([message[:HEADER_BYTES] for message in messages]).cpu().numpy()
    return [Header(number, length, Tally(*tally)) for number, length, *tally in map(_HEADER.unpack, rows)]


def largest_value(payload: Tensor, format: Format, count: int) -> Tensor:
    """From the scales alone, where there are any."""
    block, full, rest = format.blocks(count)
    rows = [(block, payload[: full * block.bytes].view(full, block.bytes)), (rest, payload[None, full * block.bytes :])]
    if format.bits == UNQUANTIZED:
        fields = [(part[:, layout.position_bytes :], torch.float32) for layout, part in rows]
    else:
        fields = [(part[:, : layout.scale_bytes], torch.bfloat16) for layout, part in rows]
    return torch.cat([f.flatten().clone().view(dtype).float() for f, dtype in fields if f.numel()]).abs().max()
