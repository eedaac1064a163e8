import itertools
from functools import partial

import pytest

from highball.pipeline_parallel.schedules import SCHEDULES, ActionKind, forward_only, gpipe, one_f_one_b

SHAPES = list(itertools.product([1, 2, 3, 5], [1, 2, 7]))


def test_a_single_stage_runs_each_backward_after_its_forward():
    assert gpipe(1, 0, 3) == [(kind, index) for index in range(3) for kind in (ActionKind.FORWARD, ActionKind.BACKWARD)]


@pytest.mark.parametrize(("stages", "micro_batches"), SHAPES)
@pytest.mark.parametrize(
    "schedule", [*SCHEDULES.values(), forward_only, *(partial(one_f_one_b, lead=n) for n in (2, 9))]
)
def test_neighbours_start_their_transfers_in_the_same_order(schedule, stages, micro_batches):
    matching = {
        ActionKind.SEND_ACTIVATION: ActionKind.RECEIVE_ACTIVATION,
        ActionKind.RECEIVE_GRADIENT: ActionKind.SEND_GRADIENT,
    }
    lists = [schedule(stages, stage, micro_batches) for stage in range(stages)]
    for earlier, later in itertools.pairwise(lists):
        outgoing = [(matching[kind], index) for kind, index in earlier if kind in matching]
        assert outgoing == [(kind, index) for kind, index in later if kind in matching.values()]
        assert len(outgoing) == micro_batches * (1 if schedule is forward_only else 2)


@pytest.mark.parametrize(("stages", "micro_batches"), SHAPES)
def test_gpipe_posts_every_receive_before_it_computes(stages, micro_batches):
    for stage in range(stages):
        kinds = [kind for kind, _ in gpipe(stages, stage, micro_batches)]
        assert kinds.count(ActionKind.FORWARD) == kinds.count(ActionKind.BACKWARD) == micro_batches
        assert ActionKind.RECEIVE_ACTIVATION not in kinds[kinds.index(ActionKind.FORWARD) :]
        assert ActionKind.RECEIVE_GRADIENT not in kinds[kinds.index(ActionKind.BACKWARD) :]


@pytest.mark.parametrize(("stages", "micro_batches"), SHAPES)
def test_1f1b_holds_no_more_micro_batches_than_there_are_stages(stages, micro_batches):
    for stage in range(stages):
        kinds = [kind for kind, _ in SCHEDULES["1f1b"](stages, stage, micro_batches)]
        arrives = ActionKind.RECEIVE_ACTIVATION if stage else ActionKind.FORWARD
        assert max(itertools.accumulate((kind is arrives) - (kind is ActionKind.BACKWARD) for kind in kinds)) <= stages


@pytest.mark.parametrize(("stages", "micro_batches"), [shape for shape in SHAPES if shape[0] > 1])
def test_zero_bubble_takes_each_weight_gradient_once_after_its_backward(stages, micro_batches):
    for stage in range(stages):
        actions = SCHEDULES["zero_bubble"](stages, stage, micro_batches)
        assert [index for kind, index in actions if kind is ActionKind.WEIGHT_GRADIENT] == list(range(micro_batches))
        for index in range(micro_batches):
            assert actions.index((ActionKind.BACKWARD, index)) < actions.index((ActionKind.WEIGHT_GRADIENT, index))
