"""Pipeline schedules. A schedule is a function that lists, in order, what one stage does with a batch of micro-batches.

A receive or a send only starts a transfer. A forward or backward pass waits for the transfer that it needs. Two
neighbouring stages must start the transfers between them in the same order, because NCCL matches them by order.

In the diagrams, time runs to the right. F1, B1 and W1 are the forward pass, the backward pass and the weight gradients
of micro-batch 1, and `..` is idle time.
"""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple


class ActionKind(Enum):
    """The kinds of action."""

    RECEIVE_ACTIVATION = "receive activation"
    FORWARD = "forward"
    SEND_ACTIVATION = "send activation"
    RECEIVE_GRADIENT = "receive gradient"
    BACKWARD = "backward"
    SEND_GRADIENT = "send gradient"
    WEIGHT_GRADIENT = "weight gradient"  # If a schedule has this, BACKWARD leaves out the linear layers' weights.


class Action(NamedTuple):
    kind: ActionKind
    micro_batch: int


# Its arguments are the number of stages, this stage's index and the number of micro-batches.
Schedule = Callable[[int, int, int], list[Action]]


def gpipe(stages: int, stage: int, micro_batches: int) -> list[Action]:
    """GPipe (Huang et al., 2019) runs all the forward passes, and then all the backward passes:

    stage 0   F0 F1 F2 .. .. B0 B1 B2
    stage 1   .. F0 F1 F2 B0 B1 B2 ..

    A single stage has no neighbour to keep busy, so it runs each backward pass at once, which frees the activations.
    """
    if stages == 1:
        return _for_each(micro_batches, ActionKind.FORWARD, ActionKind.BACKWARD)
    receives = _for_each(micro_batches, ActionKind.RECEIVE_GRADIENT)
    backwards = _for_each(micro_batches, ActionKind.BACKWARD, ActionKind.SEND_GRADIENT)
    return forward_only(stages, stage, micro_batches) + _drop_outer_transfers(receives + backwards, stages, stage)


def one_f_one_b(stages: int, stage: int, micro_batches: int, lead: int = 1) -> list[Action]:
    """1F1B runs each backward pass as early as it can, so a stage holds at most `stages − stage` sets of activations:

    stage 0   F0 F1 .. B0 F2 B1 .. B2
    stage 1   .. F0 B0 F1 B1 F2 B2 ..

    Each stage runs `lead` more forward passes ahead than the next one. More than 1 gives a slow link time to deliver.
    """
    warmup = min(lead * (stages - 1 - stage), micro_batches)  # By this many, forward runs ahead of backward.
    actions = _for_each(min(warmup + lead, micro_batches), ActionKind.RECEIVE_ACTIVATION)
    for forward in range(micro_batches + warmup):
        backward = forward - warmup
        actions += [Action(ActionKind.FORWARD, forward), Action(ActionKind.SEND_ACTIVATION, forward)]
        if backward >= 0:
            actions.append(Action(ActionKind.RECEIVE_ACTIVATION, forward + lead))
            actions += [
                Action(kind, backward)
                for kind in (ActionKind.RECEIVE_GRADIENT, ActionKind.BACKWARD, ActionKind.SEND_GRADIENT)
            ]
    existing = [action for action in actions if action.micro_batch < micro_batches]
    return _drop_outer_transfers(existing, stages, stage)


def zero_bubble(stages: int, stage: int, micro_batches: int) -> list[Action]:
    """ZB-H1 (Qi et al., 2024) is 1F1B with a backward pass that computes only what the previous stage waits for.

    The weight gradients follow `stage` micro-batches later, and fill the idle time:

    stage 0   F0 F1 .. B0 W0 F2 B1 W1 B2 W2
    stage 1   .. F0 B0 F1 B1 W0 F2 B2 W1 W2
    """
    if stages == 1:
        return gpipe(stages, stage, micro_batches)
    end_of_backward = ActionKind.BACKWARD if stage == 0 else ActionKind.SEND_GRADIENT
    actions = []
    for action in one_f_one_b(stages, stage, micro_batches):
        actions.append(action)
        if action.kind is end_of_backward and action.micro_batch >= stage:
            actions.append(Action(ActionKind.WEIGHT_GRADIENT, action.micro_batch - stage))
    remaining = range(max(0, micro_batches - stage), micro_batches)
    return actions + [Action(ActionKind.WEIGHT_GRADIENT, micro_batch) for micro_batch in remaining]


def forward_only(stages: int, stage: int, micro_batches: int) -> list[Action]:
    """The schedule of evaluation, which has no backward passes."""
    receives = _for_each(micro_batches, ActionKind.RECEIVE_ACTIVATION)
    forwards = _for_each(micro_batches, ActionKind.FORWARD, ActionKind.SEND_ACTIVATION)
    return _drop_outer_transfers(receives + forwards, stages, stage)


def _for_each(micro_batches: int, *kinds: ActionKind) -> list[Action]:
    """Return these actions for micro-batch 0, then for micro-batch 1, and so on."""
    return [Action(kind, micro_batch) for micro_batch in range(micro_batches) for kind in kinds]


def _drop_outer_transfers(actions: list[Action], stages: int, stage: int) -> list[Action]:
    """Remove the transfers with the neighbour that the first stage and the last stage do not have."""
    dropped = set()
    if stage == 0:
        dropped |= {ActionKind.RECEIVE_ACTIVATION, ActionKind.SEND_GRADIENT}
    if stage == stages - 1:
        dropped |= {ActionKind.SEND_ACTIVATION, ActionKind.RECEIVE_GRADIENT}
    return [action for action in actions if action.kind not in dropped]


SCHEDULES: dict[str, Schedule] = {"gpipe": gpipe, "1f1b": one_f_one_b, "zero_bubble": zero_bubble}
