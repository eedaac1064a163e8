"""Schedules: what a stage does, in order, for one batch of micro-batches.

Receiving and sending only start a transfer. Forward and backward wait for the one they need. Between two neighbours,
the transfers of both come in the same order, which NCCL needs.
"""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple


class Do(Enum):
    RECEIVE_ACTIVATION = "receive activation"
    FORWARD = "forward"
    SEND_ACTIVATION = "send activation"
    RECEIVE_GRADIENT = "receive gradient"
    BACKWARD = "backward"
    SEND_GRADIENT = "send gradient"
    WEIGHT_GRADIENT = "weight gradient"  # Where a schedule has this, its backward leaves that part out.


class Action(NamedTuple):
    do: Do
    micro_batch: int


Schedule = Callable[[int, int, int], list[Action]]


def gpipe(stages: int, stage: int, micro_batches: int) -> list[Action]:
    """All forwards, then all backwards:

    stage 0   F0 F1 F2 .. .. B0 B1 B2
    stage 1   .. F0 F1 F2 B0 B1 B2 ..

    A lone stage has no neighbour to keep busy, so it frees each micro-batch's activations at once.
    """
    if stages == 1:
        return _each(micro_batches, Do.FORWARD, Do.BACKWARD)
    backwards = _each(micro_batches, Do.RECEIVE_GRADIENT) + _each(micro_batches, Do.BACKWARD, Do.SEND_GRADIENT)
    return forward_only(stages, stage, micro_batches) + _possible(backwards, stages, stage)


def one_f_one_b(stages: int, stage: int, micro_batches: int) -> list[Action]:
    """Each backward as early as it can be, so a stage holds at most `stages − stage` micro-batches' activations:

    stage 0   F0 F1 .. B0 F2 B1 .. B2
    stage 1   .. F0 B0 F1 B1 F2 B2 ..
    """
    ahead = stages - 1 - stage
    actions = _each(min(ahead + 1, micro_batches), Do.RECEIVE_ACTIVATION)
    for number in range(-ahead, micro_batches):
        slots = [(Do.FORWARD, number + ahead), (Do.SEND_ACTIVATION, number + ahead)]
        if number >= 0:
            slots.append((Do.RECEIVE_ACTIVATION, number + ahead + 1))
        slots += [(Do.RECEIVE_GRADIENT, number), (Do.BACKWARD, number), (Do.SEND_GRADIENT, number)]
        actions += [Action(do, micro_batch) for do, micro_batch in slots if 0 <= micro_batch < micro_batches]
    return _possible(actions, stages, stage)


def zero_bubble(stages: int, stage: int, micro_batches: int) -> list[Action]:
    """ZB-H1 (Qi et al., 2024): 1F1B whose backward finds only what the stage before waits for. The weights' gradients
    follow, `stage` micro-batches late, and fill the gaps:

    stage 0   F0 F1 .. B0 W0 F2 B1 W1 B2 W2
    stage 1   .. F0 B0 F1 B1 W0 F2 B2 W1 W2
    """
    if stages == 1:
        return gpipe(stages, stage, micro_batches)
    actions = []
    for action in one_f_one_b(stages, stage, micro_batches):
        actions.append(action)
        if action.do is (Do.SEND_GRADIENT if stage else Do.BACKWARD) and action.micro_batch >= stage:
            actions.append(Action(Do.WEIGHT_GRADIENT, action.micro_batch - stage))
    return actions + _each(micro_batches, Do.WEIGHT_GRADIENT)[max(0, micro_batches - stage) :]


def forward_only(stages: int, stage: int, micro_batches: int) -> list[Action]:
    forwards = _each(micro_batches, Do.RECEIVE_ACTIVATION) + _each(micro_batches, Do.FORWARD, Do.SEND_ACTIVATION)
    return _possible(forwards, stages, stage)


def _each(micro_batches: int, *dos: Do) -> list[Action]:
    return [Action(do, micro_batch) for micro_batch in range(micro_batches) for do in dos]


def _possible(actions: list[Action], stages: int, stage: int) -> list[Action]:
    """Without the transfers to and from neighbours that this stage does not have."""
    missing = {Do.RECEIVE_ACTIVATION, Do.SEND_GRADIENT} if stage == 0 else set()
    missing |= {Do.SEND_ACTIVATION, Do.RECEIVE_GRADIENT} if stage == stages - 1 else set()
    return [action for action in actions if action.do not in missing]


SCHEDULES: dict[str, Schedule] = {"gpipe": gpipe, "1f1b": one_f_one_b, "zero_bubble": zero_bubble}
