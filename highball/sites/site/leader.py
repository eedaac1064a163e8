"""A site's first rank, which alone talks to the host. Between updates, it decides what all ranks do next.

Four threads do the talking, so that training never waits for the network: they report to the host, lease sequences,
upload contributions, and follow the log.
"""

import logging
import math
import time

from highball.comm.rpc import sites_pb2 as pb
from highball.common.background import Task
from highball.common.logs import escape_control_characters
from highball.common.retry import WaitNotice
from highball.common.timeline import span
from highball.data_parallel.outer.batch_pacer import BatchPacer
from highball.sites.ranges import RangeSet
from highball.sites.site.follower import Follower
from highball.sites.site.fragment import Fragment, Work
from highball.sites.site.ranks import Action, Order, SiteRanks
from highball.sites.site.reports import Reports
from highball.sites.site.sequences import Batch, LeasedSequences, OwnSequences
from highball.sites.site.session import Session
from highball.sites.site.uploader import Uploader

log = logging.getLogger(__name__)

_LONGEST_WAIT_SECONDS = 0.5  # Before the other ranks hear from the leader again.
_LEASE_AHEAD_SECONDS = 90.0
_MOST_UPDATES_AHEAD = 2000
_MOST_TOKENS_AHEAD = 1 << 24
_BEHIND_SECONDS = 30.0  # A site whose log has been more than a round behind for this long stops to catch up.
# A site that cannot reach its host pauses once both of these have passed.
_ALONE_SECONDS = 120.0
_ALONE_ROUNDS = 10


