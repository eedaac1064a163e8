"""The log of syncs and the snapshots: restoring from them, and keeping them within a bounded size.

A new snapshot is taken once the log after the last one is as large as a snapshot. The two newest are kept, with the log
after the older one, so that a site has time to download either.
"""

import json
import logging
from collections.abc import Iterable
from typing import Any

from highball.comm.rpc import sites_pb2 as pb
from highball.sites.host.folder import Damaged, HostFolder, read_record, with_trailer
from highball.sites.host.global_model import GlobalModel
from highball.sites.host.ledger import Ledger
from highball.sites.layout import Layout

log = logging.getLogger(__name__)

_SNAPSHOTS_KEPT = 2
_FILE_BYTES = 4096  # What a file takes on disk, at the least.
_FEWEST_ENTRIES = 32  # Between snapshots, so that uncompressed syncs do not call for one after another.

DataPosition = tuple[int, dict[str, Any]]  # A sequence's number, and the mixture's position at it.


def write_snapshot(
    folder: HostFolder, tensors: Iterable[pb.StoredTensor], ledger: pb.LedgerState, position: DataPosition
) -> pb.StoredSnapshot:
    snapshot = pb.Snapshot(entries=ledger.entries, step=ledger.step, tensors=tensors, turns=ledger.turns)
    stored = pb.StoredSnapshot(
        snapshot=snapshot, ledger=ledger, data_sequence=position[0], data_position=json.dumps(position[1])
    )
    folder.write(folder.snapshot(ledger.entries), with_trailer(stored))
    return stored


class SyncLog:
    """Opening it rebuilds the global model and the ledger, from the newest intact snapshot and the entries after it."""

    def __init__(self, folder: HostFolder, layout: Layout, seq_length: int) -> None:
        self._folder = folder
        self._snapshot_bytes = 4 * layout.trainable * (1 + len(layout.global_kinds))
        self.snapshots = self._intact_snapshots()
        newest = self.snapshots[-1]
        self.data_position: DataPosition = (newest.data_sequence, json.loads(newest.data_position))
        self.ledger = Ledger(newest.ledger, seq_length)
        self.model = GlobalModel(folder, layout, newest.snapshot)
        self._sizes = {number: folder.entry(number).stat().st_size for number in folder.numbers_in("log")}
        for number in range(newest.ledger.entries + 1, max(self._sizes, default=0) + 1):
            if number not in self._sizes:
                raise Damaged(f"{folder.entry(number)} is missing.")
            entry = read_record(folder.entry(number), pb.Entry)
            self.model.replay(entry)
            self.ledger.apply(entry)
        self._since_snapshot = self._disk_bytes_after(newest.ledger.entries)

    @property
    def wants_snapshot(self) -> bool:
        entries = self.ledger.entries - self.snapshots[-1].ledger.entries
        enough = entries >= _FEWEST_ENTRIES or self._since_snapshot >= 2 * self._snapshot_bytes
        return self._since_snapshot >= self._snapshot_bytes and enough

    def note(self, entry: pb.Entry) -> None:
        self._sizes[entry.number] = self._folder.entry(entry.number).stat().st_size
        self._since_snapshot += max(_FILE_BYTES, self._sizes[entry.number])

    def offered_snapshots(self) -> list[pb.Snapshot]:
        offered = []
        for stored in self.snapshots:
            after = sum(size for number, size in self._sizes.items() if number > stored.ledger.entries)
            offered.append(pb.Snapshot(log_bytes=after))
            offered[-1].MergeFrom(stored.snapshot)
        return offered

    def add_snapshot(self, stored: pb.StoredSnapshot) -> None:
        self.snapshots = [*self.snapshots, stored][-_SNAPSHOTS_KEPT:]
        self._sizes = {
            number: size for number, size in self._sizes.items() if number > self.snapshots[0].ledger.entries
        }
        self._since_snapshot = 0

    def remove_unneeded(self, other_blobs: Iterable[pb.Blob]) -> None:
        """Snapshots go first, so that a kill never leaves one without its log."""
        folder = self._folder
        kept = [stored.ledger.entries for stored in self.snapshots]
        for entries in set(folder.numbers_in("snapshots")) - set(kept):
            folder.snapshot(entries).unlink()
        for number in folder.numbers_in("log"):
            if number <= kept[0]:
                folder.entry(number).unlink()
        folder.keep_only_blobs([*other_blobs, *(t.blob for stored in self.snapshots for t in stored.snapshot.tensors)])

    def _disk_bytes_after(self, entries: int) -> int:
        return sum(max(_FILE_BYTES, size) for number, size in self._sizes.items() if number > entries)

    def _intact_snapshots(self) -> list[pb.StoredSnapshot]:
        folder = self._folder
        intact = []
        for entries in folder.numbers_in("snapshots")[-_SNAPSHOTS_KEPT:]:
            try:
                stored = read_record(folder.snapshot(entries), pb.StoredSnapshot)
                if damaged := [tensor for tensor in stored.snapshot.tensors if not folder.is_intact(tensor.blob)]:
                    raise Damaged(f"{folder.blob(damaged[0].blob)} is missing or changed.")
                intact.append(stored)
            except Damaged as damage:
                log.warning("Passing over a snapshot: %s", damage)
        if not intact:
            raise Damaged(f"{folder.root} has no intact snapshot.")
        return intact
