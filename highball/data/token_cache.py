"""Tokenizes local files once, into a memory-mapped cache.

An entry is a folder with three files. `tokens` holds the token ids. `skipped` holds one byte for each token, which is 1
if the token is outside the loss; it is empty for plain text. `meta.json` holds statistics and a digest. An entry is
named after everything that decides its content, and is renamed into place only once it is complete.
"""

import dataclasses
import hashlib
import json
import logging
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from highball.common.digests import digest_of_json
from highball.common.errors import HighballError, UsageError
from highball.common.text import byte_size
from highball.data.config import DataConfig
from highball.data.documents import Document
from highball.data.packing import DataStats, Packed, Packer, grouped
from highball.data.readers import read_documents
from highball.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

VERSION = 1  # Raise it when the same files would give other tokens.
_VERIFIED_BYTES = 1 << 27  # Larger entries are checked by size alone, to keep a second start quick.


@dataclass(frozen=True)
class CachedTokens:
    tokens: NDArray[Any]
    skipped: NDArray[np.bool_] | None
    stats: DataStats
    digest: str


def tokenized(name: str, files: Sequence[str], tokenizer: Tokenizer, config: DataConfig, cache: Path) -> CachedTokens:
    """Return the tokens of these files, from the cache if it has them. Ranks that share a cache tokenize only once."""
    stamps = _file_stamps(files)
    key = [VERSION, tokenizer.digest, config.text_field, config.text_documents, [stamp[0] for stamp in stamps]]
    for_any_length = cache / "tokens" / digest_of_json(key)
    # The packing of samples depends on the sequence length, while that of plain text does not.
    for_length = for_any_length.with_suffix(f".{config.seq_length}")
    try:
        for_any_length.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(for_any_length.with_suffix(".lock")):
            if cached := _open_entry(for_any_length, stamps) or _open_entry(for_length, stamps):
                return cached
            draft = for_any_length.with_suffix(".draft")
            try:
                stats = _write_entry(draft, name, files, stamps, tokenizer, config)
                if _file_stamps(files) != stamps:
                    raise UsageError(f"{name} changed while it was being read. Start again once it is complete.")
                entry = for_length if stats.samples else for_any_length
                shutil.rmtree(entry, ignore_errors=True)
                draft.rename(entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            if cached := _open_entry(entry, stamps):
                return cached
            raise OSError("it does not read back as it was written")
    except OSError as error:
        raise HighballError(f"Cannot write the token cache in {cache}: {error}. Set --cache-dir elsewhere.") from None


def _file_stamps(files: Sequence[str]) -> list[list[Any]]:
    """Return each file's path, size and times. The ctime reveals even an edit that restored the size and the mtime."""
    stats = [(os.path.realpath(file), os.stat(file)) for file in files]
    return [[path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for path, stat in stats]


def _open_entry(entry: Path, stamps: list[list[Any]]) -> CachedTokens | None:
    """Open a cache entry. Return None if it is absent, stale or damaged."""
    try:
        meta = json.loads((entry / "meta.json").read_bytes())
        stats = DataStats(**meta["tally"])
        tokens = np.memmap(entry / "tokens", meta["dtype"], "r")
        skipped = np.memmap(entry / "skipped", np.bool_, "r") if stats.samples else None
        lengths_match = len(tokens) == stats.tokens and (skipped is None or len(skipped) == stats.tokens)
        if meta["files"] != stamps or not lengths_match:
            return None
        if tokens.nbytes <= _VERIFIED_BYTES and _digest(entry) != meta["digest"]:
            return None
        return CachedTokens(tokens, skipped, stats, meta["digest"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _digest(entry: Path) -> str:
    digest = hashlib.sha256()
    for name in ("tokens", "skipped"):
        with open(entry / name, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()[:16]


def _write_entry(
    draft: Path, name: str, files: Sequence[str], stamps: list[list[Any]], tokenizer: Tokenizer, config: DataConfig
) -> DataStats:
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    dtype = "<u2" if tokenizer.size <= 1 << 16 else "<u4"
    packer = Packer(tokenizer, config.seq_length)
    with open(draft / "tokens", "wb") as tokens, open(draft / "skipped", "wb") as skipped:

        def append(packed: Packed) -> None:
            if packer.stats.samples:
                skipped.seek(tokens.tell() // np.dtype(dtype).itemsize)  # Any text before this becomes zeros.
                skipped.write((~packed.counted).tobytes())
            tokens.write(packed.tokens.astype(dtype).tobytes())

        for packed in packer.pack_all(grouped(_documents(name, files, config))):
            append(packed)
        append(packer.finish())
        if packer.stats.samples:
            skipped.truncate(packer.stats.tokens)
        _sync(tokens)
        _sync(skipped)
    if not packer.stats.counted:
        packer.stats.check_trainable(name, config.seq_length)
    with open(draft / "meta.json", "w") as meta:
        stats = dataclasses.asdict(packer.stats)
        json.dump({"version": VERSION, "files": stamps, "dtype": dtype, "tally": stats, "digest": _digest(draft)}, meta)
        _sync(meta)
    return packer.stats


def _sync(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _documents(name: str, files: Sequence[str], config: DataConfig) -> Iterator[Document]:
    """Yield the documents of all files, with a progress bar on a terminal."""
    total = sum(map(os.path.getsize, files))
    console = Console(file=sys.stderr)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    log.info("Tokenizing %s (%s).", name, byte_size(total))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Tokenizing", total=total)
        done = 0
        for file in files:
            try:
                with open(file, "rb") as raw:
                    for number, document in enumerate(read_documents(file, raw, config)):
                        if number % 64 == 0:
                            progress.update(task, completed=done + raw.tell())
                        yield document
            except OSError as error:
                raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
            done += os.path.getsize(file)
