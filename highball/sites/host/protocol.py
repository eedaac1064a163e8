"""The host's side of the protocol, as a state machine with no sockets, threads, files or clock of its own.

Sites call `report`, `lease` and `contribute`, in any order and as often as they like. The host's loop calls `review`
several times a second. It asks `next_entry` for the next entry of the log, completes and writes it, and calls `logged`.

Each fragment has one current *turn*, which only an entry can replace. A contribution names the turn that it is for, so
one that is repeated or late can never be applied twice.

So one sync goes through `contribute`, `next_entry`, `GlobalModel.log` and `logged`. It closes once a quorum has
contributed and a grace period has passed, and each contribution weighs as its tokens do; the `Policy` decides both. The
log's record of a contribution is its *share*. An entry is a sync, or a plan that sets the turns of all fragments.
"""

import math
import zlib
from collections import deque
from collections.abc import Collection, Sequence

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import require
from highball.sites.host.asynchronous import Asynchronous
from highball.sites.host.evaluation import Evaluation
from highball.sites.host.leases import Lease
from highball.sites.host.ledger import Ledger
from highball.sites.host.link_choice import LinkChoice
from highball.sites.host.lockstep import Lockstep
from highball.sites.host.members import NO_INVITE, REVOKED, Site, check_report
from highball.sites.host.names import owner_of
from highball.sites.host.pace import Pace
from highball.sites.host.pauses import reason_for_leaving
from highball.sites.host.policy import HostState, OpenSync, Policy
from highball.sites.host.rules import Rules
from highball.sites.ranges import HOST_DATA, RangeSet

_SCORING = "Training begins once the pairs have been scored with the starting model."
_MOST_METRICS = 8
_PAUSED = "The run's owner has paused it."
_HOPELESS_ROUNDS = 5  # When every site has been rejected for this long, the run pauses.
_MAX_TOKENS = 1 << 40  # In one contribution.
_RATE_WINDOW_SECONDS = 60.0
_RATE_WINDOW_ROUNDS = 2
_REDIAL_SECONDS = 3.0  # Every site that is waiting for a restarted host reaches it within this.


