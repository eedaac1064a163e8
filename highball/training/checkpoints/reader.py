"""Reading shards from a checkpoint into tensors of any layout, fetching from peers what this disk lacks."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from highball.comm.transport.groups import build_group
from highball.comm.transport.shard_spec import ShardSpec
from highball.common.errors import HighballError, UsageError
from highball.common.text import byte_size
from highball.optimizer.stateful import ERROR, FINAL, LOCAL, WEIGHTS, TensorShard
from highball.training.checkpoints import format
from highball.training.checkpoints.search import Checkpoint

log = logging.getLogger(__name__)

_RECUT_AT_ONCE = 1 << 20
File = tuple[int, str]  # The rank that wrote it, and its name.


class _Stored(NamedTuple):
    file: File
    start: int
    length: int
    shard_spec: ShardSpec | None


class _Read(NamedTuple):
    key: str
    take: Callable[[Tensor], None]  # Given the stored piece.


def _put(target: Tensor, offset: int, weight: float | None, stored: Tensor) -> None:
    """Without a weight this copies, and with one it adds."""
    source = stored[offset : offset + len(target)].to(target.device)
    if weight is None:
        target.copy_(source)
    else:
        target.add_(source * weight)


def _slices(shard_spec: ShardSpec | None) -> int:
    return shard_spec.tensor_size if shard_spec else 1


def _extent(shard_spec: ShardSpec | None, start: int, length: int) -> list[int]:
    ends = torch.tensor([start, start + length - 1])
    return (shard_spec.in_whole(ends) if shard_spec else ends).tolist()


class _Recut:
    """A piece that is wanted in other slices than it was saved in, so each element is looked up."""

    def __init__(self, shard: TensorShard, weight: float | None) -> None:
        self.shard, self._weight, self.missing = shard, weight, len(shard.tensor)

    def take(self, stored: _Stored, values: Tensor) -> None:
        shard, target = self.shard, self.shard.tensor
        for offset in range(0, len(values), _RECUT_AT_ONCE):
            slab = values[offset : offset + _RECUT_AT_ONCE]
            at = torch.arange(len(slab)) + stored.start + offset
            at = stored.shard_spec.in_whole(at) if stored.shard_spec else at
            at = (shard.shard_spec.in_slice(at) if shard.shard_spec else at) - shard.start
            inside = (at >= 0) & (at < len(target))
            at, slab = at[inside].to(target.device), slab[inside].to(target.device)
            target[at] = slab if self._weight is None else target[at] + slab * self._weight
            self.missing -= len(at)


class Reader:
    """Say what is wanted, and then call `read`, on every rank."""

    def __init__(self, found: Checkpoint) -> None:
        self._found = found
        self._stored: dict[tuple[str, str, int | None], list[_Stored]] = defaultdict(list)
        self._reads: dict[File, list[_Read]] = defaultdict(list)
        self._recuts: list[_Recut] = []
        lost = {rank for replica in found.lost_replicas() for rank in found.ranks_of(replica)}
        for rank, part in sorted(found.parts.items(), key=lambda item: (item[1].place is None, item[0])):
            for file, entry in part.manifest["files"].items():
                # Half a replica is of no use: its stages' tied weights would differ.
                if rank not in lost or entry["kind"] not in (LOCAL, ERROR):
                    for name, start, length, *shard_spec in entry["pieces"]:
                        stored = _Stored((rank, file), start, length, ShardSpec(*shard_spec) if shard_spec else None)
                        self._stored[entry["kind"], name, entry["replica"]].append(stored)
        self.kinds = {kind for kind, _, _ in self._stored}

    def sizes(self, kind: str) -> dict[str, int]:
        return {
            key[1]: max(s.start + s.length for s in stored) for key, stored in self._stored.items() if key[0] == kind
        }

    def want(self, shard: TensorShard, weight: float | None = None, partly: bool = False) -> None:
        copies = self._stored.get((shard.kind, shard.name, shard.replica), [])
        if copies and _slices(copies[0].shard_spec) != _slices(shard.shard_spec):
            self._want_recut(shard, weight, partly, copies)
            return
        missing = [(shard.start, shard.start + len(shard.tensor))]
        for stored in (stored for stored in copies if stored.shard_spec == shard.shard_spec):
            gaps, missing = missing, []
            for start, stop in gaps:
                low, high = max(start, stored.start), min(stop, stored.start + stored.length)
                if low >= high:
                    missing.append((start, stop))
                    continue
                target = shard.tensor[low - shard.start : high - shard.start]
                take = partial(_put, target, low - stored.start, weight)
                self._reads[stored.file].append(_Read(f"{shard.name}@{stored.start}", take))
                missing += [gap for gap in ((start, low), (high, stop)) if gap[0] < gap[1]]
        if missing and not partly:
            raise self._lacks(shard)

    def _want_recut(self, shard: TensorShard, weight: float | None, partly: bool, copies: list[_Stored]) -> None:
        recut = _Recut(shard, weight)
        first, last = _extent(shard.shard_spec, shard.start, len(shard.tensor))
        self._recuts += [] if partly else [recut]
        for stored in {(stored.shard_spec, stored.start): stored for stored in reversed(copies)}.values():
            low, high = _extent(stored.shard_spec, stored.start, stored.length)
            if low <= last and first <= high:
                self._reads[stored.file].append(_Read(f"{shard.name}@{stored.start}", partial(recut.take, stored)))

    def _lacks(self, shard: TensorShard) -> UsageError:
        return UsageError(f"The checkpoint at step {self._found.step} lacks the {shard.kind} of {shard.name}.")

    def want_model(self, shard: TensorShard) -> None:
        """The best single model. From a compressed mode, that includes what each replica still owes to it."""
        found = self._found
        if not found.compressed or FINAL in self.kinds:
            self.want(shard._replace(kind=FINAL if found.compressed else WEIGHTS, replica=None))
            return
        shard.tensor.zero_()
        share = 1 / found.manifest["replicas"]
        for replica in found.whole_replicas():
            self.want(shard._replace(kind=LOCAL, replica=replica), share)
        self.want(
            shard._replace(kind=ERROR, replica=None), 1.0, partly=bool(found.lost_replicas()) or ERROR not in self.kinds
        )
        if found.lost_replicas():
            self.want(shard._replace(kind=WEIGHTS, replica=None), share * len(found.lost_replicas()))

    def read(self, topic: str = "resume") -> None:
        def order(file: File) -> tuple[bool, bool, File]:
            """Sums must round alike on every rank, whichever copies it reads."""
            kind = self._entry(file)["kind"]
            return kind == WEIGHTS, kind == ERROR, file

        with tempfile.TemporaryDirectory(prefix="highball-") as fetched:
            self._trade(
                topic, [file for file in self._reads if self._found.parts[file[0]].place is None], Path(fetched)
            )
            for file in sorted(self._reads, key=order):
                tensors = safetensors.torch.load(self._bytes(file, Path(fetched)))
                for key, take in self._reads.pop(file):
                    take(tensors[key])
        for recut in self._recuts:
            if recut.missing:
                raise self._lacks(recut.shard)

    def _entry(self, file: File) -> format.Manifest:
        entry: format.Manifest = self._found.parts[file[0]].manifest["files"][file[1]]
        return entry

    def _bytes(self, file: File, fetched: Path) -> bytes:
        place = self._found.parts[file[0]].place
        try:
            data = place[0].read(f"{place[1]}/{file[1]}") if place else (fetched / f"{file[0]}-{file[1]}").read_bytes()
            return format.verified(data, self._entry(file), file[1])
        except (OSError, format.Damaged) as error:
            raise HighballError(
                f"{self._found.name}/{format.part_name(file[0])} changed while it was read: {error}"
            ) from None

    def _trade(self, topic: str, lacking: list[File], fetched: Path) -> None:
        rendezvous, parts = self._found.rendezvous, self._found.parts
        routes: dict[tuple[int, int], list[File]] = defaultdict(list)
        for rank, files in enumerate(rendezvous.gather(f"{topic}/lacking", lacking)):
            for writer, name in files:
                routes[parts[writer].holders[rank % len(parts[writer].holders)], rank].append((writer, name))
        if not routes:
            return
        everyone = build_group(rendezvous, topic, range(rendezvous.size))
        for (holder, taker), files in routes.items():
            size = byte_size(sum(self._entry(file)["bytes"] for file in files))
            log.info("Rank %d takes %s of the checkpoint from rank %d.", taker, size, holder)
            for file in files:
                if rendezvous.rank == holder:
                    everyone.send(
                        torch.frombuffer(bytearray(self._bytes(file, fetched)), dtype=torch.uint8), taker
                    ).wait()
                elif rendezvous.rank == taker:
                    data = torch.empty(self._entry(file)["bytes"], dtype=torch.uint8)
                    everyone.receive(data, holder).wait()
                    (fetched / f"{file[0]}-{file[1]}").write_bytes(data.numpy().data)
            rendezvous.gather(f"{topic}/{holder}/{taker}", None)  # The others wait here, where no link times out.
        rendezvous.bytes_sent += everyone.bytes_sent
