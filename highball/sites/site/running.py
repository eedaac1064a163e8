"""The files in a cache through which `highball pause` and `highball resume` reach the sites that run with it.

Each `highball join` has three in running/, under a random name. It holds the lock for as long as it lives, and writes
its state. A command writes its request. So a request never outlives its site, as it might across a reboot.
Both are JSON of version 1.
"""

import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from highball.comm.rpc import sites_pb2 as pb
from highball.common.errors import HighballError
from highball.common.locks import locked

VERSION = 1
_FOLDER = "running"


class Phase(StrEnum):
    STARTING = "starting"
    WAITING = "waiting"  # It would start, but for what its note names.
    RUNNING = "running"  # Its ranks have their model.
    PAUSING = "pausing"  # Its ranks watch for this, and end.
    PAUSED = "paused"


@dataclass(frozen=True)
class SiteState:
    name: str = ""
    phase: str = Phase.STARTING
    cause: pb.Pause.Cause = pb.Pause.NONE  # For which it is to be paused.
    program: str = ""  # Under --when-idle: the one that uses the device.
    note: str = ""  # What has become of its last work, or what it waits for.
    answered: str = ""  # The id of the latest request that it has read.


@dataclass(frozen=True)
class PauseRequest:
    id: str = ""
    pause: bool = False


@dataclass(frozen=True)
class SiteFiles:
    """The files of one site. One that is missing or damaged reads as the default."""

    lock: Path

    @property
    def is_alive(self) -> bool:
        if not self.lock.with_suffix(".json").exists():
            return False
        try:
            with locked(self.lock, timeout=0):
                return False
        except TimeoutError:
            return True

    def read_state(self) -> SiteState:
        return SiteState(**self._read(".json", SiteState()))

    def write_state(self, state: SiteState) -> None:
        self._write(".json", asdict(state))

    def read_request(self) -> PauseRequest:
        return PauseRequest(**self._read(".request", PauseRequest()))

    def write_request(self, request: PauseRequest) -> None:
        self._write(".request", asdict(request))

    def remove(self) -> None:
        for path in self.lock.parent.glob(f"{self.lock.stem}.*"):
            with suppress(OSError):  # The next site or command removes what is left.
                path.unlink()

    def _read(self, suffix: str, default: SiteState | PauseRequest) -> dict[str, Any]:
        try:
            stored = json.loads(self.lock.with_suffix(suffix).read_text())
            return {name: stored[name] for name in asdict(default)} if stored["version"] == VERSION else {}
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def _write(self, suffix: str, values: dict[str, Any]) -> None:
        draft = self.lock.with_suffix(f".{secrets.token_hex(4)}")
        try:
            draft.write_text(json.dumps({"version": VERSION, **values}))
            draft.replace(self.lock.with_suffix(suffix))
        finally:
            draft.unlink(missing_ok=True)


def running_sites(cache: Path) -> list[SiteFiles]:
    """Return the sites that run with this cache, and remove the files of those that were killed."""
    alive = []
    for path in sorted((cache / _FOLDER).glob("*.json")):
        files = SiteFiles(path.with_suffix(".lock"))
        if files.is_alive:
            alive.append(files)
        else:
            files.remove()
    return alive


@contextmanager
def registered(cache: Path, name: str) -> Iterator[SiteFiles]:
    """List this process among the running sites."""
    files = SiteFiles(cache / _FOLDER / f"{secrets.token_hex(8)}.lock")
    with ExitStack() as held:
        held.callback(files.remove)
        try:
            running_sites(cache)
            held.enter_context(locked(files.lock))
            files.write_state(SiteState(name))
        except OSError as error:
            raise HighballError(
                f"Cannot write to {files.lock.parent}: {error.strerror}. Make room, or give another --cache-dir."
            ) from None
        yield files
