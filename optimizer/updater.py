"""From gradients to new master weights: sum the tied ones, take the whole model's norm, then clip and step, or skip."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from highball.comm.group import Group
from highball.comm.topology import Groups
from highball.errors import HighballError
from highball.logs import ANY_RANK
from highball.optimizer.chunks import Piece, Shard
from highball.optimizer.config import OptimizerConfig
from highball.optimizer.loss_scale import LossScale
from highball.optimizer.rules import Rules
from highball.optimizer.schedule import rate_factor

log = logging.getLogger(__name__)

MAX_FAILURES = 10
_NORM_PIECE = 1 << 20  # An fp32 sum over many more elements than this loses digits.


@dataclass(frozen=True)
class Step:
    loss: float
    lr: float
    grad_norm: float
    loss_scale: float | None
    skipped: bool


class Updater:
    def __init__(
        self, config: OptimizerConfig, total_updates: int, scale: LossScale, groups: Groups, shards: Sequence[Shard]
    ) -> None:
        self.failures = 0  # Updates in a row that were not finite, and that a lower loss scale cannot mend.
        self.diverged = False  # The loss itself, and more than once.
        self._config, self._scale, self._groups, self._shards = config, scale, groups, shards
        self._schedule_length = config.total_scheduler_steps or total_updates
        self._rules = Rules(config, shards)
        self._steps_taken = 0

    def step(self, update: int, loss: Tensor, measured: Sequence[Shard], replicas: Group | None) -> Step:
        """`loss` is this rank's share of the update's loss, and `measured` its share of the gradient.

        The shares are summed over the stages, and over `replicas` if they take this step together. Every rank thus
        gets the same norm, bit for bit, and they all clip alike and skip alike.
        """
        for shard in self._shards:
            if shard.chunk.tied:
                self._groups.tied.all_reduce(shard.grad).wait()
        counted = [shard.grad for shard in measured if not (shard.chunk.tied and self._groups.tied.index)]
        norms = [torch.linalg.vector_norm(piece) for grad in counted for piece in grad.split(_NORM_PIECE)]
        totals = torch.stack([loss.double(), torch.stack([loss.new_zeros(()), *norms]).double().square().sum()])
        for group in (replicas, self._groups.pipeline):
            if group is not None:
                group.all_reduce(totals).wait()
        total_loss, squared_norm = totals.tolist()  # The only time in an update that the host waits for a GPU.

        scale, config = self._scale.value, self._config
        norm = math.sqrt(squared_norm) / scale
        factor = rate_factor(config.scheduler, update, config.warmup_steps, self._schedule_length)
        skipped = not (math.isfinite(norm) and math.isfinite(total_loss))
        if not skipped:
            excess = max(1.0, (norm + 1e-6) / config.clip_grad) if config.clip_grad else 1.0
            self._rules.step(factor, scale * excess)
            self._steps_taken += 1
            self._keep_tied()
        self._count_failure(skipped, total_loss, alone=replicas is None)
        self._scale.record(overflowed=skipped)
        return Step(total_loss, config.lr * factor, norm, scale if self._scale.enabled else None, skipped)

    def pieces(self, replica: int | None = None, copied: bool = False) -> list[Piece]:
        return [piece._replace(replica=replica, copied=copied) for piece in self._rules.pieces]

    def state(self) -> dict[str, Any]:
        return {"steps_taken": self._steps_taken, "loss_scale": self._scale.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._steps_taken = state["steps_taken"]
        self._rules.set_steps_taken(self._steps_taken)
        self._scale.restore(state["loss_scale"])

    def _keep_tied(self) -> None:
        tied = self._groups.tied
        for shard in self._shards if self._groups.unlike_ends else ():
            if shard.chunk.tied:
                (tied.receive(shard.master, 0) if tied.index else tied.send(shard.master, 1)).wait()

    def _count_failure(self, skipped: bool, loss: float, alone: bool) -> None:
        failed = skipped and not (self._scale.can_fall and math.isfinite(loss))
        self.failures = self.failures + 1 if failed else 0
        self.diverged = self.failures > 1 and not math.isfinite(loss)
        if self.failures == 1 and not self._groups.pipeline.index:
            log.warning(
                "An update was skipped, as its loss or gradient is NaN or infinite.", extra=ANY_RANK if alone else None
            )
        if self.failures >= MAX_FAILURES:
            what = "gradient" if math.isfinite(loss) else "loss"
            advice = ", a lower loss scale or --precision bf16" if self._scale.enabled else ""
            raise HighballError(
                f"The {what} has been NaN or infinite for {self.failures} updates in a row, so training stops. "
                f"No checkpoint was written or removed since. Try a lower --lr{advice}."
            )
