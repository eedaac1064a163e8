"""A site's side of the protocol, as a state machine with no sockets, threads, tensors or clock of its own.

Five parties take turns to call it, each of which is a thread in a real site:

    the trainer     asks for the `next_action`, and says when that is done
    the reporter    sends each `report`, and brings the answer to `hear`
    the leaser      sends each `lease_request`, and brings the answer to `leased`
    the uploader    sends the `next_upload`
    the follower    loads a snapshot, and applies each entry of the log between `begin_entry` and `end_entry`.
                    After an entry that the host has marked, it sends each `evaluation_request`
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from highball.comm.link_probe import BYTES_PER_MBIT
from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import is_measurement, is_name, require
from highball.data_parallel.outer.batch_pacer import BatchPacer
from highball.sites.ranges import RangeSet
from highball.sites.site.actions import (
    Action,
    ChangeWeights,
    Configure,
    Contribute,
    Ending,
    Evaluate,
    Exit,
    Train,
    Wait,
)
from highball.sites.site.evaluation import SiteEvaluation
from highball.sites.site.lockstep import Lockstep
from highball.sites.site.supply import Supply
from highball.sites.site.syncs import Contribution, FragmentSync, Result, Work

_LEASE_AHEAD_SECONDS = 90.0
_MOST_UPDATES_AHEAD = 2000
_MOST_TOKENS_AHEAD = 1 << 24
_BEHIND_SECONDS = 30.0  # A site whose log has been more than a round behind for this long stops to catch up.
# A site that cannot reach its host pauses once both of these have passed.
_ALONE_SECONDS = 120.0
_ALONE_ROUNDS = 10
_SILENCE_WHEN_LEAVING = 6.0  # A site that is told to stop waits no longer for a host that does not answer.
_SILENCE_AFTER_THE_END = 10.0
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Role:
    """How a site trains, which it knows once its model is built."""

    pacer: BatchPacer
    replicas: int = 1  # An update's sequences are padded to a multiple of this.
    own_data: pb.OwnData | None = None
    takes_orders: bool = False  # It is a stage of a chained pipeline, and another stage leads.


class _Counts(NamedTuple):
    """What a site had begun when it made a report."""

    updates: int = 0
    sequences: int = 0
    was_resting: bool = False


class SiteProtocol:
    """`identity` has the fields of a report that never change."""

    def __init__(self, identity: pb.SiteReport, fragments: int, seq_length: int, now: float) -> None:
        self.directive = pb.Directive()  # The host's latest.
        self.fragments = [FragmentSync(number, now) for number in range(fragments)]
        self.supply = Supply()
        self.evaluation = SiteEvaluation()
        self.entries: int | None = None  # Of the log, that the global weights have. None while they are being loaded.
        self.history = 0  # Of the last of those.
        self.state = pb.SiteReport.JOINING
        self.must_start_again = False
        self._catching_up_from: int | None = None  # The entries that it began from, until it has caught up.
        self._identity = identity
        self._seq_length = seq_length
        self._role = Role(BatchPacer(0, 1))
        self._live = pb.LiveSettings()
        self._total_steps = 0  # Zero until the latest settings have been taken over.
        self._last_report = pb.SiteReport()
        self._updates = 0  # That it has begun,
        self._sequences = 0  # and the sequences in them.
        self._reported = self._answered = _Counts()
        self._training: tuple[Train, float] | None = None  # The update under way, and when it began.
        self._loss = (0.0, 0)  # Of the last update, and the tokens that it is a mean over.
        self._metrics: Sequence[float] = ()  # The objective's, in that update.
        self._lockstep = Lockstep(self.fragments, self.supply)
        self._early_updates = 0  # By which a site whose contributions came late now sends them ahead of their turns.
        self._directive_at = self._in_step_with_log_at = now
        self._leave_by: float | None = None
        self._has_exited = False

    @property
    def under_way(self) -> RangeSet:
        """The sequences of the update that is being taken."""
        return self._training[0].sequences if self._training else RangeSet()

    @property
    def trained(self) -> RangeSet:
        """The sequences whose work some fragment's global weights still lack."""
        return RangeSet.union([self.under_way, *(fragment.trained for fragment in self.fragments)])

    @property
    def lacks_last_syncs(self) -> bool:
        """Whether the run has ended, and the global weights are not yet its model, which the site's owner may want."""
        return self.directive.finished and self.entries is not None and self.entries < self.directive.entries

    def start(self, role: Role) -> None:
        self._role = role

    def stop(self, patience: float, now: float) -> None:
        """Train no more, send all work, and then exit. After `patience` seconds, exit in any case."""
        self._leave_by = self._leave_by or now + patience
        if self.state == pb.SiteReport.TRAINING and not self.directive.lockstep:
            self.state = pb.SiteReport.LEAVING
            self.supply.give_up()

    def is_stuck(self, now: float) -> bool:
        """Whether it should have left by now, and an update that does not end keeps it."""
        is_computing = self._training is not None or self.evaluation.running is not None
        return self._leave_by is not None and now > self._leave_by and is_computing

    def why_it_cannot_catch_up(self, down_mbit: float) -> str:
        needed_mbit = self.directive.log_bytes_per_second / BYTES_PER_MBIT
        if self.state not in (pb.SiteReport.JOINING, pb.SiteReport.BEHIND) or not needed_mbit > down_mbit > 0:
            return ""
        return (
            f"This link is too slow ever to catch up: the syncs need {needed_mbit:.2g} Mbit/s, and it downloads "
            f"{down_mbit:.2g}. Ask the host's owner to raise --sync-steps."
        )

    # ---- The trainer ----

    def next_action(self, now: float, order: Train | None = None, may_train: bool = True) -> Action:
        """`order` is the update that the leading stage has sent, if this site takes orders."""
        if (ending := self._ending(now)) is not None and not order:
            if any(fragment.is_busy for fragment in self.fragments):
                return Wait(is_idle=True)
            self._has_exited = True
            return Exit(ending)
        if self.directive.finished and not order:
            return Wait(is_idle=True)
        if self._live.digest and not self._total_steps:
            return Configure(self._live)
        if self._is_in_the_run and (action := self._sync_action(order, now)):
            return action
        if action := self._evaluation_action(now):
            return action
        if not self._is_in_the_run:
            return Wait()
        if any(fragment.must_reset for fragment in self.fragments):
            return Wait()
        if self._role.takes_orders:
            must_wait = order and self.directive.lockstep and self._lockstep.waits_for_a_sync(order.number)
            update = None if must_wait else order
        elif reason := self._reason_to_pause(now):
            return Wait(reason)
        else:
            update = self._next_update() if may_train else None
        if update is None:
            return Wait(is_idle=self._is_resting or self._lockstep.step >= self._total_steps)
        self._training = (update, now)
        self._updates += 1
        self._sequences += update.sequences.size
        return update

    def configured(self, settings: pb.LiveSettings, total_steps: int) -> None:
        if settings.digest == self._live.digest:
            self._total_steps = total_steps

    def release(self, fragment: int) -> None:
        self.fragments[fragment].release()

    def updated(self, loss: float, loss_tokens: int, now: float, metrics: Sequence[float] = ()) -> None:
        assert self._training is not None
        (update, started), self._training = self._training, None
        self._role.pacer.note_update(now - started)
        self._loss = (loss, loss_tokens) if math.isfinite(loss) else (0.0, 0)
        self._metrics = metrics
        if self.directive.lockstep:
            self._lockstep.updated(update)
        work = Work(int(bool(update.sequences)), update.sequences.size * self._seq_length, update.sequences)
        for fragment in self.fragments:
            fragment.add_work(work)

    def evaluated(self, loss_sum: float, now: float) -> None:
        self.evaluation.finish(loss_sum, now)
        for fragment in self.fragments:
            fragment.release()

    def update_failed(self) -> None:
        """The update has changed no weights, so its sequences are taken again."""
        assert self._training is not None
        (update, _), self._training = self._training, None
        self._sequences -= update.sequences.size
        if not (self._role.takes_orders or self.state == pb.SiteReport.LEAVING):
            self.supply.put_back(update.sequences)

    # ---- The reporter ----

    @property
    def has_news(self) -> bool:
        """Whether the host should hear from this site at once."""
        last = self._last_report
        if (last.state, last.is_idle) != (self.state, self._is_idle):
            return True
        return self._is_resting and (list(last.owed), last.entries) != (self._owed, self.entries or 0)

    @property
    def report_seconds(self) -> float:
        """The reports drive the host's clock. One for each update would save 0.5% of a CPU, but cost more in loss."""
        usual = 0.0 if self._is_resting else min(1.0, self._role.pacer.update_seconds / 2)
        return min(max(self.directive.report_seconds, usual), 10.0)

    def report(self, now: float) -> pb.SiteReport:
        pacer = self._role.pacer
        report = pb.SiteReport(
            serial=self._last_report.serial + 1,
            live_digest=self._live.digest,
            state=self.state,
            entries=self.entries or 0,
            updates=self._updates,
            step=self._lockstep.step,
            sequences=pacer.sequences,
            full_sequences=pacer.full,
            own_data=self._role.own_data,
            unused=self.supply.unused.edges,
            trained=self.trained.edges,
            leases=self.supply.leases,
            is_idle=self._is_idle,
            owed=self._owed,
            update_seconds=pacer.update_seconds,
            catching_up_from=self._catching_up_from,
            is_held=bool(self.directive.pause) and not self._training,
        )
        if self._training and pacer.update_seconds:
            # One that hangs must look ever slower, so that nobody waits for it.
            report.update_seconds = max(pacer.update_seconds, (now - self._training[1]) / 2)
        report.MergeFrom(self._identity)
        self.supply.reported()
        self._reported = _Counts(self._updates, self._sequences, self._is_resting)
        self._last_report = report
        return report

    def hear(self, directive: pb.Directive, now: float) -> None:
        """Take in the answer to the latest report."""
        if directive.settings_digest != self._identity.settings_digest:
            self.must_start_again = True
            return
        _check_directive(directive, len(self.fragments))
        self.directive = directive
        self._directive_at = now
        self._answered = self._reported
        if directive.HasField("live"):
            self._live = directive.live
            self._total_steps = 0
        if self.state != pb.SiteReport.LEAVING:
            self.supply.hear(directive)
        self._review(now)

    # ---- The leaser ----

    def lease_request(self) -> pb.LeaseRequest | None:
        """A site keeps enough in hand to train through a restart of the host."""
        if not self._is_in_the_run or self._role.takes_orders or self._leave_by:
            return None
        pacer = self._role.pacer
        by_time = _LEASE_AHEAD_SECONDS / pacer.update_seconds if pacer.update_seconds else 0
        by_size = _MOST_TOKENS_AHEAD / self._seq_length / pacer.sequences
        wanted = pacer.sequences * max(2, int(min(by_time, by_size, _MOST_UPDATES_AHEAD)))
        if self.directive.lockstep and self._role.own_data:
            wanted = 0
        elif self.directive.lockstep:
            wanted = self._lockstep.wanted_in_hand(wanted, pacer.full, self._sequences, self._total_steps)
        request = self.supply.request(wanted, pacer.sequences)
        if request:
            request.site = self._identity.site
            request.first_step = self._lockstep.first_step
        return request

    def leased(self, sequences: RangeSet, is_all: bool) -> None:
        self.supply.leased(sequences, is_all)
        if self.state == pb.SiteReport.LEAVING:
            self.supply.give_up()

    # ---- The uploader ----

    def next_upload(self) -> Contribution | None:
        """Return the oldest contribution that has been compressed and that the host lacks.

        A host that has restarted has lost its uploads, so they are sent again.
        """
        waiting = [
            fragment.pending
            for fragment in self.fragments
            if fragment.pending and not fragment.is_busy and fragment.pending.delivered_to != self.directive.host
        ]
        if not waiting or self._has_exited or self.entries is None:
            return None
        return min(waiting, key=lambda each: each.started_at)

    def is_pending(self, contribution: Contribution) -> bool:
        return self.fragments[contribution.turn.fragment].pending is contribution

    # ---- The follower ----

    def unload(self, now: float) -> bool:
        """Give up the global weights, and all work with them. Returns whether nobody is using them any more."""
        self.entries = None
        self._review(now)
        if self._has_exited or any(fragment.is_busy for fragment in self.fragments):
            return False
        for fragment in self.fragments:
            fragment.reset(now)
        return True

    def begin_loading(self, entries: int) -> None:
        """The host is asked to keep the snapshot after this many entries, and the log that follows it."""
        self._catching_up_from = entries

    def loaded(self, snapshot: pb.Snapshot, now: float) -> None:
        turns = {turn.fragment: turn for turn in snapshot.turns}
        for fragment in self.fragments:
            fragment.set_turn(turns.get(fragment.number, pb.Turn(fragment=fragment.number)))
        self.entries = snapshot.entries
        self.history = snapshot.history
        self._review(now)

    def begin_entry(self, entry: pb.Entry, now: float) -> Result | None:
        """Returns None while one of the entry's fragments is busy."""
        if self._has_exited or any(self.fragments[turn.fragment].is_busy for turn in entry.turns):
            return None
        if entry.HasField("sync"):
            return self.fragments[entry.sync.turn.fragment].begin_result(next(iter(entry.shares), None), now)
        for turn in entry.turns:
            self.fragments[turn.fragment].is_busy = True
        return Result(None, None, must_reset=False)

    def end_entry(self, entry: pb.Entry, result: Result, now: float) -> None:
        for turn in entry.turns:
            fragment = self.fragments[turn.fragment]
            if entry.HasField("sync"):
                fragment.end_result(result, turn, now)
            else:
                fragment.set_turn(turn)
                fragment.release()
        self._adjust_lead(result, now)
        self.entries = entry.number
        self.history = entry.history
        self._review(now)

    def evaluation_request(self, now: float) -> pb.EvaluationRequest | None:
        """Returns None while it is the trainer's turn."""
        wants_more = not (self._leave_by or self.directive.finished)
        request = self.evaluation.request(self._role.pacer, wants_more, now)
        if request:
            request.site = self._identity.site
            request.entries = self.entries or 0
            request.history = self.history
        return request

    # ---- Decisions ----

    @property
    def _is_in_the_run(self) -> bool:
        has_begun = self._lockstep.has_begun or not self.directive.lockstep
        is_current = self.state in (pb.SiteReport.TRAINING, pb.SiteReport.LEAVING) and self.entries is not None
        return is_current and has_begun and self._total_steps > 0

    @property
    def _is_idle(self) -> bool:
        return self.supply.is_empty and not self._training

    @property
    def _is_flushing(self) -> bool:
        return self.state == pb.SiteReport.LEAVING or self.directive.assignment.is_leaving

    @property
    def _is_resting(self) -> bool:
        """Whether it has no update to look forward to."""
        if self._training or self.directive.lockstep:
            return False
        return self._is_flushing or (self.directive.is_closing if self._role.takes_orders else self._is_idle)

    @property
    def _owed(self) -> list[int]:
        return [fragment.number for fragment in self.fragments if self._training or fragment.owes]

    def _review(self, now: float) -> None:
        """A site trains only while its global weights are close to the host's."""
        directive = self.directive
        entries = self.entries
        if self.state == pb.SiteReport.LEAVING or not directive.host:
            return
        if entries is not None and directive.entries - entries <= len(self.fragments):
            self._in_step_with_log_at = now
            self.state = pb.SiteReport.TRAINING
            self._catching_up_from = None
        is_behind = entries is None or now - self._in_step_with_log_at > _BEHIND_SECONDS
        if is_behind and self.state == pb.SiteReport.TRAINING:
            self.state = pb.SiteReport.BEHIND
        if directive.lockstep:
            self._lockstep.begin_if_due(directive, entries)

    def _adjust_lead(self, result: Result, now: float) -> None:
        """After a contribution that missed its turn, the next is sent about twice as early.

        After one that spent most of its time waiting at the host, the next is sent an update later.
        """
        contribution = result.contribution
        if contribution is None:
            return
        if result.share is None:
            self._early_updates = min(2 * self._early_updates + 1, contribution.turn.settings.sync_steps // 2)
        elif result.share.held_seconds > (now - contribution.started_at) / 2:
            self._early_updates = max(0, self._early_updates - 1)

    def _ending(self, now: float) -> Ending | None:
        directive = self.directive
        if directive.finished:
            is_host_gone = now - self._directive_at > _SILENCE_AFTER_THE_END + self.report_seconds
            return None if self.lacks_last_syncs and not (is_host_gone or self._leave_by) else Ending.FINISHED
        if self._leave_by is None:
            return Ending.SETTINGS_CHANGED if self.must_start_again else None
        waits_for_its_pipeline = self.state == pb.SiteReport.LEAVING and self._pipeline_may_owe
        if not (self._owed or waits_for_its_pipeline):
            return Ending.STOPPED
        is_silent = now - self._directive_at > _SILENCE_WHEN_LEAVING + self.report_seconds
        is_unheard = directive.has_trouble or self.must_start_again or is_silent
        is_incomplete = directive.HasField("assignment") and not directive.assignment.generation
        can_send = self.state == pb.SiteReport.LEAVING and not (is_unheard or is_incomplete)
        return None if can_send and now < self._leave_by else Ending.STOPPED_WITH_WORK

    @property
    def _pipeline_may_owe(self) -> bool:
        assignment = self.directive.assignment
        return bool(assignment.pipeline) and (bool(assignment.owed) or not assignment.is_leaving)

    def _sync_action(self, order: Train | None, now: float) -> Action | None:
        if self.directive.lockstep:
            self._lockstep.follow_pipeline(self.directive.assignment, self._total_steps)
        for fragment in self.fragments:
            if not fragment.is_busy and (fragment.must_reset or self._is_change_due(fragment)):
                return ChangeWeights(fragment.number, fragment.begin_change())
        for fragment in self.fragments:
            if fragment.may_contribute and self._is_turn_due(fragment, order):
                loss, loss_tokens = self._loss
                header = pb.Contribution(site=self._identity.site, loss=loss, loss_tokens=loss_tokens)
                header.metrics.extend(self._metrics)
                header.is_urgent = self._is_flushing
                return Contribute(fragment.begin_contribution(header, now))
        return None

    def _evaluation_action(self, now: float) -> Action | None:
        """The global weights take the place of the local ones meanwhile, so nobody else may be using either."""
        if self.evaluation.leased and not any(each.is_busy for each in self.fragments):
            for fragment in self.fragments:
                fragment.is_busy = True
            return Evaluate(self.evaluation.take())
        return Wait(is_idle=True) if self.evaluation.expects_more(now) else None

    def _is_change_due(self, fragment: FragmentSync) -> bool:
        if not fragment.has_change:
            return False
        return not self.directive.lockstep or self._lockstep.is_change_due(fragment, self._total_steps)

    def _is_turn_due(self, fragment: FragmentSync, order: Train | None) -> bool:
        directive = self.directive
        turn = fragment.turn
        if not directive.turn_ids or turn.id < directive.turn_ids[fragment.number]:
            return False
        if directive.lockstep:
            return self._lockstep.is_turn_due(turn)
        if self._is_resting and not order:
            # Its last work is best sent by a closing sync, so it first hears whether that is to be.
            host_knows_it_rests = self._answered.was_resting and self._answered.updates == self._updates
            if not host_knows_it_rests:
                return False
            owes = fragment.owes or fragment.number in directive.assignment.owed
            if directive.is_closing:
                return owes and turn.kind == pb.Turn.CLOSING
            if self._is_flushing:
                return owes
        clock = directive.clock + self._updates - self._answered.updates
        return turn.kind == pb.Turn.REGULAR and fragment.owes and clock >= turn.clock - self._early_updates

    def _reason_to_pause(self, now: float) -> str:
        interval = max(fragment.turn.settings.sync_steps for fragment in self.fragments)
        is_silent = now - self._directive_at > _ALONE_SECONDS
        if is_silent and self._updates - self._answered.updates >= _ALONE_ROUNDS * interval:
            return "The host has been out of reach for many syncs, so training pauses until it is back."
        return self.directive.pause

    def _next_update(self) -> Train | None:
        directive = self.directive
        pacer = self._role.pacer
        if self._leave_by or self._is_flushing:
            return None
        if directive.lockstep:
            return self._next_update_in_lockstep()
        pacer.resize(directive.sequences)
        if not self.supply.has(pacer.sequences):
            return None
        position = directive.position + (self._sequences - self._answered.sequences) * directive.steps_per_sequence
        number = min(max(0, math.floor(position + _ROUNDING)), self._total_steps - 1)
        size = math.ceil(pacer.sequences / self._role.replicas) * self._role.replicas
        return Train(number, self.supply.take(pacer.sequences), size)

    def _next_update_in_lockstep(self) -> Train | None:
        batch = self._role.pacer.full
        if not self._lockstep.may_update(batch, self._sequences, self._total_steps):
            return None
        self._sequences += self.supply.take(self._lockstep.skipped(batch, self._sequences)).size
        return Train(self._lockstep.step, self.supply.take(batch), batch)


def _check_directive(directive: pb.Directive, fragments: int) -> None:
    require(directive.host and is_name(directive.name), "name")
    require(len(directive.turn_ids) in (0, fragments), "list of turns")
    require(is_measurement(directive.position, directive.steps_per_sequence, directive.sequences), "position")
    require(max(directive.position, directive.steps_per_sequence) < 1 << 48, "position")
    require(is_measurement(directive.report_seconds, directive.log_bytes_per_second), "measurement")
