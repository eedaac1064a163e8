"""A compressed mean through owners: each replica merges one shard for all, so its traffic does not grow with them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from highball.comm.compression.format import Format
from highball.comm.compression.kernels import kernels_for
from highball.comm.compression.mask import MAX_LENGTH, Mask, choose_mask, key_of, masked_count
from highball.comm.membership.transactions import Attempt
from highball.comm.transport.group import Group, wait_all
from highball.common.errors import UsageError
from highball.data_parallel.config import SyncRule
from highball.data_parallel.messages import HEADER_BYTES, Tally, largest_value, new_message, read_headers
from highball.data_parallel.screening import faults_among
from highball.optimizer.chunks import Chunk, Shard

Vector = Mapping[Chunk, Tensor]
Errors = dict[Chunk, tuple[Shard, Tensor]]  # What an owner's compression has not delivered, and of which shard.


class Offer(NamedTuple):
    """A replica's side of a sync. It contributes x − base."""

    number: int
    x: Vector
    base: Vector
    errors: Errors
    tally: Tally
    exact_at_home: bool  # Its own shard crosses no link, and is then not compressed on the way in.
    usual_size: float | None  # If set, messages are screened, and values within reach of this size always pass.


@dataclass
class Sync:
    """A finished exchange. It has changed no state yet."""

    number: int
    owners: "Owners"
    merged: list[Tensor]  # By owner.
    tally: Tally
    sent: dict[int, Tensor] = field(default_factory=dict)  # This replica's contribution, by owner.
    errors: Errors = field(default_factory=dict)
    left_out: bool = False
    bytes_sent: int = 0

    def add_sent(self, weight: float, target: Vector) -> None:
        self.owners.add(self.number, self.sent, weight, target)

    def add_merged(self, weight: float, *targets: Vector) -> None:
        self.owners.add(self.number, dict(enumerate(self.merged)), weight, *targets)


def _format_of(rule: SyncRule) -> Format:
    return Format(rule.quant_bits, rule.topk_ratio, rule.quant_bucket_size, rule.quant_stochastic)


def _payload_size(rule: SyncRule, length: int) -> int:
    return _format_of(rule).size(masked_count(rule.random_method, rule.randomp_ratio, length)) if length else 0


