"""Saving checkpoints in the background, and removing old ones."""

import contextlib
import logging
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from highball.background import Worker
from highball.comm.rendezvous import Rendezvous
from highball.errors import first_line
from highball.logs import ANY_RANK
from highball.optimizer.chunks import Piece
from highball.training.checkpoint import format
from highball.training.checkpoint.claim import Claim
from highball.training.checkpoint.storage import Storage
from highball.training.checkpoint.writer import PartWriter
from highball.training.config import Config

log = logging.getLogger(__name__)


class Saver:
    def __init__(self, config: Config, rendezvous: Rendezvous) -> None:
        self._config, self._rendezvous = config, rendezvous
        path = config.checkpoints.checkpoint_path
        self.storage = Storage("--checkpoint-path", path) if path else None
        self.enabled = self.storage is not None
        self.disk: str | None = None  # The same on the ranks that see one folder.
        self._writer: PartWriter | None = None
        self._saving: Future[str | None] | None = None
        self._step: int | None = None
        self._saves = 0
        if self.storage:
            self._launch = rendezvous.gather("launch", f"{time.time_ns() // 10**6:012x}{secrets.token_hex(2)}")[0]
            self._claim = Claim(self.storage, rendezvous, self._launch)
            self.disk = str(self._claim.keeper)
            disks = rendezvous.gather("disks", self.disk)
            peers = range(config.layout.stage, config.layout.ranks, config.layout.pipeline_group_size)
            self._saves_copies = next(rank for rank in peers if disks[rank] == self.disk) == rendezvous.rank
            self._worker = Worker("saver")

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *_: object) -> None:
        if self.storage:
            self._worker.close()
            self._claim.release()

    def start(self, step: int, pieces: Sequence[Piece] | None, state: dict[str, Any]) -> None:
        """Every rank must call this. One whose state is not worth saving passes None, and so voids the checkpoint."""
        if self.wait() is None and step == self._step:
            return
        layout = self._config.layout
        manifest = {
            "stages": layout.pipeline_group_size,
            "replicas": layout.data_group_size,
            "has_copies": self._saves_copies,
            "has_own_state": any(not piece.copied for piece in pieces or ()),
            "state": state,
        }
        own = [piece for piece in pieces or () if self._saves_copies or not piece.copied]
        self._writer = writer = None if pieces is None else PartWriter(own)
        self._step, self._saves = step, self._saves + 1
        self._saving = self._worker.submit(lambda: self._save(step, writer, manifest))

    def release_state(self) -> None:
        """Call before the state changes."""
        if self._writer:
            self._writer.release()

    def wait(self) -> str | None:
        """Wait until every rank has saved. Returns what went wrong, if anything did."""
        return self._saving.result() if self._saving else None

    def _save(self, step: int, writer: PartWriter | None, manifest: format.Manifest) -> str | None:
        assert self.storage is not None
        name, rank = format.checkpoint_name(step, self._launch), self._rendezvous.rank
        trouble = None if writer else f"rank {rank} has a loss or gradient that is NaN or infinite"
        try:
            if writer:
                self._claim.check()
                writer.write(self.storage, f"{name}/{format.part_name(rank)}", manifest)
        except OSError as error:
            trouble = f"rank {rank} cannot write to {self.storage.url}: {error.strerror or first_line(error)}"
        trouble = next(filter(None, self._rendezvous.gather(f"saved/{self._saves}", trouble, announce=False)), None)
        if self._claim.keeper == rank:
            self._tidy(name, failed=trouble is not None)
        if trouble:
            log.warning("The checkpoint at step %d was not saved, and the earlier ones are kept: %s.", step, trouble)
        else:
            log.info("Saved step %d to %s.", step, self.storage.url)
        return trouble

    def _tidy(self, name: str, failed: bool) -> None:
        assert self.storage is not None
        storage, keep = self.storage, self._config.checkpoints.keep_checkpoints
        if failed:
            with contextlib.suppress(OSError):  # The failure is reported already.
                remove_checkpoint(storage, name)
            return
        try:
            storage.commit(f"{name}/{format.COMPLETE}", b"")
            older = (
                [other for other in storage.list() if format.CHECKPOINT_NAME.fullmatch(other) and other < name]
                if keep
                else []
            )
            complete = [other for other in older if format.COMPLETE in storage.list(other)]
            for other in set(older) - set(complete[::-1][: (keep or 1) - 1]):
                remove_checkpoint(storage, other)
        except OSError as error:
            log.warning("Cannot tidy %s: %s.", storage.url, first_line(error), extra=ANY_RANK)


def remove_checkpoint(storage: Storage, name: str) -> None:
    """Only files with the names that we give; a folder that holds anything else stays."""
    for marker in (format.COMPLETE, f"{format.COMPLETE}.tmp"):
        storage.remove(f"{name}/{marker}")
    for part in filter(format.PART_NAME.fullmatch, storage.list(name)):
        tensors = filter(format.FILE_NAME.fullmatch, storage.list(f"{name}/{part}"))
        for file in (format.MANIFEST, f"{format.MANIFEST}.tmp", *tensors):
            storage.remove(f"{name}/{part}/{file}")
        storage.remove_if_empty(f"{name}/{part}")
    storage.remove_if_empty(name)
