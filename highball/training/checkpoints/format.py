"""The on-disk format of a checkpoint: its names, manifests and checksums.

A checkpoint is a folder named step-STEP-LAUNCH. Each rank writes one *part* into it, a folder named rank-RANK that
holds safetensors files and a manifest. The manifest lists each file's checksum and tensor shards. A file named
`complete` records that every rank finished its part.

What replicas share is written by one replica for each disk, or under ZeRO by the rank that holds the shard. Each writes
its own state. The kinds of file are:

    weights                         the model; in a local-update mode, the global one
    exp_avg, exp_avg_sq, momentum   the optimizer's state. In 8 bits, the first two are KIND_codes, with one of
                                    KIND_scales for every 256
    local, snapshot                 a replica's own weights, now and when the sync in flight began
    error, residual, mode_state     the aggregators' error feedback, sparseloco's, and a `GradientMode`'s state
    outer_momentum, final           diloco's momentum, and the closing average of a finished run
    constant                        stored buffers, and weights that text never reaches
    file                            the config, the tokenizer, any reference table, and under source/ the source
                                    model's small files

The keys of a manifest are:

    version                         of the format
    stages, slices, replicas, sharded   the layout that wrote it, with `slices` for the tensor-parallel ranks
    state                           the clock, the flags, the model's identity, the place in the data, the `RunHistory`
    files                           for each: bytes, checksum, kind, replica, and pieces as name, start, length and any
                                    `ShardSpec`
    has_copies, has_own_state       whether the part has the state that replicas share, and any that no other has
    prunable                        lets a run without --keep-checkpoints remove it once there are newer ones
    checksum                        of the rest, as `json.dumps` writes it. All checksums are CRC-32

A sync in flight is stored as its number, since it is a pure function of the stored state, and is run again. Dropout is
seeded from the seed, the update, the rank and the micro-batch, so no generator is stored.
"""

import json
import re
from typing import Any

from highball.common.digests import checksum
from highball.common.errors import UsageError
from highball.training.checkpoints.migrations import VERSION, migrate

FILE_BYTES = 32 << 20  # Files are read, checked and sent whole, so this bounds the memory that a resume needs.
MANIFEST = "manifest.json"
COMPLETE = "complete"
LOSS = "validation-loss"  # A checkpoint has this file if its step was evaluated.
# A run's last checkpoint is written before its last evaluation. This file then has the history's `validation` after it.
LAST_VALIDATION = "last-validation.json"
CHECKPOINT_NAME = re.compile(r"step-(\d{9,})-([0-9a-f]{16})(-emergency)?")
PART_NAME = re.compile(r"rank-(\d{4,})")
FILE_NAME = re.compile(r"[a-z_]+-\d{5,}\.safetensors")

Manifest = dict[str, Any]


class Damaged(Exception):
    """A part of a checkpoint is truncated, corrupted or incomplete."""


def checkpoint_name(step: int, launch: str, emergency: bool = False) -> str:
    """Return a checkpoint's folder name.

    It includes the id of the launch, so that no save overwrites another and the parts of two launches never mix.
    """
    return f"step-{step:09}-{launch}" + ("-emergency" if emergency else "")


def is_emergency(name: str) -> bool:
    return name.endswith("-emergency")


def launch_of(name: str) -> str:
    return name.split("-")[2]


def order(name: str) -> tuple[int, bool, str]:
    """Return a key that sorts checkpoint names from oldest to newest.

    At the same step, a regular checkpoint counts as newer than an emergency one, because it resumes exactly.
    """
    return step_of(name), not is_emergency(name), launch_of(name)


def step_of(name: str) -> int:
    return int(name.split("-")[1])


def part_name(rank: int) -> str:
    return f"rank-{rank:04}"


def encode_manifest(manifest: Manifest) -> bytes:
    """Serialize a manifest as JSON, with the format version and a checksum of its own content."""
    body = json.loads(json.dumps({"version": VERSION, **manifest}))
    return json.dumps({**body, "checksum": checksum(json.dumps(body).encode())}).encode()


def decode_manifest(data: bytes, where: str) -> Manifest:
    """Parse, verify and migrate a manifest. `where` names the file in errors."""
    try:
        manifest: Manifest = json.loads(data)
        intact = manifest.pop("checksum") == checksum(json.dumps(manifest).encode())
        version = manifest["version"]
    except (ValueError, KeyError, TypeError, AttributeError):
        intact = False
    if not intact:
        raise Damaged(f"{where} is cut short or changed")
    if version > VERSION:
        raise UsageError(f"{where} has format version {version}, but this Highball reads up to {VERSION}. Upgrade it.")
    migrate(manifest)
    return manifest


def verified(data: bytes, entry: dict[str, Any], where: str) -> bytes:
    """Return a file's bytes if they match its `entry` in the manifest, and otherwise raise `Damaged`."""
    if len(data) != entry["bytes"]:
        raise Damaged(f"{where} has {len(data):,} bytes instead of {entry['bytes']:,}")
    if checksum(data) != entry["checksum"]:
        raise Damaged(f"{where} does not match its checksum")
    return data
