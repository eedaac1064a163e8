"""CocktailSGD (Wang et al., ICML 2023): a heavily compressed sync after every inner step, hidden behind the next.

A sync starts when an inner step ends, and travels during the next forward and backward pass:

    c = compress(x − θ)          the pseudo-gradient: the local weights minus the global ones
    ŝ = compress(mean(c) + e)    aggregation, with error feedback e; see aggregation.py

It is applied when backward is done, just before the next inner step:

    x = x − c + ηŝ
    θ = θ + ηŝ

    x   local_weights      c   result.sent      η   step.lr (--outer-lr)
    θ   global_weights     ŝ   step.mean

With the paper's η = 1, a sync leaves mean(x) + e unchanged.
"""

from collections.abc import Sequence
from typing import Any

from highball.data_parallel.outer.aggregation import OuterStep, SyncResult
from highball.data_parallel.outer.outer_sync import OuterState, OuterSync
from highball.data_parallel.outer.settings import SyncSettings
from highball.data_parallel.outer.vectors import Segment, Vector

_BITS_DENSITY_AND_MASK = [
    (8, 1.0, 1.0),
    (4, 1.0, 1.0),
    (4, 0.5, 0.4),
    (4, 0.5, 0.2),
    (4, 0.2, 0.2),
    (4, 0.2, 0.1),
    (4, 0.1, 0.1),
    (3, 0.05, 0.1),
    (3, 0.02, 0.1),
]


class CocktailSGD(OuterSync):
    own_span_is_exact = False
    applies_before_step = True
    link_candidates = tuple(
        {"quant_bits": bits, "topk_ratio": density, "randomp_ratio": mask}
        for bits, density, mask in _BITS_DENSITY_AND_MASK
    )

    def take_snapshot(self, segments: Sequence[Segment]) -> Vector:
        """No copy is needed, since the local weights do not change before the sync is applied."""
        return self.local_weights

    @staticmethod
    def outer_step(step: OuterStep, global_weights: Vector, state: OuterState) -> None:
        step.mean.add_to(global_weights, alpha=step.lr)

    def apply(self, result: SyncResult, snapshot: Vector) -> None:
        """This touches only the few positions that were sent, and decodes the mean once for both x and θ."""
        if result.sent is None:
            super().apply(result, snapshot)
            return
        result.sent.add_to(self.local_weights, alpha=-1.0)
        result.step.mean.add_to(self.local_weights, self.global_weights, alpha=result.step.lr)

    @classmethod
    def settings_for_interval(cls, settings: SyncSettings) -> dict[str, Any]:
        return {}
