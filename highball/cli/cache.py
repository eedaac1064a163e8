"""`highball cache` lists what runs have left on this machine, and removes what no live process uses.

Beside the runs in sites/, a cache has finished-runs/, with the last status of each run whose end this machine has seen.
in-use/ has an empty file for each run and data set, on which its users hold a lock. exports/ has a link to the --output
of each export that is running or was killed, so that its draft can be removed.
"""

import json
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from highball.cli.drafts import abandoned_drafts
from highball.comm.rpc import sites_pb2 as pb
from highball.common.errors import HighballError, Stopped, UsageError
from highball.common.in_use import abandoned_folders, if_unused, marker_in_cache
from highball.common.logs import escape_control_characters
from highball.common.text import abbreviated_list, byte_size
from highball.sites.site.kept_run import kept_weights, read_description, was_exported
from highball.training.config.flags import Parser, build_config

# --cache-dir may be any folder, so only what has a name of this form is taken to be Highball's.
_ENTRY_NAME = re.compile(r"[0-9a-f]{16}(\.(\d+|draft|lock|lease))?")
_MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class _Item:
    """What is listed in one line, and removed together."""

    what: str
    paths: Sequence[Path]
    marker: Path | None = None  # That its users hold.
    consequence: str = ""  # Of removing it.
    is_only_copy: bool = False  # It has a finished model, which has not been exported here.

    def if_unused(self) -> AbstractContextManager[bool]:
        return if_unused(self.marker) if self.marker else nullcontext(True)


def main(arguments: Sequence[str], description: str) -> None:
    parser = Parser("highball cache", description)
    parser.add_argument("--clear", action="store_true", help="Remove what no running or paused process uses.")
    parser.add_settings({"cache_dir"})
    parsed = parser.parse(arguments)
    cache = build_config(parsed).cache_folder
    if parsed.cache_dir and not cache.is_dir():
        raise UsageError(f"--cache-dir is {cache}, but there is no such folder.")
    try:
        items = [*_runs(cache), *_data_sets(cache), *_leftovers(cache)]
        if not items:
            print(f"The cache in {cache} is empty.")
        elif parsed.clear:
            _clear(items)
        else:
            _list(items, cache)
    except OSError as error:
        raise HighballError(
            f"Cannot lock, read or remove {error.filename or cache}: {error.strerror}. Run this as the cache's owner. "
            "On a file system without locks, stop Highball and remove the folder yourself."
        ) from None


def _list(items: Sequence[_Item], cache: Path) -> None:
    total = 0
    unused = 0
    for item in items:
        with item.if_unused() as is_unused:
            size = _size_of(item)
        total += size
        unused += size if is_unused else 0
        note = "  (in use)"
        if is_unused:
            note = "  (not exported)" if item.is_only_copy else ""
        _print_line(size, f"{_last_written(item)}  {item.what}{note}")
    print(
        f"\n{byte_size(total)} in all, with the cache in {cache}. `highball cache --clear` frees {byte_size(unused)}."
    )
    print("Hub models are in the Hugging Face cache, which `hf cache` manages.")


def _clear(items: Sequence[_Item]) -> None:
    freed = 0
    for item in items:
        with item.if_unused() as is_unused:
            size = _size_of(item)
            if not is_unused:
                _print_line(size, f"Kept, as it is in use: {item.what}.")
            elif item.is_only_copy and not _confirm(item):
                _print_line(size, f"Kept: {item.what}.")
            else:
                for path in item.paths:
                    _remove(path)
                freed += size
                _print_line(size, f"Removed: {item.what}. {item.consequence}".rstrip())
    print(f"\nThis has freed {byte_size(freed)}.")


