"""The metrics file: JSON Lines, flushed line by line."""

import itertools
import json
import logging
import math
from pathlib import Path
from typing import Any

from highball.common.errors import UsageError

log = logging.getLogger(__name__)


class MetricsFile:
    def __init__(self, name: str, resumed: bool) -> None:
        self._path = path = Path(name).expanduser()
        self._failing = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            used = path.is_file() and path.stat().st_size > 0
            if used and not resumed and not path.is_symlink():
                aside = next(free for n in itertools.count(1) if not (free := Path(f"{path}.{n}")).exists())
                path.rename(aside)
                log.info("An earlier run's metrics were moved to %s.", aside)
            self._file = path.open("ab", buffering=0)
            if used and path.stat().st_size:
                with path.open("rb") as old:
                    old.seek(-1, 2)
                    self._file.write(b"" if old.read() == b"\n" else b"\n")  # A kill may have cut the last line.
        except OSError as error:
            raise UsageError(f"Cannot write --metrics-file {name}: {error.strerror}.") from None

    def record(self, record: dict[str, Any]) -> None:
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        try:
            self._file.write(("\n" * self._failing + json.dumps(finite) + "\n").encode())
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("Cannot write to %s (%s). Training goes on without it.", self._path, error.strerror)
            self._failing = True

    def close(self, failed: bool) -> None:
        self._file.close()
