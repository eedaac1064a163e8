"""Changes to the `ControlState` of a live run, and what a new length or rate does to its plan."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from highball.common.errors import HighballError, UsageError
from highball.common.settings import as_flags, flag_name
from highball.common.text import counted
from highball.optimizer.schedule import Transition
from highball.sites.config import CONTROL_FLAGS
from highball.sites.host.control_state import SHAPE_FLAGS, ControlState
from highball.sites.host.earlier_rates import EarlierRates
from highball.sites.host.folder import HostFolder, replace_file
from highball.sites.host.planning import plan_run
from highball.sites.host.protocol import HostProtocol
from highball.sites.host.setup import OpenRun
from highball.training.config.sections import LENGTH_FLAGS

_MOST_RAMP_STEPS = 100
_RAMP_SHARE = 0.1  # Of the steps that are left.
_NOT_IN_LOCKSTEP = {*LENGTH_FLAGS, "min_sites", "quorum"}


class Steering:
    """The plan may change only between two entries of the log."""

    def __init__(self, run: OpenRun, folder: HostFolder, protocol: HostProtocol) -> None:
        self.earlier_rates = EarlierRates(len(protocol.ledger.fragments))
        self._run = run
        self._folder = folder
        self._protocol = protocol
        protocol.is_paused_by_owner = run.control.is_paused
        protocol.members.kicks = run.control.kicks

    def store(self, control: ControlState) -> None:
        try:
            replace_file(self._folder.control, control.as_bytes())
        except OSError as error:
            raise HighballError(
                f"Cannot write {self._folder.control}: {error.strerror}. Nothing has changed."
            ) from None
        self._run.control = control
        self._protocol.is_paused_by_owner = control.is_paused
        self._protocol.members.kicks = control.kicks

    def change_settings(self, given: dict[str, Any]) -> str:
        """Returns what to tell the owner about the schedule."""
        rate_before = self._run.rate(self._next_update)
        self._change_plan(self._with_settings(given), keeps_rate="lr" not in given)
        return self._describe_schedule(rate_before)

    def finish(self, decay_steps: int) -> str:
        """Returns what to tell the owner about the end."""
        run = self._run
        self._change_plan(self._with_an_end(decay_steps), keeps_rate=False)
        if not decay_steps:
            return "The run ends once the sites have sent their last work."
        first, last = run.rate(self._next_update), run.rate(run.total_steps)
        return f"The rate falls from {first:.3g} to {last:.3g}, and the run ends near step {run.total_steps}."

    def forget_raised_rate(self) -> None:
        """Call this when the run has diverged, or the same command would bring it back to diverge again."""
        run = self._run
        if run.config.optimizer.lr > run.launch.config.optimizer.lr:
            settings = {name: value for name, value in run.control.settings.items() if name != "lr"}
            with suppress(HighballError):  # The next start then names the rate that it keeps.
                self.store(replace(run.control, settings=settings))

    @property
    def _next_update(self) -> int:
        """The sites' place in the schedule. It is ahead of the step, which counts only committed work."""
        return min(math.floor(self._protocol.progress.position), self._run.total_steps - 1)

    def _with_settings(self, given: dict[str, Any]) -> ControlState:
        run = self._run
        if self._protocol.rules.lockstep and (refused := sorted(given.keys() & _NOT_IN_LOCKSTEP)):
            raise UsageError(
                f"Under --lockstep, {flag_name(refused[0])} decides what each site trains on, so it cannot change "
                "while they run. Restart the host with it, or end the run early with `highball control finish`."
            )
        control = run.control.with_settings(given)
        if control.stop_at is not None and (refused := sorted(given.keys() & SHAPE_FLAGS)):
            raise UsageError(
                f"{flag_name(refused[0])} has no effect while the run finishes. A new length calls that off."
            )
        for name in ("min_sites", "quorum"):
            self._protocol.members.limit.check_flag(flag_name(name), given.get(name))
        ledger = self._protocol.ledger
        length = plan_run(run.launch, control, run.data, ledger).rules.length
        lengths = {name: given[name] for name in LENGTH_FLAGS if name in given}
        if lengths and (length.total_steps <= ledger.step or ledger.is_complete(length)):
            raise UsageError(
                f"The run is at step {ledger.step}, which is already as far as {as_flags(lengths)} goes. "
                "`highball control finish` ends it now."
            )
        if "lr" in given:
            transition = None if control.stop_at is None else control.transition
            earlier_rate = max(control.earlier_rate, run.config.optimizer.lr)
            return replace(control, transition=transition, earlier_rate=earlier_rate)
        return control

    def _with_an_end(self, decay_steps: int) -> ControlState:
        run = self._run
        protocol = self._protocol
        control = replace(run.control, is_paused=False)
        if not decay_steps:
            return replace(control, stop_at=0)
        start = self._next_update
        if control.stop_at == 0:
            raise UsageError("The run is already finishing, so no site trains any more.")
        if decay_steps > (left := protocol.progress.length.total_steps - start):
            raise UsageError(
                f"--decay-steps is {decay_steps:,}, but the run has {counted(left, 'step')} left. "
                "Give fewer, or first make it longer with `highball control set`."
            )
        if protocol.is_in_lockstep and not all(member.sequences for member in protocol.ledger.plan.members):
            raise UsageError(
                "Under --lockstep, a site's own data cannot take part in a decay. Leave --decay-steps out."
            )
        transition = Transition(start, decay_steps, run.rate_factor(start), is_final=True)
        return replace(control, stop_at=start + decay_steps, transition=transition)

    def _change_plan(self, control: ControlState, keeps_rate: bool) -> None:
        """If it `keeps_rate`, the rate moves onto the new schedule gradually. Nobody hears of a change that fails."""
        run = self._run
        protocol = self._protocol
        before = run.control
        live_digest = run.rules.live.digest
        factor = run.rate_factor(self._next_update)
        highest_rate = max(run.rate(protocol.ledger.step), run.rate(self._next_update))
        self._adopt(control)
        start = self._next_update  # The position counts other work now, if the kind of length has changed.
        if keeps_rate and control.stop_at is None and not math.isclose(factor, run.rate_factor(start), rel_tol=0.01):
            steps = min(_MOST_RAMP_STEPS, math.ceil(_RAMP_SHARE * (run.total_steps - start)))
            self._adopt(replace(control, transition=Transition(start, steps, factor)))
        try:
            self.store(run.control)
        except HighballError:
            self._adopt(before)
            raise
        if run.rules.live.digest != live_digest:
            names = {*protocol.ledger.owners, *protocol.members.gone, *(site.name for site in protocol.state.ready)}
            self.earlier_rates.note_change(max(highest_rate, run.rate(start)), names)

    def _adopt(self, control: ControlState) -> None:
        run = self._run
        plan = plan_run(run.launch, control, run.data, self._protocol.ledger)
        run.control = control
        run.config = plan.config
        run.rules = replace(plan.rules, settings_digest=run.rules.settings_digest)
        for name in CONTROL_FLAGS & set(run.description.settings):
            del run.description.settings[name]
        run.description.settings.update(run.rules.live.flags)
        self._protocol.change_rules(run.rules, time.monotonic())

    def _describe_schedule(self, rate_before: float) -> str:
        run = self._run
        update = self._next_update
        transition = run.control.transition
        if transition and not transition.is_final and (end := transition.start + transition.steps) > update:
            steps = counted(end - update, "step")
            rate = f"moves from {run.rate(update):.3g} to {run.rate(end):.3g} over the next {steps}"
        elif run.rate(update) != rate_before:
            rate = f"goes from {rate_before:.3g} to {run.rate(update):.3g}"
        else:
            rate = f"stays at {rate_before:.3g}"
        return f"At step {update:,} of {run.total_steps:,}, the rate {rate}."
