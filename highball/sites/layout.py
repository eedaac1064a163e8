"""The model as host and sites both see it: flat segments, their files, and the payloads of their syncs.

None of this depends on how a site divides the model among its ranks.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from highball.comm.compression.mask import MAX_LENGTH
from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import BadMessage, is_digest, require
from highball.comm.transport.streams import CPU
from highball.common.errors import HighballError, UsageError
from highball.data_parallel.config import CompressionConfig, ReplicaConfig
from highball.data_parallel.factory import MODES
from highball.data_parallel.outer.aggregation import OuterStep
from highball.data_parallel.outer.settings import SyncSettings
from highball.data_parallel.outer.vectors import Codec, CompressedVector, Segment, Span, WeightRange, payload_bytes
from highball.modules.build import TIED
from highball.optimizer.stateful import CONSTANT, WEIGHTS
from highball.sites.config import HOST_MODES

MAX_FRAGMENTS = 1024
_DTYPES = {
    name: getattr(torch, name)
    for name in ("float64", "float32", "bfloat16", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
}
_SETTINGS = [field.name for field in pb.SyncSettings.DESCRIPTOR.fields]
_OPTIONAL_SETTINGS = {
    "outer_lr": None,
    "outer_momentum_weight": None,
    "embedding_outer_scale": 1,
    "head_outer_scale": 1,
}
_ELEMENTS_AT_ONCE = 1 << 22


def settings_message(settings: SyncSettings) -> pb.SyncSettings:
    return pb.SyncSettings(**{name: getattr(settings, name) for name in _SETTINGS})


def settings_from(message: pb.SyncSettings) -> SyncSettings:
    """The values must lie within the limits of their flags."""
    values = {name: getattr(message, name) for name in _SETTINGS}
    values |= {name: absent for name, absent in _OPTIONAL_SETTINGS.items() if not message.HasField(name)}
    try:
        for section in (ReplicaConfig, CompressionConfig):
            section(**{field.name: values[field.name] for field in dataclasses.fields(section) if field.name in values})
    except UsageError as error:
        raise BadMessage(f"The settings of a sync are invalid: {error}") from None
    return SyncSettings(**values)


def within_extents(extents: Sequence[range], start: int, size: int) -> Iterator[range]:
    """With the extents laid end to end, yield where their `size` bytes from `start` on really lie."""
    for extent in extents:
        if part := extent[max(0, start) : max(0, start + size)]:
            yield part
        start -= len(extent)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data


def read_values(path: Path, dtype: str, target: Tensor, start: int = 0) -> None:
    """Fill the flat `target` from a file of raw values, from element `start` on, converting their type."""
    stored = _DTYPES[dtype]
    with path.open("rb") as file:
        file.seek(start * stored.itemsize)
        for part in target.split(_ELEMENTS_AT_ONCE) if len(target) > _ELEMENTS_AT_ONCE else [target]:
            buffer = part if part.dtype == stored else torch.empty(len(part), dtype=stored)
            if file.readinto(bytes_of(buffer)) != buffer.nbytes:
                raise HighballError(f"{path} is cut short.")
            if buffer is not part:
                part.copy_(buffer)


def _segment_from(message: pb.Segment) -> Segment:
    weights = tuple(WeightRange(parameter.name, 0, parameter.length) for parameter in message.parameters)
    length = sum(weight.length for weight in weights)
    require(0 < length <= MAX_LENGTH, "segment length")
    return Segment(message.name, message.place, length, weights)


def parameters_of(segment: Segment) -> Iterator[tuple[str, slice]]:
    """Each parameter's name, and where it lies in the segment."""
    start = 0
    for weight in segment.weights:
        yield weight.name, slice(start, start + weight.length)
        start += weight.length


