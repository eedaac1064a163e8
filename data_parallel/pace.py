"""--uneven-steps: the fastest replica takes every update, and each other the share that it has time for."""

import statistics
import time
from collections import deque

import torch

from highball.comm.transport.groups import Groups
from highball.data_parallel.messages import Tally

_ALIKE = 0.9  # A replica this close to the fastest sits nothing out: the difference is mostly noise.


class Pace:
    def __init__(self, groups: Groups) -> None:
        self.total = 0.0  # The replicas' speeds in sum, the fastest being 1.
        self._groups = groups
        self._recent: deque[float] = deque(maxlen=9)
        self._began = self._told = self._credit = 0.0
        self._share = 1.0

    def takes_next(self) -> bool:
        self._began = time.perf_counter()
        self._credit += self._share
        takes = self._credit >= 0.5
        self._credit -= takes
        return takes

    def stepped(self) -> None:
        self._recent.append(time.perf_counter() - self._began)

    def seconds(self) -> float:
        """Of an update. It is the same on all ranks of the replica, so they sit out together."""
        total = torch.tensor([statistics.median(self._recent or [0])], dtype=torch.float64)
        for group in (self._groups.tensor, self._groups.pipeline):
            group.all_reduce(total.div_(group.size)).wait()
        self._told = float(total.float())
        return self._told

    def heard(self, tally: Tally) -> None:
        share = tally.seconds / self._told if self._told and tally.seconds else 1.0
        self._share, self.total = share if share < _ALIKE else 1.0, tally.weight
