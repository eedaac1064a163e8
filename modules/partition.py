"""Which blocks go to which stage."""

import functools
import itertools
from collections.abc import Sequence

from highball.common.errors import UsageError
from highball.modules.config import ModelConfig


def balanced(block_costs: Sequence[float], head_cost: float, stages: int) -> list[int]:
    """The cut whose slowest stage is fastest, and among those the most even. Every stage gets a block."""
    totals = [0.0, *itertools.accumulate(block_costs)]
    depth = len(block_costs)

    @functools.cache
    def best(first: int, left: int) -> tuple[tuple[float, ...], tuple[int, ...]]:
        if left == 1:
            return (totals[depth] - totals[first] + head_cost,), (depth - first,)
        options = []
        for stop in range(first + 1, depth - left + 2):
            costs, counts = best(stop, left - 1)
            options.append(
                (tuple(sorted((totals[stop] - totals[first], *costs), reverse=True)), (stop - first, *counts))
            )
        return min(options)

    return list(best(0, stages)[1])


def choose_cut(
    settings: ModelConfig, stages: int, block_costs: Sequence[float], head_cost: float, model_type: str
) -> list[int]:
    """Blocks by stage. --num-layers is a stage's depth, but for H3, where it is the whole model's."""
    depth, name = len(block_costs), settings.model_name or "the model"
    if stages > depth:
        raise UsageError(f"--pipeline-group-size is {stages}, but {name} has only {depth} layers. Use fewer stages.")
    cut = balanced(block_costs, head_cost, stages)
    suggestion = f"Try --stage-layers {','.join(map(str, cut))}, or leave it out."
    if (each := settings.num_layers) and model_type != "h3":
        last = depth - each * (stages - 1)
        if not 0 < last <= each or (stages == 1 and last != each):
            raise UsageError(
                f"--num-layers {each} on each of {stages} stages places {each * stages} layers, "
                f"but {name} has {depth}. Correct it, or leave it out."
            )
        cut = [each] * (stages - 1) + [last]
        if settings.layers_by_stage() not in (None, cut):
            raise UsageError(f"--stage-layers {settings.stage_layers} contradicts --num-layers {each}. Leave one out.")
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
