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


SCHEDULES: dict[str, Schedule] = {"gpipe": gpipe}
