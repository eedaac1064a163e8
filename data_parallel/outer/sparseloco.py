"""SparseLoCo (Sarfi et al., 2025): DiLoCo with top-k compression, where error feedback replaces the outer momentum.

Every H inner steps:

    Δ = x₀ − θ + r                     the pseudo-gradient, from the snapshot x₀, plus what earlier syncs did not send
    ŝ = compress(mean(compress(Δ)))    aggregation, with error feedback; see aggregation.py
    θ = θ + ηŝ                         the outer step
    r = β(Δ − compress(Δ))
    x = (x − x₀) + θ

    x   local_weights        η   step.lr (--outer-lr)      H   --sync-steps
    θ   global_weights       β   settings.error_decay      ŝ   step.mean
    r   state[RESIDUAL]

The paper all-gathers the compressed Δ, which grows with the workers. Here the mean is compressed again instead.
"""

import torch

from highball.data_parallel.outer.aggregation import OuterStep
from highball.data_parallel.outer.outer_sync import OuterState, OuterSync, StateKind
from highball.data_parallel.outer.settings import SyncSettings
from highball.data_parallel.outer.vectors import Difference, Vector

RESIDUAL = "residual"
_STEPS_AND_DENSITY = [(5, 1.0), (10, 1.0), (10, 1 / 16), (25, 1 / 16), (50, 1 / 16), (100, 1 / 16), (200, 1 / 16)]


class SparseLoCo(OuterSync):
    link_candidates = tuple({"sync_steps": steps, "topk_ratio": density} for steps, density in _STEPS_AND_DENSITY)

    @classmethod
    def state_kinds(cls, settings: SyncSettings) -> list[StateKind]:
        return [StateKind(RESIDUAL, is_global=False)]

    def pseudo_gradient(self, snapshot: Vector) -> Difference:
        residual = self.state[RESIDUAL]
        return Difference(snapshot, {segment: self.global_weights[segment] - residual[segment] for segment in snapshot})

    @staticmethod
    def outer_step(step: OuterStep, global_weights: Vector, state: OuterState) -> None:
        step.mean.add_to(global_weights, alpha=step.lr)

    def update_local_weights(self, snapshot: Vector, compression_error: Vector) -> None:
        for segment in snapshot:
            torch.mul(compression_error[segment], self.settings.error_decay, out=self.state[RESIDUAL][segment])
        super().update_local_weights(snapshot, compression_error)
