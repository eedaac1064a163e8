"""The host's global model. Only the host takes the outer step, and it logs what that does to the global weights θ:

    s = Σ wᵢcᵢ                    the weighted mean of the sites' contributions
    d = outer_step(s) + e         the change that the mode calls for, plus what compression lost before
    change = compress(d)          the payload of the log's entry
    θ = θ + change
    e = β(d − change)

Screening first clips or rejects contributions, so the wᵢ may sum to less than 1. The sites add the change in step 2 of
site/weights.py.

So the global weights are the sum of the log, and a site needs neither the outer optimizer nor its state.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor
from zlib_ng import zlib_ng

from highball.comm.rpc import sites_pb2 as pb
from highball.data_parallel.outer.aggregation import OuterStep, aggregate, normalized
from highball.data_parallel.outer.sync_rules import workers_by_weight, workers_when_stale
from highball.data_parallel.outer.vectors import Codec, CompressedVector, Segment, Span
from highball.data_parallel.screening import Screen, Verdict
from highball.optimizer.stateful import ERROR, WEIGHTS
from highball.sites.host.contributions import TILE_LENGTH, ExactMean, Inspector, Part, Terms, Tile, weighted_sum
from highball.sites.host.cores import Cores
from highball.sites.host.folder import Damaged, HostFolder, blob_of, publish, with_trailer, write_at
from highball.sites.host.ledger import used_shares
from highball.sites.host.uploads import Payload
from highball.sites.host.working_tensors import WorkingTensors
from highball.sites.layout import Layout, parameters_of
from highball.sites.sync_messages import settings_from
from highball.sites.tensor_files import bytes_of, dtype_name, read_values

_GROUP_LENGTH = 1 << 23  # Short segments are synced together, up to this many weights, so that all cores have tiles.


def store_tensor(folder: HostFolder, kind: str, segment: int, values: Tensor, writes: bool = True) -> pb.StoredTensor:
    """Most published weights are exact in 16 bits, and are then stored and sent so. `writes` false only names them."""
    for dtype in (torch.bfloat16, torch.float16) if values.dtype == torch.float32 else ():
        if all(torch.equal(part.to(dtype).float(), part) for part in values.split(1 << 20)):
            values = values.to(dtype)
            break
    describe = folder.add_blob if writes else blob_of
    return pb.StoredTensor(kind=kind, segment=segment, dtype=dtype_name(values), blob=describe(bytes_of(values)))


def read_part(part: Part, file: IO[bytes]) -> Tensor:
    """Read one segment's bytes from the file of a logged entry."""
    values = torch.empty(part.size, dtype=torch.uint8)
    file.seek(part.offset)
    if file.readinto(bytes_of(values)) != part.size:  # type: ignore[attr-defined]
        raise ValueError("the payload is cut short")
    return values


class _OpenSegment(NamedTuple):
    """A segment whose tiles a sync is changing in place."""

    part: Part
    tensors: dict[str, Tensor]  # By kind: the weights, the error feedback, and the outer optimizer's state.
    change: Tensor  # Its bytes of the entry's payload.


