"""What a site's cache holds of a run, as `export` and `cache` read it: its description, and the global weights.

This imports no torch, so that `highball cache` is quick.

Each run has a folder in sites/ under --cache-dir:

    run                 the host's description of the run, as a protobuf message `KeptRun` of version 1
    invite-ID           empty. The name has a digest of an invite that has been used here
    exported-N-ID       empty. The name has a place in the log that has been exported
    downloads/SHA256    blobs from the host, with .part while they arrive
    state-ID/           from the last stop: the global weights, a segment to a file, and each rank's optimizer state.
                        They are safetensors files of version 1
    position-ID.json    a recent position in the site's own data, in version 2. Version 1 was the bare position
    machine             a random token
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from safetensors import SafetensorError, safe_open

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.invite import Invite
from highball.common.digests import digest_of_json
from highball.common.errors import UsageError

VERSION = 1  # Of the file `run`.
STATE_VERSION = 1  # Of the files in a folder `state-ID`.


class KeptWeights(NamedTuple):
    """Global weights that sites with this cache have kept, all from one place in the log."""

    place: pb.Snapshot
    files: dict[int, Path]  # By segment.


def write_description(folder: Path, description: pb.Description, invite: Invite) -> None:
    """Keep the description, and note that the host has given it to this invite."""
    draft = folder / f".run.{os.getpid()}.draft"
    try:
        draft.write_bytes(pb.KeptRun(version=VERSION, description=description).SerializeToString())
        draft.replace(folder / "run")
    finally:
        draft.unlink(missing_ok=True)
    (folder / _name_for(invite)).touch()


def read_description(folder: Path) -> pb.Description | None:
    """Returns None if there is no intact one."""
    path = folder / "run"
    try:
        kept = pb.KeptRun.FromString(path.read_bytes())
    except (OSError, DecodeError):
        return None
    if kept.version > VERSION:
        raise UsageError(
            f"{path} has format version {kept.version}, but this Highball reads up to {VERSION}. Upgrade it."
        )
    return kept.description if kept.description.run.segments else None


def folder_for(invite: Invite, cache: Path) -> Path | None:
    """Return the folder of the run that was last fetched with this very invite. One that can only watch has none."""
    notes = (cache / "sites").glob(f"*/{_name_for(invite)}")
    latest = max(notes, key=lambda note: note.stat().st_mtime, default=None)
    return latest.parent if latest else None


def kept_weights(folder: Path) -> list[KeptWeights]:
    """Return what the folder has from each place in the log, the newest first. Stages of one pipeline add up."""
    found: dict[tuple[int, int], KeptWeights] = {}
    for path in sorted(folder.glob("state-*/global-*.safetensors")):
        with suppress(OSError, SafetensorError, DecodeError, ValueError, KeyError, TypeError):
            with safe_open(path, "numpy") as file:
                metadata = file.metadata()
            if metadata["version"] == str(STATE_VERSION):
                place = pb.Snapshot.FromString(bytes.fromhex(json.loads(metadata["details"])))
                segment = int(path.stem.removeprefix("global-"))
                found.setdefault((place.entries, place.history), KeptWeights(place, {})).files[segment] = path
    return [found[key] for key in sorted(found, reverse=True)]


def note_export(folder: Path, place: pb.Progress) -> None:
    """Remember that the weights of this place have been exported, so that clearing them loses nothing."""
    with suppress(OSError):
        (folder / _export_note(place.entries, place.history)).touch()


def was_exported(folder: Path, place: pb.Snapshot) -> bool:
    return (folder / _export_note(place.entries, place.history)).exists()


def _export_note(entries: int, history: int) -> str:
    return f"exported-{entries}-{history:08x}"


def _name_for(invite: Invite) -> str:
    return f"invite-{digest_of_json([invite.fingerprint, invite.token])}"