def bytes_an_update(lengths: Sequence[int], rule: SyncRule, replicas: int) -> float:
    """What a replica sends on average, for chunks of these lengths."""
    each = rule.sync_fragments * HEADER_BYTES + sum(_payload_size(rule, length // replicas) for length in lengths)
    return 2 * (replicas - 1) * each / rule.sync_steps


class Owners:
    def __init__(self, chunks: Sequence[Chunk], rule: SyncRule, seed: int, count: int, device: torch.device) -> None:
        self._rule = rule
        self._seed = seed
        self._device = device
        self._format = _format_of(rule)
        self._kernels = kernels_for(device, self._format)
        self.shards = [[chunk.shard(owner, count) for chunk in chunks] for owner in range(count)]
        for chunk in chunks:
            if chunk.length > MAX_LENGTH * count:
                raise UsageError(
                    f"{chunk.name} has {chunk.length:,} weights, but the limit is {MAX_LENGTH:,} a replica."
                )
        self._sizes = [[_payload_size(rule, shard.length) for shard in shards] for shards in self.shards]

    def exchange(self, data: Group, members: Sequence[int], offer: Offer) -> Attempt[Sync]:
        """`members` of the group contribute, and own a shard each; any others only listen. This reads only."""
        number, bytes_before = offer.number, data.bytes_sent
        place = members.index(data.index) if data.index in members else None
        merged = [self._message(owner, number, offer.tally) for owner in range(len(members))]
        from_owners = {member: merged[owner] for owner, member in enumerate(members) if owner != place}
        sync = Sync(number, self, merged, offer.tally, left_out=place is None)
        accused = dict[int, str]()
        if place is None:
            data.exchange({}, from_owners).wait()
        else:
            sync.sent = {
                owner: self._contribution(owner, place, offer)
                for owner in range(len(members))
                if owner != place or not offer.exact_at_home
            }
            received = sync.sent.get(place, merged[place]).repeat(len(members), 1)
            others = [(owner, member) for owner, member in enumerate(members) if owner != place]
            arriving = data.exchange({m: sync.sent[o] for o, m in others}, {m: received[o] for o, m in others})
            # gloo sends only once it hears that the receive is posted, which on a long link is worth doing now.
            early = [data.exchange({}, from_owners)] if data.posts_early else []
            arriving.wait()
            rows = {o: received[o] for o in range(len(members)) if o != place or not offer.exact_at_home}
            tallies, accused = self._read({members[o]: (place, row) for o, row in rows.items()}, offer)
            tallies.setdefault(data.index, offer.tally)
            merged[place] = self._merge(place, received, [tallies.get(member) for member in members], offer, sync)
            wait_all([data.exchange(dict.fromkeys(data.peers, merged[place]), {} if early else from_owners), *early])
        tallies, faults = self._read({member: (owner, merged[owner]) for owner, member in enumerate(members)}, offer)
        sync.tally = next(iter(tallies.values()), offer.tally)
        sync.bytes_sent = data.bytes_sent - bytes_before
        return Attempt(sync, faults | accused)

    def add(self, number: int, messages: Mapping[int, Tensor], weight: float, *targets: Vector) -> None:
        """To one or two targets, add weight × the vector that the messages for these owners encode."""
        for owner, message in messages.items():
            for shard, mask, payload in self._parts(owner, number, message):
                parts = (shard.of(target[shard.chunk]) for target in targets)
                self._kernels.add_decoded(payload, mask, self._format, weight, *parts)

    def _contribution(self, owner: int, place: int, offer: Offer) -> Tensor:
        message = self._message(owner, offer.number, offer.tally)
        for shard, mask, payload in self._parts(owner, offer.number, message):
            key = key_of(mask, offer.number, shard.chunk.name, self._seed, "replica", place)
            x, base = shard.of(offer.x[shard.chunk]), shard.of(offer.base[shard.chunk])
            self._kernels.encode(x, base, mask, self._format, key, payload)
        return message

    def _merge(self, place: int, received: Tensor, tallies: list[Tally | None], offer: Offer, sync: Sync) -> Tensor:
        """compress(mean + error), with what that loses in `sync.errors`. A row without a tally is unusable."""
        number, usable = offer.number, [tally for tally in tallies if tally]
        weights = [tally.weight / (sum(t.weight for t in usable) or 1) if tally else 0 for tally in tallies]
        message = self._message(place, number, Tally.of_all(usable))
        parts = zip(self._parts(place, number, message), self._parts(place, number, received), strict=True)
        for (shard, mask, payload), (_, _, rows) in parts:
            held, error = offer.errors.get(shard.chunk, (None, None))
            total = error.clone() if error is not None and held == shard else torch.zeros_like(shard.master)
            for row, weight in enumerate(weights):
                if weight and row == place and offer.exact_at_home:
                    total.add_(shard.of(offer.x[shard.chunk]) - shard.of(offer.base[shard.chunk]), alpha=weight)
                elif weight:
                    self._kernels.add_decoded(rows[row], mask, self._format, weight, total)
            key = key_of(mask, number, shard.chunk.name, self._seed, "owner", place)
            self._kernels.encode(total, None, mask, self._format, key, payload)
            self._kernels.add_decoded(payload, mask, self._format, -1.0, total)
            sync.errors[shard.chunk] = shard, total
        return message

    def _read(
        self, messages: Mapping[int, tuple[int, Tensor]], offer: Offer
    ) -> tuple[dict[int, Tally], dict[int, str]]:
        """Of each member's message for an owner: the tallies of the sound ones, and the faults of the others."""
        if not messages:
            return {}, {}
        headers = dict(zip(messages, read_headers([message for _, message in messages.values()]), strict=True))
        faults = {}
        if offer.usual_size is not None:
            sizes = {member: self._largest(*messages[member], offer.number) for member in messages}
            sizes |= {m: math.nan for m, (_, _, tally) in headers.items() if not all(0 <= n < math.inf for n in tally)}
            faults = faults_among(sizes, offer.usual_size)
        for member, (number, length, _) in headers.items():
            if (number, length) != (offer.number, due := len(messages[member][1])):
                faults[member] = f"{length} bytes for sync {number}, but {due} bytes for sync {offer.number} were due"
        return {member: header.tally for member, header in headers.items() if member not in faults}, faults

    def _largest(self, owner: int, message: Tensor, number: int) -> float:
        sizes = [largest_value(part, self._format, mask.count) for _, mask, part in self._parts(owner, number, message)]
        return float(torch.stack(sizes).max()) if sizes else 0.0

    def _message(self, owner: int, number: int, tally: Tally) -> Tensor:
        return new_message(sum(self._sizes[owner]), number, tally, self._device)

    def _parts(self, owner: int, number: int, message: Tensor) -> Iterator[tuple[Shard, Mask, Tensor]]:
        method, ratio = self._rule.random_method, self._rule.randomp_ratio
        payloads = message[..., HEADER_BYTES:].split(self._sizes[owner], dim=-1) if self._sizes[owner] else ()
        for shard, payload in zip(self.shards[owner], payloads, strict=True):
            if shard.length:
                mask = choose_mask(method, ratio, shard.length, f"{shard.chunk.name}/{owner}", self._seed, number)
                yield shard, mask, payload
