"""--uneven-steps: the fastest worker sets the pace, and a straggler shrinks its batch in order to keep up.

A straggler that is too slow even for one sequence also skips the updates that it has no time for.
"""

import time
from collections.abc import Sequence

import torch

from highball.comm.transport.group import Group
from highball.data_parallel.outer.aggregation import SyncStats
from highball.data_parallel.outer.batch_pacer import BatchPacer

_ALIKE = 0.9  # A worker this close to the fastest skips nothing: the difference is mostly noise.


class StragglerPacer:
    def __init__(self, groups: Sequence[Group], full_batch: int) -> None:
        """`groups` together connect all the ranks of this worker. `full_batch` is its sequences in one update."""
        self.batch = BatchPacer(full_batch, replicas=1)
        self.total_speed = 0.0  # Of all workers, the fastest being 1.
        self._groups = groups
        self._step_began = 0.0
        self._agreed_seconds = 0.0  # Of an update at the current batch size.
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
        self.batch.note_update(time.perf_counter() - self._step_began)

    def seconds_per_full_batch(self) -> float:
        """It is averaged over the worker's ranks, so that they choose the same batch and skip the same steps."""
        seconds = torch.tensor([self.batch.update_seconds], dtype=torch.float64)
        for group in self._groups:
            group.all_reduce(seconds.div_(group.size)).wait()
        self._agreed_seconds = float(seconds.float())
        return self._agreed_seconds * self.batch.full / self.batch.sequences

    def adjust(self, all_workers: SyncStats) -> None:
        """Aim for the time of the fastest worker's update."""
        self.total_speed = all_workers.total_speed
        if not (self._agreed_seconds and all_workers.seconds):
            return
        was_smallest = self.batch.sequences == 1
        self.batch.update_seconds = self._agreed_seconds
        self.batch.aim_for(all_workers.seconds)
        share = all_workers.seconds / self._agreed_seconds
        self._share = share if was_smallest and share < _ALIKE else 1.0