def _confirm(item: _Item) -> bool:
    """A script cannot be asked, so it is only told afterwards."""
    if not sys.stdin.isatty():
        return True
    print(escape_control_characters(f"The {item.what} has not been exported here. `highball export INVITE` does that."))
    try:
        return input("Remove this machine's only copy of it? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        raise Stopped("Stopped without an answer.") from None


def _runs(cache: Path) -> Iterator[_Item]:
    for folder in _entries(cache / "sites"):
        description = read_description(folder)
        kept = next(iter(kept_weights(folder)), None)
        what = f"run {folder.name}"
        consequence = "A site that joins it again downloads the model again."
        is_finished = bool(kept and kept.place.progress.finished)
        is_only_copy = False
        if description:
            what += _model_and_data(description)
        if description and kept:
            progress = kept.place.progress
            is_whole = len(kept.files) >= len(description.run.segments)
            part = "" if is_whole else "a part of "
            if is_finished:
                what += f", with {part}the finished model of step {progress.step:,}"
                is_only_copy = not was_exported(folder, kept.place)
                consequence = "That was this machine's only copy of it. Its host has another." if is_only_copy else ""
            else:
                what += f", with {part}the model at step {progress.step:,} of {progress.total_steps:,}"
                consequence += " Its optimizer starts afresh, and `highball export` needs the host."
        paths = [folder]
        if not is_finished and any(folder.glob("position-*.json")):
            # These have a few bytes. Without them, the run would train on the site's own data a second time.
            paths = [path for path in folder.iterdir() if not path.name.startswith(("position-", "machine"))]
            consequence += " Its place in this machine's own data is kept."
        if paths:
            yield _Item(what, paths, marker_in_cache(folder), consequence, is_only_copy)
    if statuses := _entries(cache / "finished-runs"):
        yield _Item("the last status of finished runs", statuses, None, "`highball status` cannot show them any more.")


def _model_and_data(description: pb.Description) -> str:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        settings = json.loads(description.model.state)["settings"]
        names = [PurePosixPath(settings["model_name"] or "").name, settings["task_name"] or ""]
        shown = [" ".join(name[:_MAX_NAME_LENGTH].split()) for name in names if name]
        return f" ({' on '.join(shown)})"
    return ""


def _data_sets(cache: Path) -> Iterator[_Item]:
    entries = _entries(cache / "tokens")
    for key in dict.fromkeys(entry.stem for entry in entries):
        paths = [entry for entry in entries if entry.stem == key]
        what = "tokens that were never completed"
        for path in paths:
            with suppress(OSError, ValueError, KeyError, TypeError):
                files = json.loads((path / "meta.json").read_bytes())["files"]
                what = f"tokens of {abbreviated_list([file[0] for file in files], 2)}"
        yield _Item(what, paths, marker_in_cache(paths[0]), "The next run tokenizes its data again.")
    for folder in _entries(cache / "downloads"):
        names = [path.name for path in folder.glob("[!.]*")] or ["a file that never arrived"]
        yield _Item(f"download of {names[0]}", [folder], marker_in_cache(folder), "The next run downloads it again.")


def _leftovers(cache: Path) -> Iterator[_Item]:
    for folder in abandoned_folders():
        yield _Item(f"temporary folder {folder} of a killed process", [folder])
    for folder in abandoned_drafts(cache):
        yield _Item(f"draft {folder} of a killed export", [folder])


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _ENTRY_NAME.fullmatch(path.name) and not path.is_symlink())


def _files_of(item: _Item) -> Iterator[Path]:
    for path in item.paths:
        yield from path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]


def _size_of(item: _Item) -> int:
    size = 0
    for path in _files_of(item):
        with suppress(FileNotFoundError):  # A live process may have removed it.
            size += 0 if path.is_dir() else path.lstat().st_size
    return size


def _last_written(item: _Item) -> str:
    newest = 0.0
    for path in (*item.paths, *_files_of(item)):
        with suppress(FileNotFoundError):
            newest = max(newest, path.lstat().st_mtime)
    return time.strftime("%Y-%m-%d", time.localtime(newest))


def _remove(path: Path) -> None:
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _print_line(size: int, text: str) -> None:
    print(escape_control_characters(f"{byte_size(size):>8}  {text}"))
