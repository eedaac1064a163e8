"""Toy modes, as a user would add them. Pass these as `fault`, like those of `faults`."""

from highball.cli import api
from highball.data_parallel.factory import MODES, ModeSpec
from highball.data_parallel.gradient.custom import GradientMode
from highball.data_parallel.outer import diloco
from highball.data_parallel.outer.outer_sync import OuterSync, StateKind


def add_counting_mode(name):
    """A mode from outside, whose state counts its updates."""

    class Counting(GradientMode):
        keeps_state = True

        def reduce(self, name, gradient, state, group):
            state += 1
            group.all_reduce(gradient).wait()

    api._install({name: Counting}, {}, {})


class Averaged(OuterSync):
    """A toy outer optimizer, which steps along a running mean of the pseudo-gradients."""

    @classmethod
    def state_kinds(cls, settings):
        return [StateKind("running_mean", is_global=True)]

    @staticmethod
    def outer_step(step, global_weights, state):
        for segment, mean in step.mean.dense().items():
            global_weights[segment].add_(state["running_mean"][segment].lerp_(mean, 0.5), alpha=step.lr)


def add_outer_mode(name):
    diloco.Averaged = Averaged
    MODES[name] = ModeSpec(outer="diloco:Averaged", defaults={"sync_steps": 2})
