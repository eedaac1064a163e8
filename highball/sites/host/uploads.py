"""The payloads of contributions. They go to disk as they arrive, so the host's memory does not grow with its sites.

The stages of a chained pipeline each upload their own segments, into one file.
"""

import itertools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import TryAgain, require
from highball.sites.host.folder import HostFolder, is_full, write_at
from highball.sites.layout import within_extents


@dataclass
class Upload:
    header: pb.Contribution
    site: str  # Whose contribution it is, or is a part of.
    path: Path
    extents: Sequence[range]  # Where its bytes go in the file.
    received: int = 0
    received_checksum: int = 0

    @property
    def size(self) -> int:
        return sum(map(len, self.extents))


class Uploads:
    def __init__(self, folder: HostFolder) -> None:
        self._folder = folder
        self._by_fragment: dict[int, dict[str, Upload]] = {}  # And then by the id of the process that sends it.
        self._numbers = itertools.count()

    def find(self, header: pb.Contribution, site: str, extents: Sequence[range]) -> Upload:
        """Return what has arrived of this upload, so that it goes on where it broke off."""
        uploads = self._by_fragment.setdefault(header.fragment, {})
        upload = uploads.get(header.site)
        if upload and (upload.header.turn_id, upload.header.checksum) == (header.turn_id, header.checksum):
            return upload
        path = self.paths(header.fragment).get(site) or self._folder.scratch / f"upload-{next(self._numbers)}"
        uploads[header.site] = Upload(header, site, path, extents)
        return uploads[header.site]

    def finished(self, fragment: int, sender: str) -> Upload | None:
        upload = self._by_fragment.get(fragment, {}).get(sender)
        return upload if upload and upload.received == upload.size else None

    def append(self, upload: Upload, data: bytes) -> None:
        require(upload.received + len(data) <= upload.size, "payload size")
        try:
            unwritten = memoryview(data)
            for part in within_extents(upload.extents, upload.received, len(data)):
                write_at(upload.path, unwritten[: len(part)], part.start)
                unwritten = unwritten[len(part) :]
        except OSError as error:
            if not is_full(error):
                raise
            self._folder.note_full()
            raise TryAgain(self._folder.trouble) from None
        upload.received += len(data)
        upload.received_checksum = zlib.crc32(data, upload.received_checksum)
        if upload.received == upload.size and upload.received_checksum != upload.header.checksum:
            upload.received = 0
            upload.received_checksum = 0
            raise TryAgain("An upload was damaged on its way.")

    def paths(self, fragment: int) -> dict[str, Path]:
        return {upload.site: upload.path for upload in self._by_fragment.get(fragment, {}).values()}

    def remove(self, fragment: int) -> None:
        """Call this when the fragment's turn has ended."""
        for upload in self._by_fragment.pop(fragment, {}).values():
            upload.path.unlink(missing_ok=True)
