"""The payloads of contributions. They go to disk as they arrive, so the host's memory does not grow with its sites."""

import itertools
import zlib
from dataclasses import dataclass
from pathlib import Path

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import TryAgain, require
from highball.sites.host.folder import HostFolder, is_full, write_at


@dataclass
class Upload:
    turn_id: int
    size: int
    checksum: int
    path: Path
    received: int = 0
    received_checksum: int = 0


class Uploads:
    def __init__(self, folder: HostFolder) -> None:
        self._folder = folder
        self._by_fragment: dict[int, dict[str, Upload]] = {}  # And then by site id.
        self._numbers = itertools.count()

    def find(self, contribution: pb.Contribution, size: int) -> Upload:
        """Return what has arrived of this contribution, so that an upload goes on where it broke off."""
        uploads = self._by_fragment.setdefault(contribution.fragment, {})
        upload = uploads.get(contribution.site)
        if upload and (upload.turn_id, upload.checksum) == (contribution.turn_id, contribution.checksum):
            return upload
        if upload:
            upload.path.unlink(missing_ok=True)
        path = self._folder.scratch / f"upload-{next(self._numbers)}"
        uploads[contribution.site] = Upload(contribution.turn_id, size, contribution.checksum, path)
        return uploads[contribution.site]

    def append(self, upload: Upload, data: bytes) -> None:
        require(upload.received + len(data) <= upload.size, "payload size")
        try:
            write_at(upload.path, data, upload.received)
        except OSError as error:
            if not is_full(error):
                raise
            self._folder.note_full()
            raise TryAgain(self._folder.trouble) from None
        upload.received += len(data)
        upload.received_checksum = zlib.crc32(data, upload.received_checksum)
        if upload.received == upload.size and upload.received_checksum != upload.checksum:
            upload.received = 0
            upload.received_checksum = 0
            raise TryAgain("An upload was damaged on its way.")

    def paths(self, fragment: int) -> dict[str, Path]:
        return {site: upload.path for site, upload in self._by_fragment.get(fragment, {}).items()}

    def remove(self, fragment: int) -> None:
        """Call this when the fragment's turn has ended."""
        for upload in self._by_fragment.pop(fragment, {}).values():
            upload.path.unlink(missing_ok=True)