class GlobalModel:
    """One thread at a time may call it, and it spreads a sync over the cores. A reader needs no outer state."""

    def __init__(self, folder: HostFolder, layout: Layout, tensors: WorkingTensors, with_state: bool = True) -> None:
        self.tensors = tensors
        self._folder = folder
        self._layout = layout
        self._kinds = [WEIGHTS, *(layout.global_kinds if with_state else ())]
        self._screen = Screen[str]()
        self._cores = Cores()
        self._places = {name: (segment, span) for segment in layout.segments for name, span in parameters_of(segment)}

    def load(self, stored: Collection[pb.StoredTensor]) -> None:
        self.tensors.clear()
        for tensor in (tensor for tensor in stored if tensor.kind in self._kinds):
            segment = self._layout.segments[tensor.segment]
            values = torch.empty(segment.length)
            read_values(self._folder.blob(tensor.blob), tensor.dtype, values)
            self.tensors.write(tensor.kind, segment, values)

    def frozen(self, with_state: bool) -> "GlobalModel":
        """Return the model as it is now, for another thread to read while syncs go on."""
        kinds = self._kinds if with_state else [WEIGHTS]
        return GlobalModel(self._folder, self._layout, self.tensors.frozen(kinds), with_state)

    def store(self) -> list[pb.StoredTensor]:
        """Write the tensors of a snapshot. The error feedback is left out, since it may start again from zero."""
        return [
            store_tensor(self._folder, kind, index, self.tensors.read(kind, segment))
            for kind in self._kinds
            for index, segment in enumerate(self._layout.segments)
            if self.tensors.has(kind, segment)
        ]

    def read_parameter(self, name: str, target: Tensor) -> bool:
        """Copy a parameter's global weights. Returns False for one that is not trained."""
        if name not in self._places:
            return False
        segment, span = self._places[name]
        target.detach().view(-1).copy_(self.tensors.view(WEIGHTS, segment)[span])
        self.tensors.release_views()
        return True

    def log(
        self,
        entry: pb.Entry,
        uploads: Mapping[str, Payload],
        inner_lr: float,
        is_stale: bool,
        rates_differ: bool = False,
    ) -> None:
        """Complete an entry from its contributions, apply it, and write it. `uploads` has the payloads, by site id."""
        draft = self._folder.scratch / "entry"
        if entry.HasField("sync"):
            self._judge(entry, uploads, inner_lr, rates_differ)
            self._take_outer_step(entry, uploads, draft, is_stale)
        self._folder.until_written(lambda: write_at(draft, with_trailer(entry), entry.sync.payload_bytes))
        self._folder.until_written(lambda: publish(draft, self._folder.entry(entry.number)))

    def replay(self, entry: pb.Entry, segments: Collection[Segment]) -> None:
        """Apply a logged entry to these segments. If it is damaged, they are left half-way."""
        sync = entry.sync
        if not sync.payload_bytes:
            return
        path = self._folder.entry(entry.number)
        with path.open("rb") as payload:
            for part, expected in zip(self._parts(sync.turn), sync.checksums, strict=True):
                try:
                    is_intact = part.span.segment not in segments or self._redo(sync, part, payload) == expected
                except ValueError:
                    is_intact = False
                if not is_intact:
                    raise Damaged(f"{path} does not give the weights that it gave when it was written.")

    def _redo(self, sync: pb.Sync, part: Part, payload: IO[bytes]) -> int:
        """Apply one segment's part of a logged sync, and return the checksum of its new weights."""
        segment = part.span.segment
        change = CompressedVector(self._layout.codec(sync.turn), [(part.span, read_part(part, payload))])
        if len(self._kinds) > 1:
            state = self._read_state(sync, segment)
            self._layout.outer.recover_state(self._outer_step(sync, change), state)
            self._write_state(state, segment)
        return self._add_to_weights(change, segment)

    def _judge(self, entry: pb.Entry, uploads: Mapping[str, Payload], inner_lr: float, rates_differ: bool) -> None:
        turn = entry.sync.turn
        inspector = Inspector(self._layout.codec(turn), list(self._parts(turn)), turn.id)
        shares = list(entry.shares)
        updates = self._cores.map(lambda share: inspector.inspect(share, uploads[share.contribution.site]), shares)
        sound = {share.name: update for share, update in zip(shares, updates, strict=True) if update}
        verdicts = self._screen.judge(turn.fragment, sound, inner_lr, rates_differ)
        for share in entry.shares:
            verdict = verdicts.get(share.name, Verdict(0, "a payload that cannot be decoded"))
            share.scale *= verdict.scale
            share.reason = verdict.reason
            if verdict.reason:
                share.outcome = pb.Share.CLIPPED if verdict.scale else pb.Share.REJECTED

    def _take_outer_step(self, entry: pb.Entry, uploads: Mapping[str, Payload], draft: Path, is_stale: bool) -> None:
        sync = entry.sync
        shares = used_shares(entry)
        if not shares:
            return
        settings = settings_from(sync.turn.settings)
        weights = normalized([share.weight for share in shares])
        workers = workers_by_weight(weights)
        if is_stale:
            workers = workers_when_stale(workers, settings)
        sync.lr = settings.outer_rate(workers)
        sync.momentum = settings.outer_momentum
        terms = [(w * share.scale, uploads[share.contribution.site]) for w, share in zip(weights, shares, strict=True)]
        for parts in _groups(self._parts(sync.turn)):
            self._sync_segments(sync, parts, terms, draft)

    def _sync_segments(self, sync: pb.Sync, parts: Sequence[Part], terms: Terms, draft: Path) -> None:
        """Change these segments, a tile at a time on each core, and append their change to the entry."""
        codec = self._layout.codec(sync.turn)
        segments = [self._open(sync, part) for part in parts]
        tiles = [(each, tile) for each in segments for tile in each.part.tiles(codec.format, TILE_LENGTH)]
        tile_checksums = self._cores.map(lambda pair: self._sync_tile(sync, codec, terms, *pair), tiles)
        checksums = dict.fromkeys(parts, 0)
        for (segment, tile), checksum in zip(tiles, tile_checksums, strict=True):
            checksums[segment.part] = zlib_ng.crc32_combine(checksums[segment.part], checksum, 4 * tile.span.length)
        for part, tensors, change in segments:
            self._folder.until_written(partial(write_at, draft, bytes_of(change), part.offset))
            sync.payload_bytes += part.size
            sync.payload_checksum = zlib_ng.crc32(bytes_of(change), sync.payload_checksum)
            sync.checksums.append(checksums[part])
            for kind, values in tensors.items():
                self.tensors.write(kind, part.span.segment, values)

    def _open(self, sync: pb.Sync, part: Part) -> _OpenSegment:
        kinds = [WEIGHTS, ERROR, *self._state_kinds(sync)]
        tensors = {kind: self.tensors.read(kind, part.span.segment) for kind in kinds}
        return _OpenSegment(part, tensors, torch.empty(part.size, dtype=torch.uint8))

    def _sync_tile(self, sync: pb.Sync, codec: Codec, terms: Terms, segment: _OpenSegment, tile: Tile) -> int:
        """Apply the rule at the top of this file to one tile, and return the checksum of its new weights."""
        span = tile.span
        tensors = {kind: tile.of(values) for kind, values in segment.tensors.items()}
        weights = tensors.pop(WEIGHTS)
        error = tensors.pop(ERROR)
        state = {kind: {span.segment: values} for kind, values in tensors.items()}
        start = tile.offset - segment.part.offset
        change = segment.change[start : start + tile.size]

        mean = ExactMean.of(span, weighted_sum(codec, tile, terms))
        # An outer step only adds to the weights, so it may as well add to the error feedback.
        self._layout.outer.outer_step(self._outer_step(sync, mean), {span.segment: error}, state)
        aggregate(codec, span, (), error, change)  # With no terms, it compresses d, and leaves d − change in `error`.
        codec.add_decoded(span, change, 1.0, weights)
        error.mul_(sync.turn.settings.error_decay)
        return zlib_ng.crc32(bytes_of(weights))

    def _add_to_weights(self, change: CompressedVector, segment: Segment) -> int:
        weights = self.tensors.read(WEIGHTS, segment)
        change.add_to({segment: weights})
        self.tensors.write(WEIGHTS, segment, weights)
        return zlib_ng.crc32(bytes_of(weights))

    def _state_kinds(self, sync: pb.Sync) -> list[str]:
        kinds = self._layout.outer.state_kinds(settings_from(sync.turn.settings))
        return [kind.name for kind in kinds if kind.is_global]

    def _read_state(self, sync: pb.Sync, segment: Segment) -> dict[str, dict[Segment, Tensor]]:
        return {kind: {segment: self.tensors.read(kind, segment)} for kind in self._state_kinds(sync)}

    def _write_state(self, state: Mapping[str, Mapping[Segment, Tensor]], segment: Segment) -> None:
        for kind, vector in state.items():
            self.tensors.write(kind, segment, vector[segment])

    @staticmethod
    def _outer_step(sync: pb.Sync, mean: CompressedVector) -> OuterStep:
        segments = [span.segment for span, _ in mean.payloads]
        return OuterStep(segments, mean, sync.lr, sync.momentum, sync.turn.round)

    def _parts(self, turn: pb.Turn) -> Iterator[Part]:
        offset = 0
        for segment, size in zip(self._layout.fragments[turn.fragment], self._layout.payload_sizes(turn), strict=True):
            yield Part(Span.whole(segment), offset, size)
            offset += size


def _groups(parts: Iterable[Part]) -> Iterator[list[Part]]:
    """Yield runs of consecutive segments that are short together. A long segment comes alone."""
    group: list[Part] = []
    for part in parts:
        if group and sum(each.span.length for each in (*group, part)) > _GROUP_LENGTH:
            yield group
            group = []
        group.append(part)
    yield group
