"""A checkpoint path: a local folder, written durably, or any store that fsspec knows."""

import contextlib
import os
import posixpath
from collections.abc import Iterator
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from highball.errors import UsageError, first_line


class Storage:
    """Names are relative to the path. Every failure is an OSError."""

    def __init__(self, flag: str, url: str) -> None:
        self.flag, self.url = flag, url
        self.root: str
        try:
            self._files, self.root = fsspec.url_to_fs(url) if "://" in url else (LocalFileSystem(), url)
        except (ImportError, ValueError) as error:
            raise UsageError(f"{flag} {url}: {first_line(error)}") from None
        self.local = isinstance(self._files, LocalFileSystem)
        if self.local:
            self.root = os.path.abspath(os.path.expanduser(self.root))

    def path(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.root, name))

    def list(self, folder: str = "") -> list[str]:
        with self._access():
            try:
                paths = self._files.ls(self.path(folder), detail=False)
            except (FileNotFoundError, NotADirectoryError):
                return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def read(self, name: str) -> bytes:
        with self._access():
            return bytes(self._files.cat_file(self.path(name)))

    def write(self, name: str, data: bytes | memoryview) -> None:
        """The file is not durable before `sync`."""
        with self._access():
            if self.local:
                os.makedirs(os.path.dirname(self.path(name)), exist_ok=True)
            self._files.pipe_file(self.path(name), data if self.local else bytes(data))

    def sync(self, name: str) -> None:
        if self.local:
            descriptor = os.open(self.path(name), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def commit(self, name: str, data: bytes) -> None:
        """Write a file that appears whole or not at all, and that is durable with the folders above it."""
        if not self.local:
            self.write(name, data)
            return
        self.write(f"{name}.tmp", data)
        self.sync(f"{name}.tmp")
        os.replace(self.path(f"{name}.tmp"), self.path(name))
        while name:
            name = posixpath.dirname(name)
            self.sync(name)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._access():
            self._files.rm_file(self.path(name))

    def remove_if_empty(self, folder: str) -> None:
        if self.local:
            with contextlib.suppress(OSError):
                os.rmdir(self.path(folder))

    @contextlib.contextmanager
    def _access(self) -> Iterator[Any]:
        self._files.invalidate_cache()  # Other ranks write here too.
        try:
            yield
        except OSError:
            raise
        except Exception as error:  # Each store's client has errors of its own.
            raise OSError(first_line(error)) from error