class Leader:
    def __init__(
        self,
        session: Session,
        reports: Reports,
        ranks: SiteRanks,
        pacer: BatchPacer,
        data: LeasedSequences | OwnSequences | None,
        total_steps: int,
        seq_length: int,
    ) -> None:
        self._session = session
        self._reports = reports
        self._ranks = ranks
        self._pacer = pacer
        self._data = data
        self._total_steps = total_steps
        self._seq_length = seq_length
        self._state = pb.SiteReport.JOINING
        self._step = 0  # At which the last update ended.
        self._first_step: int | None = None  # Set once the site may begin.
        self._training: tuple[Order, Batch, float] | None = None  # The update under way, and when it began.
        self._loss = (0.0, 0)  # Of the last update, and the tokens that it is a mean over.
        self._trained = 0  # Sequences.
        self._bytes_counted = 0
        self._step_of_directive = 0
        self._in_step_with_log_at = time.monotonic()
        self._notice = WaitNotice(0)
        self._reason_to_wait = ""
        reports.writers.append(self._add_to_report)
        reports.readers.append(self._take_directive)
        reports.start()
        Task("follow", Follower(session).run)
        Task("upload", Uploader(session).run)
        if isinstance(data, LeasedSequences):
            Task("lease", lambda: self._keep_leasing(data))

    def next_order(self) -> Order:
        session = self._session
        known = session.news
        order = self._decide()
        if order.action in (Action.WAIT, Action.FINISH):
            started = time.monotonic()
            with span("waiting on sync"):
                session.wait_for_news(known, _LONGEST_WAIT_SECONDS)
            if self._pacer.update_seconds and order.action == Action.WAIT:
                session.meter.note_time(time.monotonic() - started, waiting=True)
        return order

    def updated(self, loss: float, loss_tokens: int) -> None:
        assert self._training is not None
        (order, batch, started), self._training = self._training, None
        seconds = time.monotonic() - started
        self._pacer.note_update(seconds)
        self._session.meter.note_time(seconds, waiting=False)
        self._step = order.step
        self._loss = (loss, loss_tokens) if math.isfinite(loss) else (0.0, 0)
        self._count_as_trained(batch)

    def _count_as_trained(self, batch: Batch) -> None:
        self._trained += len(batch.sequences.tokens)
        for fragment in self._session.fragments:
            fragment.add_work(Work(1, batch.sequences.tokens.size, batch.ranges))

    def take_bytes_sent(self) -> int:
        """Return the size of the uploads since the last call."""
        before, self._bytes_counted = self._bytes_counted, self._session.bytes_sent
        return self._bytes_counted - before

    def leave(self) -> None:
        self._reports.leave()
        if isinstance(self._data, OwnSequences):
            self._data.save_position()

    def _decide(self) -> Order:
        session = self._session
        directive = session.directive
        if directive.finished:
            return Order(Action.EXIT)
        if not (self._is_in_step_with_log() and self._has_begun()):
            return self._wait(directive.pause if self._state == pb.SiteReport.TRAINING else "")
        step = self._current_step(directive)
        may_train = all([self._sync(fragment, step) for fragment in session.fragments])  # noqa: C419
        if step >= self._total_steps:
            self._step = self._total_steps
            return Order(Action.FINISH)
        if not may_train or directive.pause:
            return self._wait(directive.pause)
        if self._has_been_alone_too_long():
            return self._wait("The host has been out of reach for many syncs, so training pauses until it is back.")
        update = self._next_update(directive)
        if update is None:
            return Order(Action.WAIT)
        self._wait("")
        last_step, batch = update
        order = Order(Action.TRAIN, last_step, batch.sequences)
        self._training = (order, batch, time.monotonic())
        return order

    def _current_step(self, directive: pb.Directive) -> int:
        """Return the step that decides which syncs are due."""
        return self._step if self._session.lockstep else max(self._step, min(directive.step, self._total_steps))

    def _next_update(self, directive: pb.Directive) -> tuple[int, Batch] | None:
        """Return the step at which the next update ends, and its sequences, if they are at hand."""
        session = self._session
        assert self._data is not None
        if not (session.lockstep or session.admission.has_fixed_batch):
            self._pacer.aim_for(0 if directive.sets_pace else directive.pace)
        batch = self._data.take(self._pacer.sequences)
        return None if batch is None else (self._next_step(directive), batch)

    def _wait(self, reason: str) -> Order:
        if reason and reason != self._reason_to_wait:
            log.info("%s", escape_control_characters(reason[:300]))
        self._reason_to_wait = reason
        return Order(Action.WAIT)

    def _is_in_step_with_log(self) -> bool:
        """Update the site's state. It trains only while its global model is close to the host's."""
        session = self._session
        entries = session.entries
        is_loaded = entries is not None and bool(session.directive.host)
        if is_loaded and session.directive.entries - (entries or 0) <= len(session.fragments):
            self._in_step_with_log_at = time.monotonic()
            self._state = pb.SiteReport.TRAINING
        elif self._state == pb.SiteReport.TRAINING:
            if not is_loaded or time.monotonic() - self._in_step_with_log_at > _BEHIND_SECONDS:
                self._state = pb.SiteReport.BEHIND
                log.info("This site has fallen behind the run, and catches up before it trains again.")
        elif 8e-6 * session.directive.log_bytes_per_second > session.meter.down_mbit > 0:
            self._notice.show(
                f"This link is too slow ever to catch up: the syncs need "
                f"{8e-6 * session.directive.log_bytes_per_second:.2g} Mbit/s, and it downloads "
                f"{session.meter.down_mbit:.2g}. Ask the host's owner to raise --sync-steps."
            )
        return self._state == pb.SiteReport.TRAINING

    def _has_begun(self) -> bool:
        """Under --lockstep, a site begins at the step that the whole log leads to, or that its pipeline has reached."""
        session = self._session
        directive = session.directive
        has_whole_log = directive.turn_ids and (session.entries or 0) >= directive.entries
        if self._first_step is None and (has_whole_log or not session.lockstep):
            self._step = self._first_step = min(max(session.log_step, directive.assignment.step), self._total_steps)
            session.notify()
        return self._first_step is not None

    def _next_step(self, directive: pb.Directive) -> int:
        """A site that does not lead the run's step stays within one of it, and does not end before the run does."""
        if self._session.lockstep:
            return self._step + 1
        step = max(self._step + 1, directive.step)
        if directive.leads:
            return step
        return max(1, self._step, min(step, directive.step + 1, self._total_steps - 1))

    def _has_been_alone_too_long(self) -> bool:
        session = self._session
        interval = max(fragment.turn.settings.sync_steps for fragment in session.fragments)
        is_silent = time.monotonic() - session.directive_at > _ALONE_SECONDS
        return is_silent and self._step - self._step_of_directive >= _ALONE_ROUNDS * interval

    def _sync(self, fragment: Fragment, step: int) -> bool:
        """Apply a fragment's finished sync, and begin its next if that is due. Returns whether training may go on."""
        lockstep = self._session.lockstep
        if not fragment.lock.acquire(blocking=lockstep or fragment.must_reset or step >= self._total_steps):
            return True  # It can wait until after the next update.
        try:
            if not lockstep or step >= min(fragment.apply_at, self._total_steps):
                self._apply_change(fragment)
            if fragment.change is None and self._is_due(fragment, step):
                self._contribute(fragment)
            pending = fragment.pending
            return not (lockstep and pending and step >= pending.turn.step + pending.turn.settings.sync_delay)
        finally:
            fragment.lock.release()

    def _apply_change(self, fragment: Fragment) -> None:
        started = time.monotonic()
        if change := fragment.take_change():
            values, replace = change
            self._ranks.change(fragment.number, values, replace)
            self._session.meter.note_cost(fragment.number, "change", time.monotonic() - started)

    def _is_due(self, fragment: Fragment, step: int) -> bool:
        session = self._session
        turn = fragment.turn
        turn_ids = session.directive.turn_ids
        if fragment.pending or turn.kind == pb.Turn.NONE or not turn_ids or turn.id < turn_ids[fragment.number]:
            return False
        if session.lockstep or turn.kind == pb.Turn.CLOSING or step >= self._total_steps:
            return step >= min(turn.step, self._total_steps)
        return fragment.has_work and step >= turn.step - session.early_steps

    def _contribute(self, fragment: Fragment) -> None:
        session = self._session
        started = time.monotonic()
        loss, loss_tokens = self._loss
        header = pb.Contribution(site=session.id, step=self._step, loss=loss, loss_tokens=loss_tokens)
        fragment.begin_contribution(self._ranks.gather(fragment.number), header)
        session.meter.note_cost(fragment.number, "snapshot", time.monotonic() - started)
        session.notify()

    def _add_to_report(self, report: pb.SiteReport) -> None:
        # Sequences move from the leases to the fragments, so in this order none is overlooked.
        held, leases = self._data.claim() if isinstance(self._data, LeasedSequences) else (RangeSet(), 0)
        report.held[:] = RangeSet.union([held, *(fragment.held() for fragment in self._session.fragments)]).edges
        report.leases = leases
        report.state = self._state
        report.step = self._step
        report.trained = self._trained
        report.sequences = self._pacer.sequences
        report.full_sequences = self._pacer.full
        report.own_data = isinstance(self._data, OwnSequences)
        report.update_seconds = self._update_seconds()

    def _update_seconds(self) -> float:
        """A site whose update hangs must look ever slower, or the host would go on counting on it."""
        usual = self._pacer.update_seconds
        training = self._training
        return max(usual, (time.monotonic() - training[2]) / 2) if training and usual else usual

    def _take_directive(self, directive: pb.Directive) -> None:
        session = self._session
        if not session.directive.host:
            log.info("Joined the run at step %d of %d, as %s.", directive.step, self._total_steps, directive.name)
        if directive.revoked and isinstance(self._data, LeasedSequences) and not session.lockstep:
            self._data.drop(RangeSet.from_message(directive.revoked))
        self._step_of_directive = self._step

    def _keep_leasing(self, leased: LeasedSequences) -> None:
        session = self._session
        while not self._reports.has_left:
            known = session.news
            if count := self._sequences_to_lease(leased):
                request = pb.LeaseRequest(site=session.id, number=leased.leases + 1, count=count)
                request.first_step, request.received = self._first_step or 0, leased.received
                reply = session.client.patiently(lambda: session.client.call("Lease", request, seconds=None))  # noqa: B023
                leased.add(reply, count)
                session.notify()
            else:
                session.wait_for_news(known, _LONGEST_WAIT_SECONDS)

    def _sequences_to_lease(self, leased: LeasedSequences) -> int:
        """Keep enough in hand to train through a restart of the host."""
        pacer = self._pacer
        if self._first_step is None or self._step >= self._total_steps:
            return 0
        by_time = _LEASE_AHEAD_SECONDS / pacer.update_seconds if pacer.update_seconds else 0
        by_size = _MOST_TOKENS_AHEAD / self._seq_length / pacer.sequences
        updates = max(2, int(min(by_time, by_size, _MOST_UPDATES_AHEAD, self._total_steps - self._step)))
        wanted = updates * pacer.sequences
        in_hand = len(leased)
        if in_hand >= max(2 * pacer.sequences, 0.9 * wanted):
            return 0
        # Doubling gives the first updates their sequences without a long transfer before them.
        count = min(wanted - in_hand, max(pacer.sequences, in_hand))
        if self._session.lockstep:
            return min(count, pacer.full * (self._total_steps - self._first_step) - leased.received)
        return count
