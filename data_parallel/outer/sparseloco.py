"""SparseLoCo (Sarfi et al., 2025): error feedback takes the place of outer momentum.

After H local updates, with the replica's residual r and the owner's error e:

    c = compress(x₀ − g + r),    r = β(x₀ − g + r − c)
    ŝ = compress(mean(c) + e),   e = β(mean(c) + e − ŝ)
    g += ηŝ,   x₀ → g

The paper all-gathers c, which grows with the replicas; here owners compress the mean again.
"""

import torch

from highball.data_parallel.mode import RESIDUAL
from highball.data_parallel.outer.peer_aggregator import Sync, Vector
from highball.data_parallel.outer.schedule import Rounds
from highball.optimizer.stateful import TensorShard


class SparseLoCo(Rounds):
    r: Vector = {}  # noqa: RUF012

    def _difference(self) -> tuple[Vector, Vector]:
        return self.x0, {chunk: self.g[chunk] - self.r[chunk] for chunk in self.x0}

    def _successor(self, sync: Sync, lost: Vector) -> Vector:
        sync.add_merged(self.rule.outer_rate(len(sync.merged)), self.g)
        for chunk, rest in lost.items():
            torch.mul(rest, self.rule.error_decay, out=self.r[chunk])
        return {chunk: self.g[chunk] for chunk in lost}

    def _part_ways(self) -> None:
        super()._part_ways()
        self.r = {chunk: torch.zeros_like(g) for chunk, g in self.g.items()}

    def tensor_shards(self) -> list[TensorShard]:
        return super().tensor_shards() + self._own(RESIDUAL, self.r if self.g else {})
