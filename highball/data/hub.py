"""Lists and reads the files of a Hub data set, over a connection that may drop."""

import io
import logging
import re
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

from highball.common.errors import HighballError, UsageError, first_line
from highball.common.logs import ANY_RANK
from highball.data.locate import HubSpec
from highball.data.readers import KNOWN_SUFFIXES, format_of

log = logging.getLogger(__name__)
T = TypeVar("T")

_READ_BYTES = 4 << 20
_LOOKUP_SECONDS = 15.0


def hub_splits(source: HubSpec) -> dict[str, list[str]]:
    """Return the files of each split, as URLs that are pinned to one revision."""
    import datasets

    def look_up() -> Any:
        one_file = source.split if source.split and format_of(source.split) else None
        found = datasets.load_dataset_builder(source.repository, source.config, data_files=one_file).config.data_files
        return {source.split: found["train"]} if one_file else found

    datasets.disable_progress_bars()
    try:
        files = _with_retries(
            look_up, source.name, _LOOKUP_SECONDS, fatal=(FileNotFoundError, ValueError, RuntimeError)
        )
    except Exception as error:  # The datasets library raises many unrelated types.
        if configs := re.search(r"(?:[Aa]vailable configs|Available): (\[.*\])", str(error)):
            raise UsageError(f"{source.repository} needs one of its configs, as NAME@CONFIG: {configs[1]}.") from None
        raise UsageError(
            f"{source.name} is no file or folder here, and cannot be opened as a Hub data set: {first_line(error)}"
        ) from None
    splits = {str(split): [str(url) for url in urls] for split, urls in files.items()}
    if unreadable := next((url for urls in splits.values() for url in urls if not format_of(url)), None):
        raise UsageError(f"{source.name} has the file {unreadable}, but names must end in one of: {KNOWN_SUFFIXES}.")
    return splits


def open_remote(url: str, retry_seconds: float) -> IO[bytes]:
    return io.BufferedReader(_RemoteFile(url, retry_seconds), _READ_BYTES)


class _RemoteFile(io.RawIOBase):
    """A seekable remote file. Each read requests a range of bytes, so a retry neither skips nor repeats any."""

    def __init__(self, url: str, retry_seconds: float) -> None:
        import fsspec

        self._url = url
        self._retry_seconds = retry_seconds
        self._offset = 0
        self._max_request_bytes = _READ_BYTES
        self._filesystem, self._path = _with_retries(lambda: fsspec.url_to_fs(url), url, retry_seconds)
        self._size: int = _with_retries(lambda: self._filesystem.size(self._path), url, retry_seconds)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._size}[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        def fetch() -> bytes:
            wanted = min(len(buffer), self._max_request_bytes, self._size - self._offset)
            # If this request fails, the next is smaller: a link that often drops can still deliver small ranges.
            self._max_request_bytes = max(4096, wanted // 4)
            with self._filesystem.open(self._path, "rb", cache_type="none") as file:
                file.seek(self._offset)
                data: bytes = file.read(wanted)
            if len(data) != wanted:
                raise ConnectionError(f"asked for {wanted} bytes, and got {len(data)}")
            self._max_request_bytes = min(_READ_BYTES, max(4096, 2 * wanted))
            return data

        data = _with_retries(fetch, self._url, self._retry_seconds) if self._offset < self._size else b""
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _with_retries(
    attempt: Callable[[], T], what: str, retry_seconds: float, fatal: tuple[type[Exception], ...] = ()
) -> T:
    """Call `attempt` until it succeeds, with exponential backoff. Errors of the `fatal` types are not retried."""
    deadline = time.monotonic() + retry_seconds
    pause = 0.05
    while True:
        try:
            return attempt()
        except fatal:
            raise
        except Exception as error:  # The HTTP client's errors share no base with the Hub's or the socket's.
            refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404)
            if refused or time.monotonic() + pause > deadline:
                raise HighballError(f"Gave up reading {what}: {first_line(error)}") from None
            if pause > 1:
                log.warning("Reading %s failed (%s). Trying again.", what, first_line(error), extra=ANY_RANK)
            time.sleep(pause)
            pause = min(2 * pause, 10)
