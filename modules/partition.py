"""Decides which blocks go to which pipeline stage. A cut is the list of the stages' block counts, such as [5, 7]."""

import functools
import itertools
from collections.abc import Sequence

from highball.common.errors import UsageError
from highball.modules.config import ModelConfig


def balanced(block_costs: Sequence[float], head_cost: float, stages: int) -> list[int]:
    """Return the cut whose slowest stage is fastest, and among those the most even. Every stage gets a block."""
    totals = [0.0, *itertools.accumulate(block_costs)]
    depth = len(block_costs)

    @functools.cache
    def best(first: int, stages_left: int) -> tuple[tuple[float, ...], tuple[int, ...]]:
        """Return the stages' costs, largest first, and the best cut of the blocks from `first` on."""
        if stages_left == 1:
            return (totals[depth] - totals[first] + head_cost,), (depth - first,)
        options = []
        for stop in range(first + 1, depth - stages_left + 2):
            costs, counts = best(stop, stages_left - 1)
            own_cost = totals[stop] - totals[first]
            all_costs = tuple(sorted((own_cost, *costs), reverse=True))
            options.append((all_costs, (stop - first, *counts)))
        return min(options)

    return list(best(0, stages)[1])


def choose_cut(
    settings: ModelConfig, stages: int, block_costs: Sequence[float], head_cost: float, model_type: str
) -> list[int]:
    """Return the cut that the flags ask for, or else the balanced one.

    --num-layers is the depth of one stage, except for H3, where it is the depth of the whole model.
    """
    depth = len(block_costs)
    name = settings.model_name or "the model"
    if stages > depth:
        raise UsageError(f"--pipeline-group-size is {stages}, but {name} has only {depth} layers. Use fewer stages.")
    cut = balanced(block_costs, head_cost, stages)
    suggestion = f"Try --stage-layers {','.join(map(str, cut))}, or leave it out."
    if (per_stage := settings.num_layers) and model_type != "h3":
        last = depth - per_stage * (stages - 1)
        if not 0 < last <= per_stage or (stages == 1 and last != per_stage):
            raise UsageError(
                f"--num-layers {per_stage} on each of {stages} stages places {per_stage * stages} layers, "
                f"but {name} has {depth}. Correct it, or leave it out."
            )
        cut = [per_stage] * (stages - 1) + [last]
        if settings.layers_by_stage() not in (None, cut):
            raise UsageError(
                f"--stage-layers {settings.stage_layers} contradicts --num-layers {per_stage}. Leave one out."
            )
    if given := settings.layers_by_stage():
        flag = f"--stage-layers {settings.stage_layers}"
        if len(given) != stages:
            raise UsageError(f"{flag} names {len(given)} stages, but --pipeline-group-size is {stages}. {suggestion}")
        if min(given) < 1:
            raise UsageError(f"{flag} leaves a stage without layers. {suggestion}")
        if sum(given) != depth:
            raise UsageError(f"{flag} places {sum(given)} layers, but {name} has {depth}. {suggestion}")
        cut = given
    return cut
