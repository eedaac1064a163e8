"""One job at a time on a checkpoint path. Claiming it also shows which ranks share a disk."""

import contextlib
import secrets
import threading
import time

from filelock import FileLock, Timeout

from highball.comm.rendezvous import Rendezvous
from highball.errors import UsageError, first_line
from highball.training.checkpoint.storage import Storage

_DISK = ".highball-disk"
_SETTLE_SECONDS = 0.2
_RENEW_SECONDS = 2.0
_LAPSE_SECONDS = 10.0


class Claim:
    """A local folder has a lock that ends with its process. A remote store has a lease, which its holder renews."""

    def __init__(self, storage: Storage, rendezvous: Rendezvous, launch: str, shares: bool) -> None:
        self._storage, self._name = storage, f"{launch} {rendezvous.rank}"
        # Each elastic replica is a company of its own, and they may share the path.
        suffix = f"-{rendezvous.first}" if rendezvous.first else ""
        self._owner_file = f".highball-owner{suffix}"
        self._lock = FileLock(storage.path(f".highball-lock{suffix}"), thread_local=False) if storage.local else None
        self._released = threading.Event()
        self._renewal: threading.Thread | None = None
        try:
            won = (self._try_lock() if storage.local else self._lease_has_lapsed()) or shares
            rendezvous.gather("claim/free", None)
            if won:
                storage.write(self._owner_file, f"{self._name} 0".encode())
            rendezvous.gather("claim/written", None)
            owner = self._owner().split()
        except OSError as error:
            raise UsageError(
                f"Cannot write to {storage.flag} {storage.url}: {error.strerror or first_line(error)}."
            ) from None
        if owner[:1] != [launch]:
            raise UsageError(f"Another job is using {storage.flag} {storage.url}. Stop it, or use another path.")
        self.keeper = int(owner[1])  # The one rank that tidies this disk.
        self._held = self.keeper == rendezvous.rank
        if self._held and not storage.local:
            self._renewal = threading.Thread(target=self._renew, name="lease", daemon=True)
            self._renewal.start()

    def disk_name(self) -> str:
        try:
            if _DISK not in self._storage.list():
                self._storage.write(_DISK, secrets.token_hex(4).encode())
                time.sleep(_SETTLE_SECONDS)  # If two wrote at once, both then read the later name.
            return self._storage.read(_DISK).decode(errors="replace")[:8]
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self._storage.flag} {self._storage.url}: {first_line(error)}."
            ) from None

    def check(self) -> None:
        if not self._storage.local and self._owner().split()[:1] not in ([], self._name.split()[:1]):
            raise OSError("another job has taken the path over")

    def release(self) -> None:
        self._released.set()
        if self._renewal:
            self._renewal.join(_LAPSE_SECONDS)
            with contextlib.suppress(OSError):  # The lease then lapses by itself.
                self.check()
                self._storage.remove(self._owner_file)
        if self._lock:
            self._lock.release()

    def _try_lock(self) -> bool:
        assert self._lock is not None
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            return False
        return True

    def _lease_has_lapsed(self) -> bool:
        """Machines' clocks differ, so watch whether the lease still changes."""
        seen, deadline = self._owner(), time.monotonic() + _LAPSE_SECONDS
        while seen and time.monotonic() < deadline:
            time.sleep(0.5)
            if (now := self._owner()) != seen:
                return not now
        return True

    def _owner(self) -> str:
        try:
            return self._storage.read(self._owner_file).decode(errors="replace")
        except FileNotFoundError:
            return ""

    def _renew(self) -> None:
        renewals = 0
        while not self._released.wait(_RENEW_SECONDS):
            renewals += 1
            with contextlib.suppress(OSError):  # The next save reports an outage or a takeover.
                self.check()
                self._storage.write(self._owner_file, f"{self._name} {renewals}".encode())
