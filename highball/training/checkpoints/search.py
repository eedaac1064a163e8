"""Finding the newest checkpoint that is whole among the disks of all ranks."""

import contextlib
import logging
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from highball.comm.control.rendezvous import Rendezvous
from highball.comm.control.topology import this_machine
from highball.common.digests import digest_of_json
from highball.common.errors import UsageError, first_line
from highball.training.checkpoints import format
from highball.training.checkpoints.storage import Storage

log = logging.getLogger(__name__)


@dataclass
class Part:
    """What one rank wrote."""

    manifest: format.Manifest
    holders: list[int]  # The ranks that can read an intact copy of it.
    place: tuple[Storage, str] | None = None  # Where this rank can, if it is one of them.


@dataclass
class Checkpoint:
    name: str
    rendezvous: Rendezvous
    complete: bool  # Every rank once finished saving it.
    parts: dict[int, Part] = field(default_factory=dict)
    damage: dict[int, str] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return int(self.state["clock"]["step"]) if self.emergency else format.step_of(self.name)

    @property
    def emergency(self) -> bool:
        return format.is_emergency(self.name)

    @property
    def manifest(self) -> format.Manifest:
        return self.parts[min(self.parts)].manifest

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.manifest["state"]
        return state

    @property
    def compressed(self) -> bool:
        return self.state["mode"] is not None

    @property
    def width(self) -> int:
        return int(self.manifest["stages"] * self.manifest.get("slices", 1))

    def ranks_of(self, replica: int) -> range:
        return range(replica * self.width, (replica + 1) * self.width)

    def whole_replicas(self) -> list[int]:
        return [r for r in range(self.manifest["replicas"]) if all(rank in self.parts for rank in self.ranks_of(r))]

    def lost_replicas(self) -> list[int]:
        """Those whose own weights are gone, in a mode where each has its own."""
        return sorted(set(range(self.manifest["replicas"])) - set(self.whole_replicas())) if self.compressed else []

    def keep_one_replica(self) -> None:
        """Reduce an emergency checkpoint to one replica. Its ranks saved on their own, and may differ in any way.

        The whole replica that got furthest is chosen. Without one, each position takes the part that got furthest.
        """
        if not self.parts or self.manifest["sharded"]:
            return
        width = self.width
        whole = self.whole_replicas()

        def progress(rank: int) -> tuple[int, int]:
            state = self.parts[rank].manifest["state"]
            return (state["mode"] or {}).get("syncs_applied", 0), state["clock"]["step"]

        ranks = self.ranks_of(max(whole, key=lambda r: min(map(progress, self.ranks_of(r))))) if whole else self.parts
        self.parts = {rank % width: self.parts[rank] for rank in sorted(ranks, key=progress)}
        for part in self.parts.values():
            part.manifest["replicas"] = 1

    def gaps(self, model_only: bool) -> list[str]:
        """What nobody holds, and cannot be done without."""
        if not self.parts:
            return [*self.damage.values()][:3] or ["no rank's part is there"]
        manifest, width = self.manifest, self.width

        def part_of_model(rank: int) -> str:
            stage, number = divmod(rank % width, width // manifest["stages"])
            return f"slice {number} of " * (width > manifest["stages"]) + f"stage {stage}"

        copied = {rank % width for rank, part in self.parts.items() if part.manifest["has_copies"]}
        gaps = [f"nobody holds {part_of_model(r)} of {manifest['stages']}" for r in range(width) if r not in copied]
        needs_all = manifest.get("sharded") or (manifest["has_own_state"] and not (self.compressed or model_only))
        if needs_all and not gaps:
            missing = [rank for rank in range(width * manifest["replicas"]) if rank not in self.parts]
            gaps = [f"nobody holds shard {r // width} of {part_of_model(r)} ({format.part_name(r)})" for r in missing]
        return gaps and [*gaps[:4], *[*self.damage.values()][:3]]


def find_checkpoint(
    storages: Sequence[Storage], rendezvous: Rendezvous, disk: str | None = None, model_only: bool = False
) -> Checkpoint | None:
    """None if no checkpoint was ever completed. Ranks with the same `disk` share the work of checking it."""
    search = _Search(storages, rendezvous, disk)
    search.refuse_mixed_runs()
    passed_over: dict[str, list[str]] = {}
    chosen = fallback = None
    existed = False
    for name in search.names():
        found = search.inspect(name)
        gaps = found.gaps(model_only)
        if not gaps and not (found.lost_replicas() and (found.damage or not found.complete)):
            chosen = found
            break
        # A replica's part may be lacking only in this checkpoint, so an older one may still be exact.
        fallback = fallback or (None if gaps else found)
        existed = existed or found.complete or any("is missing" not in damage for damage in found.damage.values())
        passed_over[name] = gaps or [*found.damage.values()] or ["some ranks never finished it"]
    if chosen is None and fallback is not None and (fallback.complete or existed):
        chosen = fallback
    lines = [
        f"step {format.step_of(name)}: {'; '.join(why)}"
        for name, why in passed_over.items()
        if not chosen or format.order(name) > format.order(chosen.name)
    ]
    if chosen is None and existed:
        where = ", ".join(storage.url for storage in storages)
        advice = "Bring the missing parts back, or use another path to start afresh."
        raise UsageError("\n  ".join([f"No checkpoint in {where} is whole:", *lines[:5]]) + f"\n{advice}")
    for line in lines:
        log.warning("Passing over a checkpoint that is not whole, at %s.", line)
    if chosen:
        for damage in chosen.damage.values():
            log.warning("%s. The checkpoint is used without it.", damage)
    return chosen


class _Search:
    def __init__(self, storages: Sequence[Storage], rendezvous: Rendezvous, disk: str | None) -> None:
        self._rendezvous = rendezvous
        self._topic = "search/own" if disk else "search/other"
        self._disk = disk or digest_of_json([this_machine().network, [storage.describe("") for storage in storages]])
        self._folders: dict[str, list[tuple[Storage, str]]] = {}
        for storage in storages:
            itself = posixpath.basename(storage.root.rstrip("/"))
            try:
                inside = {itself: "."} if format.CHECKPOINT_NAME.fullmatch(itself) else {n: n for n in storage.list()}
            except OSError as error:
                raise UsageError(f"Cannot read {storage.flag} {storage.url}: {first_line(error)}") from None
            for name in filter(format.CHECKPOINT_NAME.fullmatch, inside):
                self._folders.setdefault(name, []).append((storage, inside[name]))

    def refuse_mixed_runs(self) -> None:
        """A borrowed machine may hold another run under the same path, which must not take this one's place."""
        mine: dict[str, str] = {}
        for name in sorted(self._folders, key=format.order, reverse=True):
            for storage, folder in self._folders[name]:
                if storage.url not in mine and (run := run_of(storage, folder)):
                    mine[storage.url] = run
        everyones = self._rendezvous.gather(f"{self._topic}/runs", mine)
        places = {run: f"{url} on rank {rank}" for rank, runs in enumerate(everyones) for url, run in runs.items()}
        if len(places) > 1:
            listed = " and ".join(f"{place} (run {run})" for run, place in places.items())
            raise UsageError(
                f"These hold checkpoints of different runs: {listed}. Move away the one that does not belong."
            )

    def names(self) -> list[str]:
        listed = self._rendezvous.gather(f"{self._topic}/names", list(self._folders))
        newest_first = sorted({name for names in listed for name in names}, key=format.order, reverse=True)
        # Ranks may be at different steps in an emergency. Their folders form one checkpoint, under the highest step.
        leading: dict[str, str] = {}
        for name in filter(format.is_emergency, list(newest_first)):
            if (first := leading.setdefault(format.launch_of(name), name)) != name:
                self._folders.setdefault(first, []).extend(self._folders.pop(name, []))
                newest_first.remove(name)
        return newest_first

    def inspect(self, name: str) -> Checkpoint:
        rendezvous = self._rendezvous
        places = dict[int, list[tuple[Storage, str]]]()
        complete = False
        for storage, folder in self._folders.get(name, []):
            entries = storage.list(folder)
            complete = complete or format.COMPLETE in entries
            for named in filter(None, map(format.PART_NAME.fullmatch, entries)):
                places.setdefault(int(named[1]), []).append((storage, f"{folder}/{named[0]}"))
        views = rendezvous.gather(f"{self._topic}/{name}/seen", [self._disk, sorted(places), complete])

        def sharers(rank: int, writer: int) -> list[int]:
            return [other for other, view in enumerate(views) if view[0] == views[rank][0] and writer in view[1]]

        mine = [w for w in places if (ranks := sharers(rendezvous.rank, w))[w % len(ranks)] == rendezvous.rank]
        verdicts = rendezvous.gather(f"{self._topic}/{name}/checked", [[w, *_check(places[w])] for w in mine])
        found = Checkpoint(name, rendezvous, any(view[2] for view in views))
        for rank, checked in enumerate(verdicts):
            for writer, copy, outcome in checked:
                if copy is None:
                    found.damage[writer] = outcome
                    continue
                part = found.parts.setdefault(writer, Part(outcome, []))
                part.holders += sharers(rank, writer)
                if rendezvous.rank in sharers(rank, writer):
                    part.place = places[writer][copy]
        if found.emergency:
            found.keep_one_replica()
        return found


def run_of(storage: Storage, folder: str, complete_only: bool = True) -> str | None:
    """The id of the run that wrote this checkpoint, if any of its manifests can be read."""
    entries = storage.list(folder)
    for part in filter(format.PART_NAME.fullmatch, entries if format.COMPLETE in entries or not complete_only else ()):
        file = f"{folder}/{part}/{format.MANIFEST}"
        with contextlib.suppress(OSError, format.Damaged):  # The search that follows reports these.
            return str(format.decode_manifest(storage.read(file), storage.describe(file))["state"]["lineage"]["run_id"])
    return None


def _check(copies: list[tuple[Storage, str]]) -> tuple[int | None, Any]:
    """Which copy of a part is intact, and its manifest; or None, and what is wrong."""
    trouble = ""
    for number, (storage, folder) in enumerate(copies):
        file = f"{folder}/{format.MANIFEST}"
        try:
            manifest = format.decode_manifest(storage.read(file), storage.describe(file))
            for name, entry in manifest["files"].items():
                file = f"{folder}/{name}"
                if not format.FILE_NAME.fullmatch(name):
                    raise format.Damaged(f"{storage.describe(folder)} lists the strange file {name!r}")
                format.verified(storage.read(file), entry, storage.describe(file))
            return number, manifest
        except format.Damaged as damage:
            trouble = str(damage)
        except FileNotFoundError:
            trouble = f"{storage.describe(file)} is missing"
        except OSError as error:
            # An outage is no damage: going back to an older checkpoint would throw work away.
            if not storage.local or isinstance(error, PermissionError | TimeoutError):
                raise UsageError(f"Cannot read {storage.describe(file)}: {first_line(error)}") from None
            trouble = f"{storage.describe(file)} cannot be read ({error.strerror})"
    return None, trouble
