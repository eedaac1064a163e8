"""Saving checkpoints in the background, and removing old ones."""

import contextlib
import logging
import posixpath
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch

from highball.background import Worker
from highball.comm.rendezvous import Rendezvous
from highball.errors import UsageError, first_line
from highball.logs import ANY_RANK
from highball.optimizer.chunks import Piece
from highball.timeline import span
from highball.training.checkpoint import format
from highball.training.checkpoint.claim import Claim
from highball.training.checkpoint.storage import Storage
from highball.training.checkpoint.writer import PartWriter
from highball.training.config import Config
from highball.training.config_file import as_yaml

log = logging.getLogger(__name__)

CONFIG_FILE = "config.yaml"
_SAVING = "saving a checkpoint"


class Saver:
    def __init__(self, config: Config, rendezvous: Rendezvous, shares: bool = False) -> None:
        """It `shares` the path if it is joining a live run, which may have left a frozen forerunner there."""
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
            if format.CHECKPOINT_NAME.fullmatch(posixpath.basename(self.storage.root.rstrip("/"))):
                raise UsageError(
                    f"--checkpoint-path {path} is one step's folder. Give that to --load-checkpoint-path, "
                    "and give --checkpoint-path a folder for the new checkpoints."
                )
            self._launch = rendezvous.gather("launch", f"{time.time_ns() // 10**6:012x}{secrets.token_hex(2)}")[0]
            self._claim = Claim(self.storage, rendezvous, self._launch, shares)
            self.disk = str(self._claim.keeper)
            disks = rendezvous.gather("disks", self.disk)
            peers = config.company.counterparts
            self._saves_copies = next(rank for rank in peers if disks[rank] == self.disk) == rendezvous.rank
            self._worker = Worker("saver")

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *_: object) -> None:
        if self.storage:
            self._worker.close()
            self._claim.release()

    def start(
        self, step: int, pieces: Sequence[Piece] | None, state: dict[str, Any], device: torch.device, doubtful: bool
    ) -> None:
        """Every rank must call this. One whose state is not worth saving passes None, and so voids the checkpoint.

        No older checkpoint is removed for one that is `doubtful`.
        """
        if self.wait() is None and step == self._step:
            return
        layout = self._config.company
        manifest = {
            "stages": layout.pipeline_group_size,
            "slices": layout.tensor_group_size,
            "sharded": self._config.sharding_level > 0,
            "replicas": layout.data_group_size,
            "has_copies": self._saves_copies,
            "has_own_state": any(not piece.copied for piece in pieces or ()),
            "state": state,
        }
        own = [piece for piece in pieces or () if self._saves_copies or not piece.copied]
        short_of_memory = self._config.sharding_level or self._config.memory.where != "cuda"
        patience = self._rendezvous.timeout / 4 if short_of_memory else 0
        self._writer = writer = None if pieces is None else PartWriter(own, device, patience)
        self._step, self._saves = step, self._saves + 1
        self._saving = self._worker.submit(lambda: self._save(step, writer, manifest, doubtful))

    def release_state(self) -> None:
        """Call before the state changes."""
        if self._writer:
            with span("saving"):
                self._writer.release()

    def disk_name(self) -> str | None:
        """The same for all ranks that see this folder, whenever they start."""
        return self._claim.disk_name() if self.storage else None

    def newest_step(self) -> int:
        """Of the checkpoints on this disk that were once complete."""
        storage = self.storage
        names = filter(format.CHECKPOINT_NAME.fullmatch, storage.list()) if storage else ()
        return max(
            (format.step_of(name) for name in names if storage and format.COMPLETE in storage.list(name)), default=0
        )

    def store_config(self, settings: dict[str, Any]) -> None:
        if self.storage and self._claim.keeper == self._rendezvous.rank:
            with contextlib.suppress(OSError):  # The first save reports a disk that cannot be written.
                self.storage.write(CONFIG_FILE, as_yaml(settings).encode())

    def wait(self) -> str | None:
        """Wait until every rank has saved. Returns what went wrong, if anything did."""
        return self._saving.result() if self._saving else None

    def _save(self, step: int, writer: PartWriter | None, manifest: format.Manifest, doubtful: bool) -> str | None:
        assert self.storage is not None
        storage, rendezvous, rank = self.storage, self._rendezvous, self._rendezvous.rank
        name = format.checkpoint_name(step, self._launch)
        trouble = None if writer else f"rank {rank} has a loss or gradient that is NaN or infinite"
        try:
            if writer:
                self._claim.check()
                writer.write(storage, f"{name}/{format.part_name(rank)}", manifest, lambda: rendezvous.pulse(_SAVING))
        except OSError as error:
            trouble = f"rank {rank} cannot write to {storage.url}: {error.strerror or first_line(error)}"
            with contextlib.suppress(OSError):  # The failure is reported already.
                _remove_part(storage, f"{name}/{format.part_name(rank)}")
        finally:
            if writer:
                writer.abandon()
        # Every rank must reach the same verdict, so it rests on the reports alone.
        report = [trouble, self._saves_copies, doubtful, writer is None or manifest["has_own_state"]]
        troubles, copies, doubts, needed = zip(*rendezvous.gather(f"saved/{self._saves}", report, _SAVING), strict=True)
        trouble = next(filter(None, troubles), None)
        width = self._config.layout.width
        saved = {other % width for other in range(rendezvous.size) if copies[other] and not troubles[other]}
        whole = trouble is None or (len(saved) == width and not any(needed))
        if self._claim.keeper == rank:
            keep = None if trouble or any(doubts) else self._config.checkpoints.keep_checkpoints
            try:
                if whole:
                    _complete(storage, name, keep)
                else:
                    _remove_checkpoint(storage, name)
            except OSError as error:
                log.warning("Cannot tidy %s: %s.", storage.url, first_line(error), extra=ANY_RANK)
        if not whole:
            log.warning("The checkpoint at step %d was not saved, and the earlier ones are kept: %s.", step, trouble)
            return trouble
        if trouble:
            log.warning("The checkpoint at step %d is whole only with other ranks' parts: %s.", step, trouble)
        log.info("Saved step %d to %s.", step, storage.url)
        return None


def _complete(storage: Storage, name: str, keep: int | None) -> None:
    storage.commit(f"{name}/{format.COMPLETE}", b"")
    if keep:
        older = [other for other in storage.list() if format.CHECKPOINT_NAME.fullmatch(other) and other < name]
        complete = [other for other in older if format.COMPLETE in storage.list(other)]
        for other in set(older) - set(complete[::-1][: keep - 1]):
            _remove_checkpoint(storage, other)


def _remove_checkpoint(storage: Storage, name: str) -> None:
    """Only files with the names that we give; a folder that holds anything else stays."""
    for marker in (format.COMPLETE, f"{format.COMPLETE}.tmp"):
        storage.remove(f"{name}/{marker}")
    for part in filter(format.PART_NAME.fullmatch, storage.list(name)):
        _remove_part(storage, f"{name}/{part}")
    storage.remove_if_empty(name)


def _remove_part(storage: Storage, folder: str) -> None:
    for file in (format.MANIFEST, f"{format.MANIFEST}.tmp", *filter(format.FILE_NAME.fullmatch, storage.list(folder))):
        storage.remove(f"{folder}/{file}")
    storage.remove_if_empty(folder)
