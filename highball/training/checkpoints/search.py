"""Finds the newest usable checkpoint, whose parts may be spread over the disks of several ranks."""

import contextlib
import json
import logging
import math
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from highball.comm.control.rendezvous import Rendezvous
from highball.comm.control.topology import Topology, this_machine
from highball.common.digests import digest_of_json
from highball.common.errors import UsageError, first_line
from highball.training.checkpoints import format
from highball.training.checkpoints.storage import Storage

log = logging.getLogger(__name__)

Location = tuple[Storage, str]  # A storage, and a folder in it.


@dataclass
class Part:
    """The part of a checkpoint that one rank wrote."""

    manifest: format.Manifest
    holders: list[int]  # The ranks that can read an intact copy of it.
    place: Location | None = None  # Where this rank reads it, if this rank is a holder.


@dataclass
class Checkpoint:
    """A checkpoint as the ranks of this job found it. Its parts are keyed by the rank that wrote them."""

    name: str
    rendezvous: Rendezvous
    complete: bool  # Whether every rank finished saving it. Parts may have been lost since.
    parts: dict[int, Part] = field(default_factory=dict)
    damage: dict[int, str] = field(default_factory=dict)  # What is wrong with each part that has no intact copy.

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
    def has_local_weights(self) -> bool:
        """Whether it is from a local-update mode, in which each replica has weights of its own."""
        return self.state["mode"] is not None

    @property
    def topology(self) -> Topology:
        """The shape of the job that saved it."""
        manifest = self.manifest
        return Topology(stages=manifest["stages"], replicas=manifest["replicas"], tensor_size=manifest["slices"])

    def last_validation(self) -> dict[str, Any] | None:
        """Return the history's `validation`, with any evaluation that has ended after this was written."""
        for storage, folder in filter(None, (part.place for part in self.parts.values())):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                path = posixpath.join(posixpath.dirname(folder), format.LAST_VALIDATION)
                return dict(json.loads(storage.read(path))["validation"])
        validation: dict[str, Any] | None = self.state["lineage"]["validation"]
        return validation

    def ranks_of(self, replica: int) -> range:
        return self.topology.ranks_of(replica)

    def complete_replicas(self) -> list[int]:
        """Return the replicas of which every part was found."""
        topology = self.topology
        return [
            replica
            for replica in range(topology.replicas)
            if all(rank in self.parts for rank in topology.ranks_of(replica))
        ]

    def lost_replicas(self) -> list[int]:
        """Return the replicas whose local weights are lost. Only a local-update mode has any."""
        if not self.has_local_weights:
            return []
        return sorted(set(range(self.topology.replicas)) - set(self.complete_replicas()))

    def keep_one_replica(self) -> None:
        """Reduce an emergency checkpoint to one replica. Its ranks saved on their own, and may differ in any way.

        The whole replica that got furthest is chosen. Without one, each position takes the part that got furthest.
        """
        if not self.parts or self.manifest["sharded"]:
            return
        topology = self.topology

        def progress(rank: int) -> tuple[int, int]:
            state = self.parts[rank].manifest["state"]
            return (state["mode"] or {}).get("syncs_applied", 0), state["clock"]["step"]

        def replica_progress(replica: int) -> tuple[int, int]:
            return min(map(progress, topology.ranks_of(replica)))

        ranks = list(self.parts)
        if whole := self.complete_replicas():
            ranks = list(topology.ranks_of(max(whole, key=replica_progress)))
        self.parts = {topology.position_of(rank): self.parts[rank] for rank in sorted(ranks, key=progress)}
        for part in self.parts.values():
            part.manifest["replicas"] = 1

    def gaps(self, model_only: bool) -> list[str]:
        """Describe the required parts that no rank holds. The list is empty if the checkpoint is usable."""
        damage = list(self.damage.values())[:3]
        if not self.parts:
            return damage or ["no rank's part is there"]
        manifest = self.manifest
        topology = self.topology

        def part_of_model(rank: int) -> str:
            writer = topology.seen_from(rank)
            if topology.tensor_size > 1:
                return f"tensor-parallel rank {writer.tensor_rank} of stage {writer.stage}"
            return f"stage {writer.stage}"

        # State that is identical on all replicas needs one copy for each position.
        covered = {topology.position_of(rank) for rank, part in self.parts.items() if part.manifest["has_copies"]}
        gaps = [
            f"nobody holds {part_of_model(position)} of {topology.stages}"
            for position in range(topology.replica_size)
            if position not in covered
        ]
        needs_all = manifest["sharded"] or (manifest["has_own_state"] and not (self.has_local_weights or model_only))
        if needs_all and not gaps:
            gaps = [
                f"nobody holds shard {topology.replica_of(rank)} of {part_of_model(rank)} ({format.part_name(rank)})"
                for rank in range(topology.world_size)
                if rank not in self.parts
            ]
        return gaps[:4] + damage if gaps else []


