"""The files of a host, in the folder `host` under --checkpoint-path.

A file that matters is written under another name, flushed, and then renamed, so a kill leaves it whole or absent.

A record is a protobuf message, followed by its length and its CRC-32. docs/formats.md lists the main files. The rest:

    model               what `export` needs beside the weights: the settings, and the config's and tokenizer's blobs
    evaluations         up to 400 held-out losses, the digest of their data, and the latest answers
    status              a bare protobuf message of version 1, written every second and not flushed
    .running            a running host holds a lock on it
    head, finished      the log's length, and its length when the last checkpoint was written
    seconds             for how long the run has trained
    .request-ID         a command of `highball control` while it runs, as JSON. The host writes .answer-ID
    revoked-SHA256      empty. The name has the hash of a token that is never accepted again
    bucket.json         the store's endpoint, its region, the run's folder there, and whether that was emptied

After a change to the format, raise `VERSION`, add a migration, and store a sample with
`python -m tests.sites.test_stored_hosts`.
"""

import hashlib
import json
import logging
import os
import shutil
import struct
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import Message

from highball.comm.rpc import sites_pb2 as pb
from highball.common.errors import UsageError
from highball.sites.status_files import status_path
from highball.training.checkpoints.storage import is_full

log = logging.getLogger(__name__)

T = TypeVar("T")
M = TypeVar("M", bound=Message)

VERSION = 2
HEAD = "head"  # This file holds the log's length, so that a loss of its last entries shows.
FINISHED = "finished"  # This one holds it once the last checkpoint and evaluation are done.
_TRAILER = struct.Struct("<II")  # A record's length and CRC-32.
_RETRY_SECONDS = 0.5
_FULL_SECONDS = 4.0  # The disk counts as full for this long after a write has failed.


class Damaged(UsageError):
    """A file of the host's folder is cut short or changed."""


def with_trailer(message: Message) -> bytes:
    """A record is read from the end of its file, so that an entry's can follow the payload that it describes."""
    data = message.SerializeToString(deterministic=True)
    return data + _TRAILER.pack(len(data), zlib.crc32(data))


def read_record(path: Path, kind: type[M]) -> M:
    if not path.exists():
        raise Damaged(f"{path} is missing.")
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END) - _TRAILER.size
        file.seek(max(0, size))
        length, checksum = _TRAILER.unpack(file.read().ljust(_TRAILER.size, b"\xff"))
        file.seek(max(0, size - length))
        data = file.read(min(length, max(0, size)))
    if length > size or not length or zlib.crc32(data) != checksum:
        raise Damaged(f"{path} is cut short or changed.")
    return kind.FromString(data)


def blob_of(data: Any) -> pb.Blob:
    return pb.Blob(digest=hashlib.sha256(data).hexdigest(), size=memoryview(data).nbytes)