class HostProtocol:
    def __init__(self, rules: Rules, ledger: Ledger, choice: LinkChoice, host_id: str, now: float) -> None:
        self.state = HostState(rules, ledger, choice, now)
        self.rules = rules
        self.ledger = ledger
        self.members = self.state.members
        self.progress = self.state.progress
        self.pace = Pace()
        self.trouble = ""  # Set this to pause the run for a reason of the host's own.
        self.is_paused_by_owner = False
        self.evaluation: Evaluation | None = None  # Set this to give the sites one to do.
        self.has_diverged = False
        self.is_scoring = False  # While this is set, the run stands still at its starting weights.
        self._host_id = host_id
        self._lockstep = Lockstep(self.state)
        self._asynchronous = Asynchronous(self.state)
        self._recent_syncs: deque[tuple[float, int]] = deque()  # The time and size of each.
        self._is_writing = False
        self._starting = 0
        self._redialling_until = -math.inf
        self._shortage = ""
        self._reviewed_at = -math.inf
        self.review(now)

    @property
    def finished(self) -> bool:
        return self.state.is_planned and self.ledger.plan.is_end

    @property
    def is_in_lockstep(self) -> bool:
        """A run that is told to finish leaves the lockstep, as one does that has lost work."""
        if self.rules.stop_at is not None:
            return False
        return self.rules.lockstep and (not self.state.is_planned or bool(self.ledger.plan.members))

    @property
    def policy(self) -> Policy:
        return self._lockstep if self.is_in_lockstep else self._asynchronous

    @property
    def is_advancing(self) -> bool:
        return bool(self.state.active) and not (self.pause or self.finished)

    @property
    def seconds_left(self) -> float | None:
        return self.pace.seconds_left(self.progress.last_step) if self.is_advancing else None

    @property
    def pause(self) -> str:
        if self.is_paused_by_owner and not (self.trouble or self.finished):
            return _PAUSED
        return self.trouble or (_SCORING if self.is_scoring else self._shortage)

    @property
    def has_sync_under_way(self) -> bool:
        """Whether the global weights may still change, even though no site trains any more."""
        owed = {fragment for site in self.state.active for fragment in site.report.owed}
        turns = [turn for turn in self.ledger.turns.values() if turn.fragment in owed and turn.kind != pb.Turn.NONE]
        return self._is_writing or any(self.policy.is_due(turn) for turn in turns)

    @property
    def longest_silence(self) -> float:
        return self.rules.silence_seconds + 2 * self.state.report_seconds

    @property
    def log_bytes_per_second(self) -> float:
        """Sites compare the log's growth with their links, to tell whether they can ever catch up."""
        recent = self._recent_syncs
        if len(recent) <= len(self.ledger.fragments) or recent[-1][0] == recent[0][0]:
            return 0.0
        return (sum(size for _, size in recent) - recent[0][1]) / (recent[-1][0] - recent[0][0])

    def note_listening(self, now: float) -> None:
        """The log does not name a site that was paused, or only starting, when the host was restarted."""
        if self.ledger.entries:
            self._redialling_until = now + _REDIAL_SECONDS

    def has_listeners(self, now: float) -> bool:
        """Whether any site may still need to hear that the run has ended."""
        may_return = any(gone.may_return for gone in self.members.gone.values()) or now < self._redialling_until
        is_absent = self.state.awaited_names or self._starting or may_return or self.members.pauses.has_listeners
        return bool(self.members.sites or is_absent)

    def first_needed_sequence(self) -> int:
        """No sequence before this one will be leased again."""
        return (HOST_DATA - self.ledger.committed).edges[0]

    def change_rules(self, rules: Rules, now: float) -> None:
        """Call this only between two entries. The sites go on as they are, so `settings_digest` must stay."""
        assert not self._is_writing and rules.settings_digest == self.rules.settings_digest
        self.rules = rules
        self.state.change_rules(rules)
        self._reviewed_at = -math.inf
        self.review(now)

    def note_starting_site(self) -> None:
        """A site has asked for the description. It may download and build its model for long before it reports."""
        self._starting += not self.finished

    def note_started_site(self) -> None:
        self._starting = max(0, self._starting - 1)

    def directive(self, report: pb.SiteReport, site: Site | None = None) -> pb.Directive:
        """Answer a report. Without a `site`, the answer has only what all are told alike."""
        turns = sorted(self.ledger.turns.items()) if self.state.is_planned else []
        must_evaluate = site and self.evaluation and self.evaluation.is_for(site)
        directive = pb.Directive(
            host=self._host_id,
            settings_digest=self.rules.settings_digest,
            live=self.rules.live if report.live_digest != self.rules.live.digest else None,
            name=site.name if site else report.name,
            entries=self.ledger.entries,
            turn_ids=[turn.id for _, turn in turns],
            finished=self.finished and not must_evaluate,
            pause=self.pause,
            has_trouble=bool(self.trouble),
            has_diverged=self.has_diverged,
            report_seconds=self.state.report_seconds,
            log_bytes_per_second=self.log_bytes_per_second,
            seconds_left=self.seconds_left,
            is_partner_paused=self.members.pauses.is_partner_paused(report),
        )
        self.policy.direct(directive, site)
        return directive

    def report(self, report: pb.SiteReport, invite: str, now: float) -> pb.Directive:
        check_report(report, len(self.ledger.fragments))
        self.members.refuse_if_kicked(report)
        known = self.members.sites.get(report.site)
        if report.HasField("pause"):
            self.hear_of_pause(report, known.name if known else None, invite, now)
        if report.settings_digest != self.rules.settings_digest:  # The site will see that, and start again.
            return self.directive(report)
        if report.state == pb.SiteReport.LEFT:
            if known:
                reason = "" if self.finished else reason_for_leaving(report)
                self.members.remove(self.members.find(report.site, invite), reason)
            self.state.awaited_names.discard(known.name if known else report.name)
            self.review(now)
            return self.directive(report)
        before = known.report if known else report
        site = self.members.hear(report, invite, now)
        self.state.awaited_names.discard(site.name)
        if not known:
            self.note_started_site()
        if site.report is report:
            self.state.leases.hear(site)
            self.progress.count(site)
            self.policy.hear(site, max(0, report.updates - before.updates))
            if not known or (report.state, report.is_idle) != (before.state, before.is_idle):
                self.review(now)
        return self.directive(report, site)

    def hear_of_pause(self, report: pb.SiteReport, name: str | None, invite: str, now: float) -> None:
        """`name` is the site's in the run, if it is leaving with this report."""
        require(report.state == pb.SiteReport.LEFT, "state")
        members = self.members
        if earlier := members.pauses.find(report):
            name = name or earlier.name
        elif name is None:  # It was paused while it started, or before this host did.
            self.note_started_site()
            name = members.names.choose(report, {site.name for site in members.sites.values()})
        members.pauses.hear(report, name, invite, now)
        self.state.awaited_names.discard(name)

    def lease(self, request: pb.LeaseRequest, invite: str, now: float) -> Lease:
        site = self.members.find(request.site, invite)
        require(request.count > 0 and request.number > 0, "lease")
        return self.policy.lease(site, request, now)

    def evaluate(self, request: pb.EvaluationRequest, invite: str, now: float) -> RangeSet:
        """Take a site's result, and return the held-out sequences that it is to evaluate next."""
        site = self.members.find(request.site, invite)
        if self.evaluation is None:
            return RangeSet()
        site.progress_at = now
        return self.evaluation.exchange(request, site, max(1, len(self.state.active)), now)

    def wanted_turn(self, contribution: pb.Contribution, invite: str, now: float) -> pb.Turn | None:
        """Check the header of an upload that is arriving. Return its turn, or None if the host has no use for it."""
        site = self.members.find(contribution.site, invite)
        require(contribution.updates <= contribution.tokens <= _MAX_TOKENS, "number of tokens")
        require(contribution.loss_tokens <= _MAX_TOKENS, "number of tokens")
        require(len(contribution.metrics) <= _MOST_METRICS, "list of metrics")
        require(RangeSet.from_message(contribution.ranges).size * self.rules.seq_length <= contribution.tokens, "data")
        turn = self.ledger.turns.get(contribution.fragment)
        if not self.state.is_planned or turn is None or turn.id != contribution.turn_id or turn.kind == pb.Turn.NONE:
            return None
        sync = self.state.syncs.get(turn.fragment)
        if sync and (sync.is_closed or contribution.site in sync.shares):
            return None
        site.progress_at = now
        return turn

    def contribute(
        self, contribution: pb.Contribution, invite: str, now: float, stages: Sequence[pb.Stage] = ()
    ) -> bool:
        """Note that a contribution's whole payload has arrived. Returns whether it will be used."""
        turn = self.wanted_turn(contribution, invite, now)
        if turn is None:
            return False
        site = self.members.find(contribution.site, invite)
        ranges = RangeSet(list(contribution.ranges))
        own = self.progress.untrained_own(site) if site.report.HasField("own_data") else RangeSet()
        share = pb.Share(contribution=contribution, name=site.name, own_data=bool(ranges - HOST_DATA), scale=1)
        share.contribution.ranges[:] = (ranges & (site.held | own)).edges
        share.owner = owner_of(site.report)
        share.chose_name = site.report.chose_name
        share.stages.extend(stages)
        for name, owner in [(stage.name, stage.owner) for stage in stages] or [(share.name, share.owner)]:
            self.members.names.hold(name, owner)
        if site.has_own_data:
            share.own.CopyFrom(site.report.own_data)
        sync = self.state.syncs.setdefault(turn.fragment, OpenSync())
        if earlier := sync.ids_by_name.get(site.name):  # From a process that this one has replaced.
            sync.shares.pop(earlier, None)
        sync.ids_by_name[site.name] = site.id
        sync.shares[site.id] = share
        sync.arrived_at[site.id] = now
        self.policy.receive(site, turn, share)
        return True

    def review(self, now: float) -> None:
        """Act on the passing of time, and work out what depends on all the sites. With many, this is rationed."""
        if now < self._reviewed_at + self.members.seconds_between_looks:
            return
        self._reviewed_at = now
        state = self.state
        longest_silence = self.longest_silence
        for site in list(self.members.sites.values()):
            if now - site.heard_at > longest_silence:
                self.members.remove(site, f"it has been silent for {self.rules.silence_seconds:g} s", may_return=True)
        self.members.pauses.review(longest_silence, now)
        for sync in state.syncs.values() if self.trouble else ():  # Nobody can upload meanwhile.
            sync.due_at = math.inf
            sync.quorum_at = None
        quiet = self.members.quiet_seconds
        training = [site for site in self.members.sites.values() if site.is_training]
        state.active = [site for site in training if now - site.heard_at < quiet + 4 * site.report.round_trip]
        self.policy.review(bool(self.pause), now)
        self.progress.review(state.active)
        state.leases.review()
        self._shortage = "" if self.finished else self._hopelessness() or self.policy.shortage(now)
        speed = self.progress.steps_per_second if self.is_advancing else 0.0
        self.pace.note(self.policy.position, self.progress.last_step, speed, now)

    def expel(self, invites: Collection[str]) -> None:
        """Remove the sites whose invites are no longer among the valid ones."""
        for site in list(self.members.sites.values()):
            if site.invite != NO_INVITE and site.invite not in invites:
                self.remove(site, REVOKED)

    def remove(self, site: Site, reason: str) -> None:
        """Remove a site for good, with whatever it has sent that is not in the log."""
        self.members.remove(site, reason)
        self.withdraw(site)

    def withdraw(self, site: Site) -> None:
        """Take a site's contributions out of the open syncs."""
        for sync in self.state.syncs.values():
            if not sync.is_closed:
                sync.shares.pop(site.id, None)

    def next_entry(self, now: float) -> pb.Entry | None:
        """Return the next entry, if one is due. A sync's still lacks its outcomes, rates, payload and checksums."""
        if self._is_writing or self.finished or self.is_scoring:
            return None
        entry = self._close_a_sync(now) or self._plan(now)
        if entry:
            self._is_writing = True
            entry.number = self.ledger.entries + 1
            entry.follows = self.ledger.history
            entry.history = zlib.crc32(self._host_id.encode(), entry.follows)
        return entry

    def logged(self, entry: pb.Entry, now: float) -> None:
        """Take over an entry that is safely on disk. Only now may any site hear of it."""
        self._is_writing = False
        self.ledger.apply(entry)
        if entry.HasField("plan"):
            self.state.is_plan_void = False
        for turn in entry.turns:
            self.state.syncs.pop(turn.fragment, None)
        self.progress.count_all(entry)
        if entry.HasField("sync"):
            self._note_outcomes(entry)
            self._note_size(entry, now)
        self._reviewed_at = -math.inf
        self.review(now)

    def _hopelessness(self) -> str:
        ready = self.state.ready
        if not ready or any(site.rejections < _HOPELESS_ROUNDS * len(self.ledger.fragments) for site in ready):
            return ""
        return (
            f"Every site's contributions keep being rejected, last for {ready[0].reason}. "
            "Start a site anew, or lower the rate with `highball control set --lr`."
        )

    def _plan(self, now: float) -> pb.Entry | None:
        entry = self.policy.plan(now)
        if entry:
            entry.plan.digest = self.rules.plan_digest
            entry.plan.step = self.ledger.step
        return entry

    def _close_a_sync(self, now: float) -> pb.Entry | None:
        for turn in sorted(self.ledger.turns.values(), key=lambda turn: turn.clock):
            sync = self.state.syncs.get(turn.fragment)
            if sync and (entry := self.policy.close(turn, sync, now)):
                sync.is_closed = True
                for key, share in sync.shares.items():
                    share.held_seconds = now - sync.arrived_at[key]
                entry.sync.turn.CopyFrom(turn)
                entry.shares.extend(sorted(sync.shares.values(), key=lambda share: share.name))
                return entry
        return None

    def _note_outcomes(self, entry: pb.Entry) -> None:
        shares = {share.contribution.site: share for share in entry.shares}
        for site in self.members.sites.values():
            if share := shares.get(site.id):
                site.outcome = share.outcome
                site.reason = share.reason
                site.rejections = site.rejections + 1 if site.is_rejected else 0
                site.misses = 0
            elif self.progress.has_work_for(site, entry.sync.turn.fragment):
                site.misses += 1

    def _note_size(self, entry: pb.Entry, now: float) -> None:
        recent = self._recent_syncs
        if entry.sync.turn.kind == pb.Turn.REGULAR:
            recent.append((now, entry.sync.payload_bytes))
        kept = _RATE_WINDOW_ROUNDS * len(self.ledger.fragments)
        while len(recent) > kept and recent[0][0] < now - _RATE_WINDOW_SECONDS:
            recent.popleft()