def find_checkpoint(
    storages: Sequence[Storage], rendezvous: Rendezvous, disk: str | None = None, model_only: bool = False
) -> Checkpoint | None:
    """Return the newest usable checkpoint, or None if none was ever completed. This is a collective.

    Ranks with the same `disk` id share the work of verifying its files. With `model_only`, the optimizer's state may be
    missing. If checkpoints existed but none is usable, this raises instead of letting the run start from scratch.
    """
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
        # The missing replica may be present in an older checkpoint, which would then resume exactly.
        if fallback is None and not gaps:
            fallback = found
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


class _DiskListing(NamedTuple):
    """What one rank sees of a checkpoint."""

    disk: str
    writers: list[int]  # The ranks whose parts are there.
    complete: bool


class _Search:
    """The collective steps of `find_checkpoint`."""

    def __init__(self, storages: Sequence[Storage], rendezvous: Rendezvous, disk: str | None) -> None:
        self._rendezvous = rendezvous
        self._topic = "search/own" if disk else "search/other"
        self._disk = disk or digest_of_json([this_machine().network, [storage.describe("") for storage in storages]])
        self._folders: dict[str, list[Location]] = {}  # By checkpoint name.
        for storage in storages:
            basename = posixpath.basename(storage.root.rstrip("/"))
            try:
                if format.CHECKPOINT_NAME.fullmatch(basename):  # The path names one checkpoint, not a run's folder.
                    inside = {basename: "."}
                else:
                    inside = {name: name for name in storage.list()}
            except OSError as error:
                raise UsageError(f"Cannot read {storage.flag} {storage.url}: {first_line(error)}") from None
            for name in filter(format.CHECKPOINT_NAME.fullmatch, inside):
                self._folders.setdefault(name, []).append((storage, inside[name]))

    def refuse_mixed_runs(self) -> None:
        """Raise if the storages hold different runs, as when a reused machine has an old run under the same path."""
        mine: dict[str, str] = {}
        for name in sorted(self._folders, key=format.order, reverse=True):
            for storage, folder in self._folders[name]:
                if storage.url not in mine and (run := run_id_of(storage, folder)):
                    mine[storage.url] = run
        runs_by_rank = self._rendezvous.gather(f"{self._topic}/runs", mine)
        places = {run: f"{url} on rank {rank}" for rank, runs in enumerate(runs_by_rank) for url, run in runs.items()}
        if len(places) > 1:
            listed = " and ".join(f"{place} (run {run})" for run, place in places.items())
            raise UsageError(
                f"These hold checkpoints of different runs: {listed}. Move away the one that does not belong."
            )

    def names(self) -> list[str]:
        """Return the names of the checkpoints that any rank sees, newest first."""
        listed = self._rendezvous.gather(f"{self._topic}/names", list(self._folders))
        newest_first = sorted({name for names in listed for name in names}, key=format.order, reverse=True)
        # Ranks may be at different steps in an emergency. Their folders form one checkpoint, under the highest step.
        newest_of_launch: dict[str, str] = {}
        for name in filter(format.is_emergency, list(newest_first)):
            if (first := newest_of_launch.setdefault(format.launch_of(name), name)) != name:
                self._folders.setdefault(first, []).extend(self._folders.pop(name, []))
                newest_first.remove(name)
        return newest_first

    def inspect(self, name: str) -> Checkpoint:
        """Verify every part of a checkpoint, and find out which ranks can read it."""
        rendezvous = self._rendezvous
        copies: dict[int, list[Location]] = {}  # By the rank that wrote the part.
        complete = False
        for storage, folder in self._folders.get(name, []):
            entries = storage.list(folder)
            complete = complete or format.COMPLETE in entries
            for match in filter(None, map(format.PART_NAME.fullmatch, entries)):
                copies.setdefault(int(match[1]), []).append((storage, f"{folder}/{match[0]}"))
        gathered = rendezvous.gather(f"{self._topic}/{name}/seen", [self._disk, sorted(copies), complete])
        listings = [_DiskListing(*listing) for listing in gathered]

        def ranks_with_same_copy(rank: int, writer: int) -> list[int]:
            disk = listings[rank].disk
            return [
                other for other, listing in enumerate(listings) if listing.disk == disk and writer in listing.writers
            ]

        # The ranks that share a disk divide its parts among them.
        own_results = []
        for writer, locations in copies.items():
            ranks = ranks_with_same_copy(rendezvous.rank, writer)
            if ranks[writer % len(ranks)] == rendezvous.rank:
                own_results.append([writer, *_find_intact_copy(locations)])
        results_by_rank = rendezvous.gather(f"{self._topic}/{name}/checked", own_results)

        found = Checkpoint(name, rendezvous, any(listing.complete for listing in listings))
        for rank, results in enumerate(results_by_rank):
            for writer, copy_index, manifest_or_problem in results:
                if copy_index is None:
                    found.damage[writer] = manifest_or_problem
                    continue
                holders = ranks_with_same_copy(rank, writer)
                part = found.parts.setdefault(writer, Part(manifest_or_problem, []))
                part.holders += holders
                if rendezvous.rank in holders:
                    part.place = copies[writer][copy_index]
        if found.emergency:
            found.keep_one_replica()
        return found


