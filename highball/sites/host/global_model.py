"""The host's global model. It lives in files, and is worked on one segment at a time.

Its working files are only a cache of "the snapshot, plus the log after it". One thread at a time may use it.
"""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from highball.comm.rpc import sites_pb2 as pb
from highball.data_parallel.outer.aggregation import aggregate, normalized
from highball.data_parallel.outer.vectors import Codec, CompressedVector, Segment, Span
from highball.data_parallel.screening import Screen, Update, Verdict
from highball.optimizer.stateful import ERROR, WEIGHTS
from highball.sites.host.folder import Damaged, HostFolder, publish, with_trailer, write_at
from highball.sites.host.ledger import used_shares
from highball.sites.layout import Layout, bytes_of, dtype_name, read_values, settings_from


def store_tensor(folder: HostFolder, kind: str, segment: int, values: Tensor) -> pb.StoredTensor:
    """Most published weights are exact in 16 bits, and are then stored and sent so."""
    for dtype in (torch.bfloat16, torch.float16) if values.dtype == torch.float32 else ():
        if all(torch.equal(part.to(dtype).float(), part) for part in values.split(1 << 20)):
            values = values.to(dtype)
            break
    return pb.StoredTensor(kind=kind, segment=segment, dtype=dtype_name(values), blob=folder.add_blob(bytes_of(values)))


