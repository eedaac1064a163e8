"""The default policy: sites train at their own pace, and a sync waits only briefly for a late one.

The *clock* counts the updates of the fastest site. It says when a fragment's turn is due, and nothing else.

The run has three phases, and a plan in the log begins each. It takes *regular* syncs while any site has something to
train on. Then it takes *closing* syncs, which collect what the sites still hold. If work turns out to be lost, it goes
back to regular syncs while that is trained again. It *ends* when the ledger has all of the planned work, or all that
the sites had trained when the run reached the step at which its owner told it to finish.
"""

import math

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import TryAgain
from highball.common.text import abbreviated_list, counted
from highball.data_parallel.outer.settings import SyncSettings
from highball.sites.host import absence, quorum, turns
from highball.sites.host.leases import Lease
from highball.sites.host.members import Site
from highball.sites.host.policy import HostState, OpenSync, Policy
from highball.sites.sync_messages import settings_from

_MISSED_ROUNDS = 3  # After which the run no longer counts on a site's work.


class Asynchronous(Policy):
    has_stale_contributions = True

    def __init__(self, state: HostState) -> None:
        super().__init__(state)
        self._clock = state.ledger.clock
        self._fastest: Site | None = None
        self._overdue: set[Site] = set()
        self._is_closing: bool | None = None  # What sites are told until the next review. It takes a look at them all.
        self._closed_tokens: dict[int, int] = {}  # By fragment: those of this phase's closing syncs.
        self._stopped_at: float | None = None  # Since when the run has been at the end that its owner has set.

    @property
    def position(self) -> float:
        """It counts the work that sites hold, and so is usually ahead of the ledger's step."""
        return self._state.progress.position

    def steps_of(self, entry: pb.Entry) -> tuple[int, int]:
        committed = self._state.ledger.step
        return min(committed, math.floor(self.position)), max(committed, math.ceil(self.position))

    def hear(self, site: Site, new_updates: int) -> None:
        if self._fastest is None or site is self._fastest:
            self._clock += new_updates
            if new_updates and site.report.update_seconds:  # That of a site which hangs says nothing about a step.
                self._state.step_seconds = site.report.update_seconds

    def direct(self, directive: pb.Directive, site: Site | None) -> None:
        progress = self._state.progress
        directive.clock = self._clock
        directive.position = progress.position
        if self._is_closing is None:
            self._is_closing = self._is_out_of_work()
        directive.is_closing = self._is_closing
        if site:
            directive.sequences = progress.batch_of(site)
            directive.steps_per_sequence = progress.steps_per_sequence(site)
            directive.revoked[:] = self._state.leases.revoked_from(site).edges
            directive.own[:] = progress.own_sequences(site).edges

    def lease(self, site: Site, request: pb.LeaseRequest, now: float) -> Lease:
        if self._state.is_awaiting(now):
            raise TryAgain("The host has just restarted, and waits to hear which data the other sites hold.")
        return self._state.leases.grant(site, request, now)

    def receive(self, site: Site, turn: pb.Turn, share: pb.Share) -> None:
        share.missed_steps = self._state.progress.missed_steps(site, turn.fragment)
        if share.contribution.is_urgent:
            self._clock = max(self._clock, turn.clock)

    def review(self, is_paused: bool, now: float) -> None:
        state = self._state
        sites = state.members.sites.values()
        self._is_closing = None
        self._stopped_at = (self._stopped_at or now) if state.progress.has_stopped else None
        is_closing = self._kind == pb.Turn.CLOSING
        for site in sites:
            is_waited_for = is_closing and any(not self._has_arrived(site, fragment) for fragment in site.report.owed)
            is_resting = site.is_training and site.report.is_idle and not is_waited_for
            if is_paused or is_resting or not site.has_joined:
                site.progress_at = now
        self._overdue = {site for site in sites if quorum.is_overdue(state, site, now)}
        for site in sites:
            keeps_missing = site.misses >= _MISSED_ROUNDS * len(state.ledger.fragments)
            site.is_doubtful = site.is_rejected or keeps_missing or site in self._overdue
        measured = [site for site in state.active if site.is_working and site.sequences_per_second]
        if state.progress.held_back:  # Sites without their own data may have to wait, and then set no pace.
            measured = [site for site in measured if site.has_own_data] or measured
        self._fastest = max(measured, key=lambda site: (not site.is_doubtful, site.sequences_per_second), default=None)

    def is_due(self, turn: pb.Turn) -> bool:
        return self._clock >= turn.clock

    def shortage(self, now: float) -> str:
        state = self._state
        rules = state.rules
        needed = 1 if rules.lockstep else max(rules.min_sites, rules.quorum or 0)
        ready = len(state.ready)
        if self._is_complete and self._is_out_of_work() and (reason := self._reason_not_to_end(now)):
            return reason
        if ready >= needed or (state.progress.is_all_trained and (ready or self._is_complete)):
            return ""
        if state.is_planned and state.is_awaiting(now):  # Sites that trained through a restart must not pause now.
            return ""
        if needed <= sum(not site.is_leaving for site in state.members.sites.values()):
            return "Waiting for the sites that have joined to be ready."
        flag = "--quorum" if needed == rules.quorum != rules.min_sites else "--min-sites"
        return f"Waiting for {counted(needed - ready, 'more site')} ({flag} is {needed})."

    def plan(self, now: float) -> pb.Entry | None:
        state = self._state
        ledger = state.ledger
        kind = self._wanted_kind(now)
        if kind is None or (kind == self._kind and kind != pb.Turn.NONE):
            return None
        settings = self._settings(now)
        if settings is None and kind == pb.Turn.REGULAR:
            return None
        settings = settings or state.choice.default
        entry = pb.Entry(clock=self._clock, plan=pb.Plan(length=state.progress.length, is_end=kind == pb.Turn.NONE))
        for fragment, record in enumerate(ledger.fragments):
            if kind == pb.Turn.REGULAR:
                due = turns.first_due(fragment, self._clock, settings)
                entry.turns.append(turns.regular_turn(ledger, fragment, due, settings, record.syncs))
            elif kind == pb.Turn.CLOSING:
                entry.turns.append(self._closing_turn(fragment, settings, record.syncs))
            else:
                entry.turns.append(turns.no_turn(ledger, fragment))
        self._closed_tokens.clear()
        return entry

    def close(self, turn: pb.Turn, sync: OpenSync, now: float) -> pb.Entry | None:
        state = self._state
        if self._clock < turn.clock and turn.kind == pb.Turn.REGULAR:
            return None
        if not quorum.may_close(state, turn, sync, now):
            return None
        self._weigh(turn, list(sync.shares.values()))
        settings = settings_from(turn.settings)
        if turn.kind == pb.Turn.CLOSING:
            following = self._closing_turn(turn.fragment, settings, turn.round + 1)
        else:
            settings = self._settings(now) or settings
            due = max(turns.next_due(state.ledger, turn.fragment, settings), self._clock + 1)
            following = turns.regular_turn(state.ledger, turn.fragment, due, settings, turn.round + 1)
        return pb.Entry(clock=self._clock, turns=[following])

    @property
    def _kind(self) -> int | None:
        """Of the current turns, which is the same for all fragments."""
        return self._state.ledger.turns[0].kind if self._state.is_planned else None

    @property
    def _is_complete(self) -> bool:
        progress = self._state.progress
        return progress.has_stopped or self._state.ledger.is_complete(progress.length)

    def _awaited_sites(self) -> list[Site]:
        """Those for which a phase waits."""
        sites = self._state.members.sites.values()
        return [site for site in sites if (site.is_training or site.is_leaving) and site not in self._overdue]

    def _is_out_of_work(self) -> bool:
        """A site's word that it is idle may be old, so this also checks that there is nothing to give it."""
        state = self._state
        if any(site.is_working and site not in self._overdue for site in state.members.sites.values()):
            return False
        sites = [site for site in self._awaited_sites() if not site.is_leaving]
        return not any(state.leases.has_any_for(site) or state.progress.own_sequences(site) for site in sites)

    def _wanted_kind(self, now: float) -> int | None:
        """Return the kind of turns that the run needs, or None if that is not clear yet."""
        state = self._state
        if not self._is_out_of_work():
            has_begun = state.is_planned or len(state.ready) >= state.rules.min_sites
            return pb.Turn.REGULAR if has_begun and any(site.is_working for site in state.active) else None
        if state.is_awaiting(now):
            return None
        sites = self._awaited_sites()
        if any(site.report.owed for site in sites):
            return pb.Turn.CLOSING
        if not self._is_complete or self._reason_not_to_end(now):
            return None
        if sites and self._kind != pb.Turn.CLOSING:  # They still hold what compression has left out.
            return pb.Turn.CLOSING
        have_heard = all(site.report.entries >= min(turn.id for turn in state.ledger.turns.values()) for site in sites)
        return pb.Turn.NONE if have_heard else None

    def _reason_not_to_end(self, now: float) -> str:
        """Say which absent sites a run that is otherwise complete is waiting for, if any."""
        state = self._state
        if state.rules.stop_at is None:
            names = abbreviated_list(absence.absent_with_own_data(state))
            advice = "The run's owner can end it without that, with `highball control finish`."
            return names and f"Waiting for {names}, whose own data is not all in the model yet. {advice}"
        patience = state.rules.return_seconds
        if now > (self._stopped_at or now) + patience:
            return ""
        names = abbreviated_list(absence.absent_with_work(state, now))
        return names and f"Waiting up to {patience:g} s for {names}, whose last work has not arrived."

    def _has_arrived(self, site: Site, fragment: int) -> bool:
        return fragment in self._state.syncs and site.id in self._state.syncs[fragment].shares

    def _settings(self, now: float) -> SyncSettings | None:
        state = self._state
        return state.choice.settings(list(state.members.sites.values()), state.step_seconds, now)

    def _closing_turn(self, fragment: int, settings: SyncSettings, round: int) -> pb.Turn:
        return turns.closing_turn(self._state.ledger, fragment, self._clock, settings, round, quorum.CLOSING_BITS)

    def _weigh(self, turn: pb.Turn, shares: list[pb.Share]) -> None:
        """A contribution weighs as its tokens do.

        One that has missed syncs and spans r rounds is already larger, so it weighs as tokens / r. The others have made
        much of its progress in the meantime, so it is also scaled by 1 / √r.
        One that missed a closing sync gets the weight that it would have had there.
        """
        last = self._state.ledger.fragments[turn.fragment]
        interval = max(turn.settings.sync_steps, self._clock - last.clock)
        tokens = sum(share.contribution.tokens for share in shares)
        closed_before = self._closed_tokens.get(turn.fragment, 0)
        for share in shares:
            has_missed = bool(last.names) and share.name not in last.names
            rounds = max(1.0, share.contribution.updates / interval) if has_missed else 1.0
            share.weight = max(1.0, share.contribution.tokens / rounds)
            if has_missed and closed_before and tokens:
                share.scale = tokens / (tokens + closed_before)
            elif rounds > 1.5:
                share.scale = rounds**-0.5
        if turn.kind == pb.Turn.CLOSING:
            self._closed_tokens[turn.fragment] = closed_before + tokens
