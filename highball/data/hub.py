"""The files of a Hub data set, read over a connection that may drop."""

import io
import logging
import re
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

from highball.common.errors import HighballError, UsageError, first_line
from highball.common.logs import ANY_RANK
from highball.data.locate import Hub
from highball.data.readers import KNOWN_SUFFIXES, format_of

log = logging.getLogger(__name__)
T = TypeVar("T")

_READ_BYTES = 4 << 20
_LOOKUP_SECONDS = 15.0


def hub_splits(source: Hub) -> dict[str, list[str]]:
    """Each split's files, as URLs pinned to one revision."""
    import datasets

    def look_up() -> Any:
        one_file = source.split if source.split and format_of(source.split) else None
        found = datasets.load_dataset_builder(source.repository, source.config, data_files=one_file).config.data_files
        return {source.split: found["train"]} if one_file else found

    datasets.disable_progress_bars()
    try:
        files = _retried(look_up, source.name, _LOOKUP_SECONDS, final=(FileNotFoundError, ValueError, RuntimeError))
    except Exception as error:  # datasets raises all sorts.
        if configs := re.search(r"(?:[Aa]vailable configs|Available): (\[.*\])", str(error)):
            raise UsageError(f"{source.repository} needs one of its configs, as NAME@CONFIG: {configs[1]}.") from None
        raise UsageError(
            f"{source.name} is no file or folder here, and cannot be opened as a Hub data set: {first_line(error)}"
        ) from None
    splits = {str(split): [str(url) for url in urls] for split, urls in files.items()}
    if strange := next((url for urls in splits.values() for url in urls if not format_of(url)), None):
        raise UsageError(f"{source.name} has the file {strange}, but names must end in one of: {KNOWN_SUFFIXES}.")
    return splits


def open_remote(url: str, patience: float) -> IO[bytes]:
    return io.BufferedReader(_RemoteFile(url, patience), _READ_BYTES)


class _RemoteFile(io.RawIOBase):
    """Each read asks for a range of bytes, so after a failure nothing is skipped or repeated."""

    def __init__(self, url: str, patience: float) -> None:
        import fsspec

        self._url, self._patience, self._at, self._most = url, patience, 0, _READ_BYTES
        self._files, self._path = _retried(lambda: fsspec.url_to_fs(url), url, patience)
        self._size: int = _retried(lambda: self._files.size(self._path), url, patience)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        def fetch() -> bytes:
            wanted = min(len(buffer), self._most, self._size - self._at)
            self._most = max(4096, wanted // 4)  # If this fails: a link that drops often still passes small ranges.
            with self._files.open(self._path, "rb", cache_type="none") as file:
                file.seek(self._at)
                data: bytes = file.read(wanted)
            if len(data) != wanted:
                raise ConnectionError(f"asked for {wanted} bytes, and got {len(data)}")
            self._most = min(_READ_BYTES, max(4096, 2 * wanted))
            return data

        data = _retried(fetch, self._url, self._patience) if self._at < self._size else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def _retried(attempt: Callable[[], T], what: str, patience: float, final: tuple[type[Exception], ...] = ()) -> T:
    deadline, pause = time.monotonic() + patience, 0.05
    while True:
        try:
            return attempt()
        except final:
            raise
        except Exception as error:  # The HTTP client's errors share no base with the Hub's or the socket's.
            refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404)
            if refused or time.monotonic() + pause > deadline:
                raise HighballError(f"Gave up reading {what}: {first_line(error)}") from None
            if pause > 1:
                log.warning("Reading %s failed (%s). Trying again.", what, first_line(error), extra=ANY_RANK)
            time.sleep(pause)
            pause = min(2 * pause, 10)
