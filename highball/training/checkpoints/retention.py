"""Removing checkpoints that are no longer needed, in a folder that other replicas may be writing to."""

import time
from collections.abc import Collection

from highball.training.checkpoints import format
from highball.training.checkpoints.search import best_checkpoint, run_id_of
from highball.training.checkpoints.storage import Storage


class Retention:
    """Only checkpoints of the given run are ever removed, and only files with the names that Highball gives."""

    def __init__(self, storage: Storage, shared: bool, timeout: float, keeps_best: bool) -> None:
        """`shared` says that other replicas may be saving here. Their saves make progress within `timeout`."""
        self._storage = storage
        self._shared = shared
        self._keeps_best = keeps_best
        self._timeout = timeout
        self._inherited = set(self._names())
        self._unfinished: dict[str, tuple[list[list[str]], float]] = {}  # By name: its files, and since when.

    def keep_newest(self, count: int, saved: str, run_id: str) -> str | None:
        """Keep `count` complete checkpoints, now that `saved` is one. Returns a newer one if that displaces it.

        Checkpoints beyond `saved` that were here at the start do not count: the resume passed over them.
        """
        position = format.order(saved)
        names = [name for name in self._names() if format.order(name) <= position or name not in self._inherited]
        names = [name for name in names if run_id_of(self._storage, name, complete_only=False) in (run_id, None)]
        complete = [name for name in names if format.COMPLETE in self._storage.list(name)]
        older_unfinished = [name for name in names if name not in complete and format.order(name) < position]
        self._unfinished = {name: seen for name, seen in self._unfinished.items() if name in older_unfinished}
        self.remove([*self.without_best(complete[:-count]), *filter(self._is_abandoned, older_unfinished)])
        return None if saved in complete[-count:] else complete[-1]

    def without_best(self, names: list[str]) -> list[str]:
        best = best_checkpoint(self._storage) if self._keeps_best and names else None
        return [name for name in names if not (best and name == best[1])]

    def remove_emergency_saves_before(self, saved: str, run_id: str) -> None:
        older = [
            name for name in self._names() if format.is_emergency(name) and format.order(name) < format.order(saved)
        ]
        complete = [name for name in older if run_id_of(self._storage, name) == run_id]
        self.remove([name for name in complete if format.launch_of(name) != format.launch_of(saved)])

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            for marker in (format.COMPLETE, f"{format.COMPLETE}.tmp"):
                self._storage.remove(f"{name}/{marker}")
            for part in filter(format.PART_NAME.fullmatch, self._storage.list(name)):
                self.remove_part(f"{name}/{part}")
            self._storage.remove_if_empty(name)

    def remove_part(self, folder: str) -> None:
        tensor_files = filter(format.FILE_NAME.fullmatch, self._storage.list(folder))
        for file in (format.MANIFEST, f"{format.MANIFEST}.tmp", *tensor_files):
            self._storage.remove(f"{folder}/{file}")
        self._storage.remove_if_empty(folder)

    def _names(self) -> list[str]:
        return sorted(filter(format.CHECKPOINT_NAME.fullmatch, self._storage.list()), key=format.order)

    def _is_abandoned(self, name: str) -> bool:
        if not self._shared:
            return True
        files = [self._storage.list(f"{name}/{part}") for part in self._storage.list(name)]
        if name not in self._unfinished or self._unfinished[name][0] != files:
            self._unfinished[name] = (files, time.monotonic())
        return time.monotonic() - self._unfinished[name][1] > 2 * self._timeout