class GlobalModel:
    def __init__(self, folder: HostFolder, layout: Layout, snapshot: pb.Snapshot) -> None:
        self._folder = folder
        self._layout = layout
        self._screen = Screen[str]()
        self._working: set[tuple[str, int]] = set()  # The tensors that have changed since the snapshot.
        self._stored = {(tensor.kind, tensor.segment): tensor for tensor in snapshot.tensors}

    def read(self, kind: str, segment: Segment) -> Tensor:
        values = torch.empty(segment.length)
        self.read_into(kind, segment, values)
        return values

    def read_into(self, kind: str, segment: Segment, target: Tensor, start: int = 0) -> None:
        key = (kind, self._layout.index_of[segment])
        if key in self._working:
            read_values(self._path(*key), "float32", target, start)
        elif stored := self._stored.get(key):
            read_values(self._folder.blob(stored.blob), stored.dtype, target, start)
        else:
            target.zero_()

    def weights_file(self, segment: Segment) -> Path:
        """A file with the segment's current weights in fp32."""
        key = (WEIGHTS, self._layout.index_of[segment])
        if key not in self._working:
            self._write(WEIGHTS, segment, self.read(WEIGHTS, segment))
        return self._path(*key)

    def log(self, entry: pb.Entry, uploads: Mapping[str, Path], inner_lr: float) -> None:
        """Complete an entry from its contributions, apply it, and write it. `uploads` has the payloads, by site id."""
        draft = self._folder.scratch / "entry"
        if entry.HasField("sync"):
            self._judge(entry, uploads, inner_lr)
            self._aggregate(entry, uploads, draft)
        self._folder.until_written(lambda: write_at(draft, with_trailer(entry), entry.sync.payload_bytes))
        self._folder.until_written(lambda: publish(draft, self._folder.entry(entry.number)))

    def replay(self, entry: pb.Entry) -> None:
        sync = entry.sync
        path = self._folder.entry(entry.number)
        if not sync.payload_bytes:
            return
        for (span, read), expected in zip(self._parts(sync.turn), sync.checksums, strict=True):
            try:
                is_intact = self._step(sync, span, read(path)) == expected
            except ValueError:
                is_intact = False
            if not is_intact:
                raise Damaged(f"{path} does not give the weights that it gave when it was written.")

    def store(self) -> list[pb.StoredTensor]:
        """Write the tensors of a snapshot. The error feedback is left out, since it may start again from zero."""
        for kind, index in sorted(key for key in self._working if key[0] != ERROR):
            values = self.read(kind, self._layout.segments[index])
            self._stored[kind, index] = store_tensor(self._folder, kind, index, values)
        return [tensor for _, tensor in sorted(self._stored.items())]

    def _judge(self, entry: pb.Entry, uploads: Mapping[str, Path], inner_lr: float) -> None:
        turn = entry.sync.turn
        measure = partial(_measure, self._layout.codec(turn), list(self._parts(turn)), turn.settings.topk_ratio < 1)
        updates = {share.name: measure(share, uploads[share.contribution.site]) for share in entry.shares}
        sound = {name: update for name, update in updates.items() if update}
        verdicts = self._screen.judge(turn.fragment, sound, inner_lr)
        for share in entry.shares:
            verdict = verdicts.get(share.name, Verdict(0, "a payload that cannot be decoded"))
            share.scale *= verdict.scale
            share.reason = verdict.reason
            if verdict.reason:
                share.outcome = pb.Share.CLIPPED if verdict.scale else pb.Share.REJECTED

    def _aggregate(self, entry: pb.Entry, uploads: Mapping[str, Path], draft: Path) -> None:
        sync = entry.sync
        shares = used_shares(entry)
        if not shares:
            return
        settings = settings_from(sync.turn.settings)
        weights = normalized([share.weight for share in shares])
        # One slow laptop beside a workstation is hardly more than one worker.
        sync.lr = settings.outer_rate(round(1 / sum(weight**2 for weight in weights), 9))
        sync.momentum = settings.outer_momentum
        terms = [(w * share.scale, uploads[share.contribution.site]) for w, share in zip(weights, shares, strict=True)]
        for span, read in self._parts(sync.turn):
            mean = self._mean(sync.turn, span, read, terms)
            self._folder.until_written(lambda mean=mean: write_at(draft, bytes_of(mean), sync.payload_bytes))  # type: ignore[misc]
            sync.payload_bytes += len(mean)
            sync.checksums.append(self._step(sync, span, mean))

    def _mean(self, turn: pb.Turn, span: Span, read: "_PartReader", terms: Sequence[tuple[float, Path]]) -> Tensor:
        total = self.read(ERROR, span.segment)
        mean = torch.empty(read.size, dtype=torch.uint8)
        aggregate(self._layout.codec(turn), span, ((weight, read(path)) for weight, path in terms), total, mean)
        self._write(ERROR, span.segment, total.mul_(turn.settings.error_decay))
        return mean

    def _step(self, sync: pb.Sync, span: Span, mean: Tensor) -> int:
        """Take one segment's outer step, and return the checksum of its new weights."""
        layout = self._layout
        segment = span.segment
        kinds = [kind.name for kind in layout.outer.state_kinds(settings_from(sync.turn.settings)) if kind.is_global]
        vectors = {kind: {segment: self.read(kind, segment)} for kind in (WEIGHTS, *kinds)}
        step = layout.outer_step(sync, CompressedVector(layout.codec(sync.turn), [(span, mean)]))
        layout.outer.outer_step(step, vectors[WEIGHTS], vectors)
        for kind, vector in vectors.items():
            self._write(kind, segment, vector[segment])
        return zlib.crc32(bytes_of(vectors[WEIGHTS][segment]))

    def _parts(self, turn: pb.Turn) -> Iterator[tuple[Span, "_PartReader"]]:
        offset = 0
        for segment, size in zip(self._layout.fragments[turn.fragment], self._layout.payload_sizes(turn), strict=True):
            yield Span.whole(segment), _PartReader(offset, size)
            offset += size

    def _write(self, kind: str, segment: Segment, values: Tensor) -> None:
        key = (kind, self._layout.index_of[segment])
        self._folder.until_written(lambda: write_at(self._path(*key), bytes_of(values)))
        self._working.add(key)

    def _path(self, kind: str, index: int) -> Path:
        return self._folder.scratch / f"{kind}-{index}"


class _PartReader:
    """Reads one segment's part of any payload of a turn."""

    def __init__(self, offset: int, size: int) -> None:
        self._offset = offset
        self.size = size

    def __call__(self, path: Path) -> Tensor:
        part = torch.empty(self.size, dtype=torch.uint8)
        read_values(path, "uint8", part, self._offset)
        return part


def _measure(
    codec: Codec, parts: Sequence[tuple[Span, _PartReader]], has_positions: bool, share: pb.Share, upload: Path
) -> Update | None:
    """Returns None for a payload that would fail half-way through the aggregation."""
    length = sum(span.length for span, _ in parts)
    samples = [torch.zeros(0)]
    largest = [0.0]
    try:
        for span, read in parts:
            part = CompressedVector(codec, [(span, read(upload))])
            if has_positions:  # Nothing else can be invalid.
                part.dense()
            samples.append(part.sample(share_of_all=span.length / length))
            largest.append(part.largest_value())
    except ValueError:
        return None
    contribution = share.contribution
    peak = max(largest) if all(map(math.isfinite, largest)) else math.nan
    return Update(torch.cat(samples), peak, contribution.updates, contribution.tokens, share.own_data)
