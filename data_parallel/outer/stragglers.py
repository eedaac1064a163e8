"""--uneven-steps: the fastest worker takes every inner step, and a straggler skips those that it has no time for."""

import statistics
import time
from collections import deque
from collections.abc import Sequence

import torch

from highball.comm.transport.group import Group
from highball.data_parallel.outer.aggregation import SyncStats

_ALIKE = 0.9  # A worker this close to the fastest skips nothing: the difference is mostly noise.


class StragglerPacer:
    def __init__(self, groups: Sequence[Group]) -> None:
        """`groups` together connect all the ranks of this worker."""
        self.total_speed = 0.0  # Of all workers, the fastest being 1.
        self._groups = groups
        self._recent_seconds: deque[float] = deque(maxlen=9)
        self._step_began = 0.0
        self._reported_seconds = 0.0
        self._share = 1.0  # Of the steps that this worker takes.
        self._credit = 0.0

    def takes_next_step(self) -> bool:
        self._step_began = time.perf_counter()
        self._credit += self._share
        takes = self._credit >= 0.5
        if takes:
            self._credit -= 1
        return takes

    def step_ended(self) -> None:
        self._recent_seconds.append(time.perf_counter() - self._step_began)

    def seconds_per_step(self) -> float:
        """It is averaged over the worker's ranks, so that they skip the same steps."""
        seconds = torch.tensor([statistics.median(self._recent_seconds or [0])], dtype=torch.float64)
        for group in self._groups:
            group.all_reduce(seconds.div_(group.size)).wait()
        self._reported_seconds = float(seconds.float())
        return self._reported_seconds

    def adjust(self, all_workers: SyncStats) -> None:
        known = self._reported_seconds and all_workers.seconds
        share = all_workers.seconds / self._reported_seconds if known else 1.0
        self._share = share if share < _ALIKE else 1.0
        self.total_speed = all_workers.total_speed