def write_at(path: Path, data: Any, offset: int = 0, mode: int = 0o666) -> None:
    """Write into a file, which is created if need be. Repeating this after a failure does no harm."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
        file.seek(offset)
        file.write(data)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)  # It may have been removed under a running host.
    if draft.exists():  # A repeated call may find it renamed.
        flush_to_disk(draft)
        draft.replace(path)
    flush_to_disk(path.parent)


def give_to_owner_of(path: Path, other: Path) -> None:
    """Give a file that root has made to the user who owns `other`."""
    wanted = other.stat()
    if path.lstat().st_uid != wanted.st_uid:
        os.chown(path, wanted.st_uid, wanted.st_gid, follow_symlinks=False)


def replace_file(path: Path, data: Any, mode: int = 0o666, owned_like: Path | None = None) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    path.parent.mkdir(exist_ok=True)
    try:
        write_at(draft, data, mode=mode)
        if owned_like:
            give_to_owner_of(draft, owned_like)
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


class HostFolder:
    def __init__(self, checkpoint_path: str | Path) -> None:
        self.root = Path(checkpoint_path).expanduser() / "host"
        self.run = self.root / "run"
        self.model = self.root / "model"
        self.control = self.root / "control.json"
        self.evaluations = self.root / "evaluations"
        self.status = status_path(checkpoint_path)
        self.scratch = self.root / "scratch"  # Working files and uploads, which no later process trusts.
        self.make_room: Callable[[], bool] = lambda: False  # It removes something, and returns whether it could.
        self.wants_room = False  # Set by a write that found the disk full, and cannot wait.
        self._failed_at: float | None = None
        self.version = self._read_version() if self.exists else VERSION

    @property
    def exists(self) -> bool:
        return (self.root / "format.json").exists()

    @property
    def has_finished(self) -> bool:
        return 0 < self.read_number(FINISHED) == self.read_number(HEAD)

    @property
    def trouble(self) -> str:
        """What to tell everyone while the disk is full."""
        is_recent = self._failed_at is not None and time.monotonic() - self._failed_at < _FULL_SECONDS
        return "The host's disk is full. The run goes on once there is room." if is_recent else ""

    def prepare(self) -> None:
        """Call this only while holding the checkpoint path."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        for name in ("blobs", "log", "snapshots", "scratch"):
            self.until_written(lambda name=name: (self.root / name).mkdir(parents=True, exist_ok=True))  # type: ignore[misc]
        for draft in self.root.glob("*/.*.draft"):
            draft.unlink()
        if not self.exists:
            self.write_version()

    def write_version(self) -> None:
        self.write(self.root / "format.json", json.dumps({"version": VERSION}).encode())
        self.version = VERSION

    def note_full(self) -> None:
        if not self.trouble:
            log.warning("The disk with %s is full, so the run pauses. It goes on once you make room.", self.root)
        self._failed_at = time.monotonic()

    def until_written(self, write: Callable[[], T]) -> T:
        """Repeat a write for as long as the disk is full. What the run can spare is removed first."""
        while True:
            try:
                return write()
            except OSError as error:
                if not is_full(error):
                    raise
            if not self.make_room():
                self.note_full()
                time.sleep(_RETRY_SECONDS)

    def write(self, path: Path, data: Any, mode: int = 0o666) -> None:
        self.until_written(lambda: replace_file(path, data, mode))

    def blob(self, blob: pb.Blob) -> Path:
        return self.root / "blobs" / blob.digest

    def add_blob(self, data: Any) -> pb.Blob:
        blob = blob_of(data)
        if not (self.blob(blob).exists() and self.is_intact(blob)):
            self.write(self.blob(blob), data)
        return blob

    def is_intact(self, blob: pb.Blob) -> bool:
        try:
            with self.blob(blob).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == blob.digest
        except FileNotFoundError:
            return False

    def check_blob(self, blob: pb.Blob) -> None:
        if not self.is_intact(blob):
            raise Damaged(f"{self.blob(blob)} is missing or changed.")

    def keep_only_blobs(self, blobs: Iterable[pb.Blob]) -> None:
        kept = {blob.digest for blob in blobs}
        for path in (self.root / "blobs").iterdir():
            if path.name not in kept and not path.name.startswith("."):  # Another thread may be writing a draft.
                path.unlink()

    def entry(self, number: int) -> Path:
        return self.root / "log" / f"{number:012}"

    def snapshot(self, entries: int) -> Path:
        return self.root / "snapshots" / f"{entries:012}"

    def numbers_in(self, subfolder: str) -> list[int]:
        return sorted(int(path.name) for path in (self.root / subfolder).glob("*") if path.name.isdecimal())

    def read_number(self, name: str) -> int:
        """Read what `note_number` wrote, or 0."""
        try:
            return int((self.root / name).read_bytes())
        except (FileNotFoundError, ValueError):
            return 0

    def note_number(self, name: str, value: int) -> None:
        """Keep a number that must survive a kill, but that a power cut may take back. It is overwritten in place."""
        try:
            write_at(self.root / name, f"{value:020}".encode())
        except OSError as error:
            if not is_full(error):
                raise
            self.note_full()

    def _read_version(self) -> int:
        path = self.root / "format.json"
        try:
            version = int(json.loads(path.read_bytes())["version"])
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{path} is cut short or changed.") from None
        if version > VERSION:
            raise UsageError(
                f"{path} has format version {version}, but this Highball reads up to {VERSION}. Upgrade it."
            )
        return version
