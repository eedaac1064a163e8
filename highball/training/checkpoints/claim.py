"""One live job at a time on a checkpoint path. Claiming the path also shows which ranks share a disk."""

import contextlib
import fcntl
import os
import secrets
import time

from highball.comm.control.rendezvous import Rendezvous
from highball.common.background import Periodic
from highball.common.errors import UsageError, first_line
from highball.training.checkpoints.storage import Storage

_LOCK = ".highball-lock"
_OWNER = ".highball-owner"  # It holds the job, a name for the disk, and a value that a lease's holder keeps changing.
_RENEW_SECONDS = 2.0
_LAPSE_SECONDS = 10.0
_LOCK_ATTEMPTS = 5


class Claim:
    """Holds a checkpoint path for `job`, whose other ranks and replicas may hold it too.

    On a local disk every holder keeps a shared lock, which ends with its process. An object store has a lease, which
    its holders renew. Another job is refused before it has written anything.
    """

    def __init__(self, storage: Storage, rendezvous: Rendezvous, job: str) -> None:
        self._storage = storage
        self._job = job
        self._lock: int | None = None
        self._renewal: Periodic | None = None
        try:
            free = self._lock_folder() if storage.local else self._wait_for_lease()
            if free and self._owner()[:1] != [job]:
                self._write_owner(secrets.token_hex(4))
            rendezvous.gather("claim/written", None)
            owner = self._owner()
        except OSError as error:
            reason = error.strerror or first_line(error)
            raise UsageError(f"Cannot write to {storage.flag} {storage.url}: {reason}.") from None
        if not free or owner[:1] != [job]:
            raise UsageError(f"Another job is using {storage.flag} {storage.url}. Stop it, or use another path.")
        self.disk = owner[1]  # The same for all who hold this path.
        self.disks: list[str] = rendezvous.gather("claim/disks", self.disk)
        self.is_keeper = self.disks.index(self.disk) == rendezvous.rank  # The one rank that tidies this disk.
        if self.is_keeper and not storage.local:
            self._renewal = Periodic("lease", _RENEW_SECONDS, self._renew)

    def check(self) -> None:
        if not self._storage.local and self._owner()[:1] not in ([], [self._job]):
            raise OSError("another job has taken the path over")

    def release(self, others_remain: bool) -> None:
        if self._renewal:
            self._renewal.stop(_LAPSE_SECONDS)
            with contextlib.suppress(OSError):  # The lease then lapses by itself.
                self.check()
                if not others_remain:
                    self._storage.remove(_OWNER)
        if self._lock is not None:
            os.close(self._lock)

    def _lock_folder(self) -> bool:
        """Whoever gets the lock alone names the owner. Everyone then shares the lock, and checks that name."""
        os.makedirs(self._storage.root, exist_ok=True)
        self._lock = os.open(self._storage.path(_LOCK), os.O_RDWR | os.O_CREAT, 0o666)
        for _ in range(_LOCK_ATTEMPTS):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._write_owner(secrets.token_hex(4))
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if self._owner()[:1] == [self._job]:
                    return True
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            time.sleep(0.1 + secrets.randbelow(100) / 1000)
        return False

    def _wait_for_lease(self) -> bool:
        """Machines' clocks differ, so watch whether another job's lease still changes."""
        first = self._owner()
        deadline = time.monotonic() + _LAPSE_SECONDS
        while first and first[0] != self._job and time.monotonic() < deadline:
            time.sleep(0.5)
            if (now := self._owner()) != first:
                return now[:1] in ([], [self._job])
        return True

    def _owner(self) -> list[str]:
        try:
            return self._storage.read(_OWNER).decode(errors="replace").split()
        except FileNotFoundError:
            return []

    def _write_owner(self, disk: str) -> None:
        self._storage.write(_OWNER, f"{self._job} {disk} {secrets.token_hex(4)}".encode())

    def _renew(self) -> None:
        with contextlib.suppress(OSError):  # The next save reports an outage or a takeover.
            self.check()
            self._write_owner(self.disk)
