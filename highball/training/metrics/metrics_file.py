"""Writes --metrics-file as JSON Lines, one unbuffered line for each record."""

import itertools
import json
import logging
import math
import os
from pathlib import Path
from typing import Any

from highball.common.errors import UsageError

log = logging.getLogger(__name__)


def _finite_or_none(value: Any) -> Any:
    """Replace NaN and infinity, which JSON cannot represent."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsFile:
    """A resumed run appends to the file. A new run first moves an existing file aside."""

    def __init__(self, name: str, resumed: bool) -> None:
        self._path = path = Path(name).expanduser()
        self._failing = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            has_content = path.is_file() and path.stat().st_size > 0
            if has_content and not resumed and not path.is_symlink():
                candidates = (Path(f"{path}.{number}") for number in itertools.count(1))
                aside = next(candidate for candidate in candidates if not candidate.exists())
                path.rename(aside)
                log.info("An earlier run's metrics were moved to %s.", aside)
            self._file = path.open("ab", buffering=0)
            if has_content and path.stat().st_size:
                with path.open("rb") as old:
                    old.seek(-1, os.SEEK_END)
                    if old.read() != b"\n":  # The process was killed in the middle of a line.
                        self._file.write(b"\n")
        except OSError as error:
            raise UsageError(f"Cannot write --metrics-file {name}: {error.strerror}.") from None

    def record(self, record: dict[str, Any]) -> None:
        line = json.dumps({key: _finite_or_none(value) for key, value in record.items()}) + "\n"
        if self._failing:
            line = "\n" + line  # The failed write may have left half a line.
        try:
            self._file.write(line.encode())
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("Cannot write to %s (%s). Training goes on without it.", self._path, error.strerror)
            self._failing = True

    def close(self, failed: bool) -> None:
        self._file.close()
