"""Resident memory, on Linux."""

import re
from pathlib import Path


def resident(field: str = "VmRSS") -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


class Peak:
    """`above_start` is the most that the process held inside the block, less what it held on entering."""

    def __enter__(self) -> "Peak":
        Path("/proc/self/clear_refs").write_text("5")
        self._start = resident()
        return self

    def __exit__(self, *_: object) -> None:
        self.above_start = resident("VmHWM") - self._start