def run_id_of(storage: Storage, folder: str, complete_only: bool = True) -> str | None:
    """Return the id of the run that wrote a checkpoint, or None if none of its manifests can be read."""
    history = _history_of(storage, folder, complete_only)
    return str(history["run_id"]) if history else None


def best_checkpoint(storage: Storage) -> tuple[float, str] | None:
    """Return the lowest validation loss that a checkpoint here is known to have, and that one's name."""
    losses = []
    for name in sorted(filter(format.CHECKPOINT_NAME.fullmatch, storage.list()), key=format.order):
        best = None if format.is_emergency(name) else (_history_of(storage, name, True) or {}).get("best")
        if best and best[0] == format.step_of(name):
            losses.append((best[1], name))
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
            if math.isfinite(loss := float(storage.read(f"{name}/{format.LOSS}"))):
                losses.append((loss, name))
    return min(losses, default=None)


def has_finished(storage: Storage) -> bool:
    """Return whether the newest complete checkpoint here is of a run that reached its end."""
    for name in sorted(filter(format.CHECKPOINT_NAME.fullmatch, storage.list()), key=format.order, reverse=True):
        if manifest := _manifest_of(storage, name, complete_only=True):
            return bool(manifest["state"]["finished"])
    return False


def is_prunable(storage: Storage, folder: str) -> bool:
    """Return whether the run that wrote a checkpoint meant newer ones to replace it."""
    manifest = _manifest_of(storage, folder, complete_only=False)
    return bool(manifest and manifest["prunable"])


def _history_of(storage: Storage, folder: str, complete_only: bool) -> dict[str, Any] | None:
    manifest = _manifest_of(storage, folder, complete_only)
    return dict(manifest["state"]["lineage"]) if manifest else None


def _manifest_of(storage: Storage, folder: str, complete_only: bool) -> format.Manifest | None:
    entries = storage.list(folder)
    if complete_only and format.COMPLETE not in entries:
        return None
    for part in filter(format.PART_NAME.fullmatch, entries):
        file = f"{folder}/{part}/{format.MANIFEST}"
        with contextlib.suppress(OSError, format.Damaged):  # The search that follows reports these.
            return format.decode_manifest(storage.read(file), storage.describe(file))
    return None


def _find_intact_copy(copies: list[Location]) -> tuple[int | None, Any]:
    """Return the index and manifest of a part's first intact copy, or None and a description of the problem."""
    problem = ""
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
            problem = str(damage)
        except FileNotFoundError:
            problem = f"{storage.describe(file)} is missing"
        except OSError as error:
            # An outage must not count as damage, since falling back to an older checkpoint would lose work.
            if not storage.local or isinstance(error, PermissionError | TimeoutError):
                raise UsageError(f"Cannot read {storage.describe(file)}: {first_line(error)}") from None
            problem = f"{storage.describe(file)} cannot be read ({error.strerror})"
    return None, problem