class Layout:
    """A checked `Run` message."""

    def __init__(self, run: pb.Run) -> None:
        if run.mode not in HOST_MODES:
            raise UsageError(f"The host uses --dp-mode {run.mode[:40]}, which this Highball lacks. Upgrade it.")
        require(0 < run.fragments <= MAX_FRAGMENTS and run.segments, "number of fragments or segments")
        self.run = run
        self.mode = MODES[run.mode]
        self.outer = self.mode.outer_class()
        self.segments = [_segment_from(segment) for segment in run.segments]
        self.constant_segments = [_segment_from(segment) for segment in run.constant_segments]
        self.index_of = {segment: index for index, segment in enumerate(self.segments)}
        self.fragments: list[list[Segment]] = [[] for _ in range(run.fragments)]
        for segment in self.segments:
            self.fragments[segment.fragment(run.fragments)].append(segment)
        self.global_kinds = [kind.name for kind in self.outer.state_kinds(self.mode.sync_settings()) if kind.is_global]
        self._check_tensors(run.constants, self.constant_segments, [CONSTANT])

    @property
    def trainable(self) -> int:
        return sum(segment.length for segment in self.segments)

    def only(self, indices: Collection[int]) -> "Layout":
        """The layout as a machine sees it that holds only these segments. Its payloads leave the others out."""
        part = copy.copy(self)
        part.fragments = [[s for s in segments if self.index_of[s] in indices] for segments in self.fragments]
        return part

    @property
    def held(self) -> list[int]:
        """The indices of the segments in `fragments`."""
        return sorted(self.index_of[segment] for segments in self.fragments for segment in segments)

    def of_stage(self, cut: Sequence[int], stage: int) -> set[int]:
        """Return the indices of the segments that one stage of a pipeline holds."""
        first = sum(cut[:stage]) - (stage == 0)  # The embeddings are at −1, and the head is after the last block.
        stop = sum(cut[: stage + 1]) + (stage == len(cut) - 1)
        places = [sum(cut) if segment.name == TIED else segment.place for segment in self.segments]
        return {index for index, place in enumerate(places) if first <= place < stop}

    def extents(self, turn: pb.Turn, indices: Collection[int]) -> list[range]:
        """Return where these segments lie in a payload of this turn."""
        ranges = itertools.pairwise([0, *itertools.accumulate(self.payload_sizes(turn))])
        placed = zip(self.fragments[turn.fragment], ranges, strict=True)
        return [range(*edges) for segment, edges in placed if self.index_of[segment] in indices]

    def check_snapshot(self, snapshot: pb.Snapshot) -> None:
        self._check_tensors(snapshot.tensors, self.segments, [WEIGHTS, *self.global_kinds])
        for turn in snapshot.turns:
            self.check_turn(turn)

    def check_turn(self, turn: pb.Turn) -> None:
        require(turn.fragment < len(self.fragments) and turn.kind in pb.Turn.Kind.values(), "turn")
        if turn.kind != pb.Turn.NONE:
            settings_from(turn.settings)

    def payload_sizes(self, turn: pb.Turn) -> list[int]:
        """The bytes of each segment in a payload of this turn. Contributions and the mean have the same layout."""
        settings = settings_from(turn.settings)
        return [payload_bytes(settings, segment.length) for segment in self.fragments[turn.fragment]]

    def load_kernels(self) -> None:
        """After an install they must first be compiled. Sites would train on meanwhile, without any sync."""
        Codec(self.mode.sync_settings(), self.run.seed, 0, CPU)

    def codec(self, turn: pb.Turn) -> Codec:
        return Codec(settings_from(turn.settings), self.run.seed, turn.id, CPU)

    def split(self, turn: pb.Turn, payload: Tensor) -> CompressedVector:
        spans = map(Span.whole, self.fragments[turn.fragment])
        sizes = self.payload_sizes(turn)
        parts = payload.split(sizes) if sizes else ()
        return CompressedVector(self.codec(turn), list(zip(spans, parts, strict=True)))

    @staticmethod
    def outer_step(sync: pb.Sync, mean: CompressedVector) -> OuterStep:
        segments = [span.segment for span, _ in mean.payloads]
        return OuterStep(segments, mean, sync.lr, sync.momentum, sync.turn.round, settings_from(sync.turn.settings))

    @staticmethod
    def _check_tensors(tensors: Sequence[pb.StoredTensor], segments: Sequence[Segment], kinds: Sequence[str]) -> None:
        """Every segment must have a tensor of the first kind."""
        for tensor in tensors:
            require(tensor.kind in kinds and tensor.segment < len(segments) and tensor.dtype in _DTYPES, "tensor")
            size = segments[tensor.segment].length * _DTYPES[tensor.dtype].itemsize
            require(tensor.blob.size == size and is_digest(tensor.blob.digest), "tensor file")
        present = {tensor.segment for tensor in tensors if tensor.kind == kinds[0]}
        require(len(present) == len(segments), "list of tensors")


class ConstantReader:
    """Reads frozen weights and buffers by name. `locate` returns a blob's file."""

    def __init__(self, layout: Layout, locate: Callable[[pb.Blob], Path]) -> None:
        self._locate = locate
        self._places = {
            name: (tensor, span)
            for tensor in layout.run.constants
            for name, span in parameters_of(layout.constant_segments[tensor.segment])
        }
        self._trained = {name: span for segment in layout.segments for name, span in parameters_of(segment)}

    def blobs_of(self, names: Iterable[str]) -> list[pb.Blob]:
        blobs = (self._places[name][0].blob for name in names if name in self._places)
        return list({blob.digest: blob for blob in blobs}.values())

    def read_into(self, name: str, target: Tensor) -> None:
        """A weight that is trained becomes zero, since its values come from the global model."""
        tensor, span = self._places.get(name, (None, self._trained.get(name)))
        if target.numel() != (span.stop - span.start if span else 0):
            raise UsageError(
                f"The host's model and the one that its config gives here differ in {name}. "
                "Install the version of transformers that the host has."
            )
        if tensor and span:
            read_values(self._locate(tensor.blob), tensor.dtype, target.detach().view(-1), span.start)
        else:
            target.detach().zero_()
