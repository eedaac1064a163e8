"""From the text of --task-name to sources: local files by split, or Hub data sets."""

import glob
import logging
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from highball.common.errors import UsageError
from highball.common.text import counted, some_of
from highball.data.readers import COMPRESSED_SUFFIXES, KNOWN_SUFFIXES, format_of

log = logging.getLogger(__name__)

# CocktailSGD's task names: what each stands for, and why if that is not what CocktailSGD read.
TASKS = {
    "pile": ("monology/pile-uncopyrighted", "the Pile's hosts are gone, and this copy lacks its copyrighted parts"),
    "rp_sample": ("ZengXiangyu/RedPajama-Data-1T-Sample", "the original is gone, and this is a third party's copy"),
    "p3": ("Muennighoff/P3", None),
    "p3_dehelm": ("togethercomputer/RedPajama-Instruct-Data#data/P3_decontaminated.jsonl.zst", None),
    "ni": ("./natural-instructions", None),
    "ni_dehelm": ("./natural-instructions-dehelm", None),
    "cot": ("./data/mmlu-cot.json", None),
}
_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test"}
_SPLIT_WORDS |= dict.fromkeys(("valid", "validation", "val", "dev", "eval"), "validation")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE)


@dataclass(frozen=True)
class Local:
    name: str
    weight: float
    train: tuple[str, ...]
    validation: tuple[str, ...] = ()
    test: tuple[str, ...] = ()


@dataclass(frozen=True)
class Hub:
    name: str
    weight: float
    repository: str
    config: str | None
    split: str | None


def locate(flag: str, text: str) -> list[Local | Hub]:
    """Commas and colons may be part of a path: the longest reading that names something on disk wins."""
    parts, sources = text.split(","), []
    while parts:
        readings = [
            (length, *reading) for length in range(len(parts), 0, -1) for reading in _readings(",".join(parts[:length]))
        ]
        length, name, weight = next((reading for reading in readings if _matches(reading[1])), readings[-1])
        if not name or not (math.isfinite(weight) and weight > 0):
            raise UsageError(
                f"{flag} has {','.join(parts[:length])!r}, "
                "but each part must be SOURCE or SOURCE:WEIGHT, with a weight above 0."
            )
        sources.append(_source(flag, name, weight))
        parts = parts[length:]
    return sources


def _readings(text: str) -> list[tuple[str, float]]:
    readings = [(text, 1.0), (text.strip(), 1.0)]
    name, colon, weight = text.rpartition(":")
    try:
        return [*readings, (name.strip(), float(weight))] if colon else readings
    except ValueError:
        return readings


def _matches(name: str) -> list[str]:
    path = os.path.expanduser(name)
    return [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True), key=_natural_order)


def _natural_order(path: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path)] + [path]


def _source(flag: str, name: str, weight: float) -> Local | Hub:
    target = name
    if name in TASKS and not _matches(name):
        target, reason = TASKS[name]
        log.info("%s is read from %s%s.", name, target, f": {reason}" if reason else "")
    if matches := _matches(target):
        return _local(flag, name, weight, matches)
    hub = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@([^#]+))?(?:#(.+))?", target)
    if not hub or format_of(hub[1]) or os.path.isdir(os.path.dirname(hub[1])):
        raise UsageError(f"{flag} names {target}, but no such file or folder exists.")
    return Hub(name, weight, hub[1], hub[2], hub[3])


def _local(flag: str, name: str, weight: float, matches: list[str]) -> Local:
    if len(matches) == 1 and os.path.isfile(matches[0]):
        return Local(name, weight, (matches[0],))
    if len(matches) == 1 and not os.path.isdir(matches[0]):
        raise UsageError(f"{flag} names {name}, which is a pipe or a device. Save the data to a file first.")
    if len(matches) == 1 and any(Path(matches[0]).glob("tasks/task*.json")):
        return _natural_instructions(name, weight, Path(matches[0]))
    found = list(
        dict.fromkeys(file for match in matches for file in (_walk(match) if os.path.isdir(match) else [match]))
    )
    files = [file for file in found if format_of(file) and not _NOT_DATA.fullmatch(os.path.basename(file))]
    if not files:
        raise UsageError(f"{flag} names {name}, but no data file is there. Names must end in one of: {KNOWN_SUFFIXES}.")
    if others := sorted(set(found) - set(files)):
        log.info("In %s, these are not read as data: %s.", name, some_of(map(os.path.basename, others)))
    root = os.path.commonpath(files)
    splits = {file: _split_of(os.path.relpath(file, root), loosely=True) for file in files}
    if "train" not in splits.values():  # Then blood-test.txt is no split, but test.jsonl still is.
        splits = {file: _split_of(os.path.relpath(file, root), loosely=False) for file in files}
    train = tuple(file for file in files if splits[file] in ("train", None))
    if not train:
        return Local(name, weight, tuple(files))
    if len(train) < len(files):
        held = [os.path.relpath(file, root) for file in files if file not in train]
        log.info("%s trains on %s, and not on %s.", name, counted(len(train), "file"), some_of(held))
    validation, test = (tuple(file for file in files if splits[file] == split) for split in ("validation", "test"))
    return Local(name, weight, train, validation, test)


def _walk(folder: str) -> list[str]:
    """Without hidden files, or the leftovers of archives and office programs."""
    paths = glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)
    files = [path for path in paths if not os.path.isdir(path) and not re.search(r"/(__MACOSX/|~\$)", path)]
    return sorted(files, key=_natural_order)


def _split_of(relative_path: str, loosely: bool) -> str | None:
    """From the file's name, or else its nearest folder's. Loosely, the word need only end or begin the name."""
    for part in reversed(Path(relative_path.lower()).parts):
        stem = part.rsplit(".", 2 if Path(part).suffix in COMPRESSED_SUFFIXES else 1)[0]
        words = [word for word in re.findall("[a-z]+", stem) if word != "of"]
        if loosely or len(words) == 1:
            for word in words[-1:] + words[:1]:
                if word in _SPLIT_WORDS:
                    return _SPLIT_WORDS[word]
    return None


def _natural_instructions(name: str, weight: float, folder: Path) -> Local:
    def listed(split: str) -> tuple[str, ...]:
        listing = folder / "splits" / "default" / f"{split}_tasks.txt"
        tasks = set(listing.read_text("utf-8-sig").split()) if listing.exists() else set()
        return tuple(file for file in files if Path(file).stem in tasks)

    files = sorted(map(str, folder.glob("tasks/task*.json")), key=_natural_order)
    return Local(name, weight, listed("train") or tuple(files), listed("test") if listed("train") else ())
