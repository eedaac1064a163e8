"""Fingerprints of content."""

import hashlib
import json
import zlib
from typing import Any


def checksum(data: Any) -> str:
    """CRC-32 of a buffer: quick enough for gigabytes, and meant for damage, not for forgery."""
    return f"{zlib.crc32(data):08x}"


def digest(*buffers: Any) -> str:
    state = hashlib.sha256()
    for buffer in buffers:
        state.update(buffer)
    return state.hexdigest()[:16]


def digest_of_json(value: Any) -> str:
    return digest(json.dumps(value).encode())
