"""DiLoCo (Douillard et al., 2023), streamed (2025); and local SGD, which is its plainest case.

After H local updates, for each fragment in turn:

    c = compress(x₀ − g)
    ŝ = compress(mean(c) + e),   e = β(mean(c) + e − ŝ)
    m = μm + ŝ,   g += η(ŝ + μm)
    x₀ → g + β(x₀ − g_before − c)

So what compression lost stays in the replica's weights, where training goes on refining it, and fades by β. `local` has
no compression, η = 1 and μ = 0, which leaves g = mean(x₀).
"""

import torch

from highball.data_parallel.mode import OUTER_MOMENTUM, copies
from highball.data_parallel.outer.peer_aggregator import Sync, Vector
from highball.data_parallel.outer.schedule import Rounds
from highball.optimizer.stateful import TensorShard


class DiLoCo(Rounds):
    _momentum: Vector = {}  # noqa: RUF012

    @property
    def m(self) -> Vector:
        """It is made on first use, since --link-mbit may turn the momentum on after a resume."""
        if not self._momentum and self.rule.outer_momentum:
            self._momentum = {chunk: torch.zeros_like(g) for chunk, g in self.g.items()}
        return self._momentum

    def _successor(self, sync: Sync, lost: Vector) -> Vector:
        eta = self.rule.outer_rate(len(sync.merged))
        mu = self.rule.outer_momentum
        beta = self.rule.error_decay
        sync.add_merged(eta, self.g)
        if mu:
            for chunk in lost:
                self.m[chunk].mul_(mu)
            sync.add_merged(1.0, self.m)
            for chunk in lost:
                self.g[chunk].add_(self.m[chunk] * (eta * mu))  # Not fused, so that every device rounds alike.
        return {chunk: rest.mul_(beta).add_(self.g[chunk]) for chunk, rest in lost.items()}

    def _part_ways(self) -> None:
        super()._part_ways()
        self._momentum = {}

    def tensor_shards(self) -> list[TensorShard]:
        return super().tensor_shards() + copies(OUTER_MOMENTUM, self.m if self.g and self.rule.outer_momentum else {})
