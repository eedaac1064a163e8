"""A compressed mean through owners: each replica merges one shard for all, so its traffic does not grow with them.

A message is a header of four float64 (the sync's number, the message's length, a loss sum and its tokens), followed
by one codec payload for each chunk.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from highball.comm.codec.format import Format
from highball.comm.codec.kernels import kernels_for
from highball.comm.codec.mask import MAX_LENGTH, Mask, choose_mask, key_of, masked_count
from highball.comm.group import Group
from highball.data_parallel.config import CompressionConfig
from highball.errors import HighballError, UsageError
from highball.optimizer.chunks import Chunk, Shard

HEADER_BYTES = 32
Vector = Mapping[Chunk, Tensor]


@dataclass(frozen=True)
class Sync:
    """The messages of a finished exchange. It has changed no state yet."""

    number: int
    sent: list[Tensor]  # This replica's contribution, by owner.
    received: Tensor  # The contributions to this replica's shard, a row for each replica.
    merged: list[Tensor]  # By owner.
    loss: float
    bytes_sent: int


class Owners:
    def __init__(self, chunks: Sequence[Chunk], config: CompressionConfig, seed: int, index: int, size: int) -> None:
        self._config, self._seed, self._index = config, seed, index
        self._format = Format(config.quant_bits, config.topk_ratio, config.quant_bucket_size, config.quant_stochastic)
        self._device = chunks[0].master.device
        self._kernels = kernels_for(self._device, self._format)
        self._shards = [[chunk.shard(owner, size) for chunk in chunks] for owner in range(size)]
        self.owned = self._shards[index]
        if (longest := max(chunks, key=lambda chunk: chunk.length)).length > MAX_LENGTH * size:
            raise UsageError(
                f"{longest.name} has {longest.length:,} weights, but the limit is {MAX_LENGTH:,} a replica."
            )
        self._sizes = [[self._payload_size(shard) for shard in shards] for shards in self._shards]

    def exchange(
        self, data: Group, number: int, x: Vector, base: Vector, error: Vector, loss: float, tokens: int
    ) -> Sync:
        """Send compress(x − base) to the owners, and gather compress(mean + error) from them. Reads only."""
        bytes_before = data.bytes_sent
        sent = [self._message(owner, number, loss * tokens, tokens) for owner in range(data.size)]
        for owner, message in enumerate(sent):
            for shard, mask, payload in self._parts(owner, number, message):
                part = slice(shard.start, shard.stop)
                key = key_of(mask, number, shard.chunk.name, self._seed, "replica", self._index)
                self._kernels.encode(x[shard.chunk][part], base[shard.chunk][part], mask, self._format, key, payload)
        received = sent[self._index].repeat(data.size, 1)
        data.exchange({peer: sent[peer] for peer in data.peers}, {peer: received[peer] for peer in data.peers}).wait()
        loss_sum, all_tokens = self._read_headers(data, number, list(received))

        mine = self._message(self._index, number)
        parts = zip(self._parts(self._index, number, mine), self._parts(self._index, number, received), strict=True)
        for (shard, mask, payload), (_, _, contributions) in parts:
            total = error[shard.chunk].clone()
            self._kernels.add_decoded(contributions, mask, self._format, 1 / data.size, total)
            key = key_of(mask, number, shard.chunk.name, self._seed, "owner", self._index)
            self._kernels.encode(total, None, mask, self._format, key, payload)
        merged = [mine if owner == self._index else torch.empty_like(sent[owner]) for owner in range(data.size)]
        data.exchange(dict.fromkeys(data.peers, mine), {peer: merged[peer] for peer in data.peers}).wait()
        self._read_headers(data, number, merged)
        return Sync(number, sent, received, merged, loss_sum / max(1, all_tokens), data.bytes_sent - bytes_before)

    def add(self, number: int, messages: Sequence[Tensor], weight: float, *targets: Vector) -> None:
        """To one or two targets, add weight × the vector that a message for each owner encodes."""
        for owner, message in enumerate(messages):
            for shard, mask, payload in self._parts(owner, number, message):
                parts = (target[shard.chunk][shard.start : shard.stop] for target in targets)
                self._kernels.add_decoded(payload, mask, self._format, weight, *parts)

    def keep_remainder(self, error: Vector, sync: Sync) -> None:
        """error += mean(received) − merged, on this replica's shards."""
        for message, weight in ((sync.received, 1 / len(sync.received)), (sync.merged[self._index], -1.0)):
            for shard, mask, payload in self._parts(self._index, sync.number, message):
                self._kernels.add_decoded(payload, mask, self._format, weight, error[shard.chunk])

    def _payload_size(self, shard: Shard) -> int:
        if shard.start == shard.stop:
            return 0
        config = self._config
        return self._format.size(masked_count(config.random_method, config.randomp_ratio, shard.stop - shard.start))

    def _message(self, owner: int, number: int, loss_sum: float = 0, tokens: int = 0) -> Tensor:
        message = torch.empty(HEADER_BYTES + sum(self._sizes[owner]), dtype=torch.uint8, device=self._device)
        header = torch.tensor([number, len(message), loss_sum, tokens], dtype=torch.float64)
        message[:HEADER_BYTES] = header.view(torch.uint8)
        return message

    def _parts(self, owner: int, number: int, message: Tensor) -> Iterator[tuple[Shard, Mask, Tensor]]:
        method, ratio = self._config.random_method, self._config.randomp_ratio
        for shard, payload in zip(
            self._shards[owner], message[..., HEADER_BYTES:].split(self._sizes[owner], dim=-1), strict=True
        ):
            if length := shard.stop - shard.start:
                yield (
                    shard,
                    choose_mask(method, ratio, length, f"{shard.chunk.name}/{owner}", self._seed, number),
                    payload,
                )

    def _read_headers(self, data: Group, number: int, messages: Sequence[Tensor]) -> tuple[float, float]:
        headers = torch.stack([message[:HEADER_BYTES] for message in messages]).view(torch.float64).tolist()
        for rank, message, (their_number, length, _, _) in zip(data.ranks, messages, headers, strict=True):
            if (their_number, length) != (number, len(message)):
                raise HighballError(
                    f"Rank {rank} sent {length:.0f} bytes for sync {their_number:.0f}, "
                    f"but {len(message)} bytes for sync {number} were due."
                )
        return sum(header[2] for header in headers), sum(header[3] for header in headers)


def bytes_a_sync(lengths: Sequence[int], config: CompressionConfig, replicas: int) -> int:
    """What a replica sends, for chunks of these lengths."""
    format = Format(config.quant_bits, config.topk_ratio, config.quant_bucket_size)
    counts = (masked_count(config.random_method, config.randomp_ratio, max(1, n // replicas)) for n in lengths)
    return 2 * (replicas - 1) * (HEADER_BYTES + sum(map(format.size, counts)))
