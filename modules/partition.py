"""Decides which blocks go to which pipeline stage. A cut is the list of the stages' block counts, such as [5, 7]."""

import functools
import itertools
from collections.abc import Callable, Sequence

from highball.common.errors import UsageError
from highball.modules.config import ModelConfig


def balanced(block_costs: Sequence[float], head_cost: float, stages: int) -> list[int]:
    """Return the best cut for stages that are all alike."""
    totals = [0.0, *itertools.accumulate(block_costs)]

    def cost(stage: int, first: int, stop: int) -> float:
        return totals[stop] - totals[first] + (head_cost if stage == stages - 1 else 0)

    return cheapest_cut(len(block_costs), stages, cost)[1]


def cheapest_cut(depth: int, stages: int, cost: Callable[[int, int, int], float]) -> tuple[float, list[int]]:
    """Return the cut whose slowest stage is fastest, and among those the most even, after that stage's cost.

    `cost` is given a stage, its first block, and the block after its last. Every stage gets a block.
    """

    @functools.cache
    def best(stage: int, first: int) -> tuple[tuple[float, ...], tuple[int, ...]]:
        """Return the stages' costs, largest first, and the best cut of the blocks from `first` on."""
        if stage == stages - 1:
            return (cost(stage, first, depth),), (depth - first,)
        options = []
        for stop in range(first + 1, depth - (stages - stage) + 2):
            costs, counts = best(stage + 1, stop)
            all_costs = tuple(sorted((cost(stage, first, stop), *costs), reverse=True))
            options.append((all_costs, (stop - first, *counts)))
        return min(options)

    costs, counts = best(0, 0)
    return costs[0], list(counts)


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
