"""The host's side of the protocol, as a state machine with no sockets, threads, files or clock of its own.

Sites call `report`, `lease` and `contribute`, in any order and as often as they like. The host's loop calls `review`
several times a second. It asks `next_entry` for the next entry of the log, completes and writes it, and calls `logged`.

Each fragment has one current *turn*, which only an entry can replace. A contribution names the turn that it is for, so
one that is repeated or late can never be applied twice.
"""

import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, field

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import Refused, TryAgain, require
from highball.common.text import abbreviated_list, counted
from highball.data_parallel.outer.settings import SyncSettings
from highball.sites.host import lockstep
from highball.sites.host.ledger import Ledger
from highball.sites.host.link_choice import LinkChoice
from highball.sites.host.members import NO_INVITE, Members, Site, check_report
from highball.sites.host.turns import TurnSchedule
from highball.sites.layout import settings_from
from highball.sites.ranges import ENDLESS, RangeSet

_FEWEST_REPORT_SECONDS = 0.05
_REPORTS_PER_SECOND = 200  # From all sites together.
_QUIET_SECONDS = 2.0  # A sync does not wait for a site that has been silent for this long.
_GRACE_SHARE = 0.5  # Of the time that is left until the fragment's next turn.
_CLOSING_GRACE_SECONDS = 15.0
_DEADLINE = 8  # In grace periods.
_CLOSING_DEADLINE = 2
_HOPELESS_ROUNDS = 5  # When every site has been rejected for this long, the run pauses.
_MAX_TOKENS = 1 << 40  # In one contribution.


@dataclass(frozen=True)
class Rules:
    total_steps: int
    seq_length: int
    settings_digest: str
    min_sites: int = 1
    quorum: int | None = None
    lockstep: bool = False
    silence_seconds: float = 10.0  # After which a site is gone.
    # If set, the run's length is in tokens, and the step counts batches of this size from all sites together.
    sequences_per_step: int = 0


@dataclass
class _OpenSync:
    """What has arrived for one turn."""

    opened_at: float
    shares: dict[str, pb.Share] = field(default_factory=dict)  # By site id.
    arrived_at: dict[str, float] = field(default_factory=dict)
    quorum_at: float | None = None
    is_closed: bool = False


class HostProtocol:
    def __init__(self, rules: Rules, ledger: Ledger, choice: LinkChoice, host_id: str, step: int, now: float) -> None:
        """`step` is the highest that an earlier process of this host has announced."""
        self.rules = rules
        self.ledger = ledger
        self.members = Members()
        self.choice = choice
        self.step = ledger.step if rules.lockstep else min(max(step, ledger.step), max(rules.total_steps, ledger.step))
        self.trouble = ""  # Set this to pause the run for a reason of the host's own.
        self.log_bytes_per_second = 0.0
        self.first_readable = 0  # The host can no longer read the sequences before this one.
        self.step_seconds = 0.0  # Of the site that leads the run's step.
        self._host_id = host_id
        self._schedule = TurnSchedule(rules.total_steps, rules.lockstep)
        self._syncs: dict[int, _OpenSync] = {}  # By fragment.
        self._is_writing = False
        # After a restart, the sites that were in the run hold sequences that this process does not know of.
        self._awaited_names = ledger.recent_names
        self._awaited_until = now + rules.silence_seconds
        self._starting = 0
        self._sequences = self.step * rules.sequences_per_step  # That all sites have trained on.
        self._active: list[Site] = []
        self._pace_setter: Site | None = None
        self._shortage = ""
        self.review(now)

    @property
    def is_planned(self) -> bool:
        return self.ledger.plan.settings_digest == self.rules.settings_digest

    @property
    def finished(self) -> bool:
        return self.is_planned and self.ledger.finished

    @property
    def pause(self) -> str:
        return self.trouble or self._shortage

    @property
    def report_seconds(self) -> float:
        return max(_FEWEST_REPORT_SECONDS, len(self.members.sites) / _REPORTS_PER_SECOND)

    @property
    def stride(self) -> float:
        """The steps that pass during one update of the fastest site."""
        if not self.rules.sequences_per_step:
            return 1.0
        return (
            sum(s.sequences_per_second for s in self._active) * self.step_seconds / self.rules.sequences_per_step or 1.0
        )

    @property
    def longest_silence(self) -> float:
        return self.rules.silence_seconds + 2 * self.report_seconds

    @property
    def has_listeners(self) -> bool:
        """Whether any site may still need to hear that the run has ended."""
        members = self.members
        is_absent = self._awaited_names or self._starting or any(gone.may_return for gone in members.gone.values())
        return bool(members.sites or is_absent)

    def note_starting_site(self) -> None:
        """A site has asked for the description. It may download and build its model for long before it reports."""
        self._starting += not self.finished

    def note_started_site(self) -> None:
        self._starting = max(0, self._starting - 1)

    def directive(self) -> pb.Directive:
        """What all sites are told alike."""
        return pb.Directive(
            host=self._host_id,
            settings_digest=self.rules.settings_digest,
            step=self.step,
            entries=self.ledger.entries,
            turn_ids=[turn.id for _, turn in sorted(self.ledger.turns.items())] if self.is_planned else [],
            pause=self.pause,
            finished=self.finished,
            report_seconds=self.report_seconds,
            log_bytes_per_second=self.log_bytes_per_second,
        )

    def report(self, report: pb.SiteReport, invite: str, now: float) -> pb.Directive:
        check_report(report)
        if report.settings_digest != self.rules.settings_digest:  # The site will see that, and start again.
            return self.directive()
        if report.state == pb.SiteReport.LEAVING:
            if report.site in self.members.sites:
                self.members.remove(self.members.find(report.site, invite), "" if self.finished else "it was stopped")
            self._awaited_names.discard(report.name)
            return self.directive()
        site = self.members.hear(report, invite, self.ledger.committed, now)
        self._awaited_names.discard(site.name)
        if report.serial == 1:
            self.note_started_site()
        self._check_membership_of_lockstep(site)
        if site.report is report and site.is_training:
            self._count_sequences(site)
            self._follow(site, report.step)
        setter = self._pace_setter
        directive = self.directive()
        directive.name = site.name
        directive.leads = self._leads(site)
        directive.pace = _full_update_seconds(setter) if setter else 0
        directive.sets_pace = site is setter
        directive.revoked[:] = site.revoked.edges
        return directive

    def lease(self, request: pb.LeaseRequest, invite: str, now: float) -> RangeSet:
        site = self.members.find(request.site, invite)
        require(request.count > 0 and request.number > 0, "lease")
        if self.rules.lockstep:
            if not self.is_planned:
                raise TryAgain(self.pause)
            ranges = lockstep.sequences_for(self.ledger.plan, site.name, request, self.rules.total_steps)
            require(not ranges & RangeSet.of(0, self.first_readable), "first step")
            self.members.add_held(site, ranges)
            site.lease_number, site.lease = request.number, ranges
            return ranges
        if self.is_awaiting(now):
            raise TryAgain("The host has just restarted, and waits to hear which data the other sites hold.")
        return self.members.lease(site, request.number, request.count, self._used_up())

    def wanted_turn(self, contribution: pb.Contribution, invite: str) -> pb.Turn | None:
        """Check a contribution's header. Return its turn, or None if the host has it already or has no use for it."""
        self.members.find(contribution.site, invite)
        require(contribution.updates <= contribution.tokens <= _MAX_TOKENS, "number of tokens")
        require(contribution.loss_tokens <= _MAX_TOKENS, "number of tokens")
        require(RangeSet.from_message(contribution.ranges).size * self.rules.seq_length <= contribution.tokens, "data")
        turn = self.ledger.turns.get(contribution.fragment)
        if not self.is_planned or turn is None or turn.id != contribution.turn_id or turn.kind == pb.Turn.NONE:
            return None
        sync = self._syncs.get(turn.fragment)
        return None if sync and (sync.is_closed or contribution.site in sync.shares) else turn

    def contribute(self, contribution: pb.Contribution, invite: str, now: float) -> bool:
        """Note that a contribution's whole payload has arrived. Returns whether it will be used."""
        turn = self.wanted_turn(contribution, invite)
        if turn is None:
            return False
        site = self.members.find(contribution.site, invite)
        share = pb.Share(contribution=contribution, name=site.name, own_data=site.report.own_data, scale=1)
        share.contribution.ranges[:] = (RangeSet(list(contribution.ranges)) & site.held).edges
        sync = self._syncs.setdefault(turn.fragment, _OpenSync(math.inf))
        for earlier in [key for key, other in sync.shares.items() if other.name == site.name]:
            del sync.shares[earlier]  # From a process that this one has replaced.
        sync.shares[site.id] = share
        sync.arrived_at[site.id] = now
        self._follow(site, contribution.step)
        return True

    def review(self, now: float) -> None:
        """Act on the passing of time, and work out what depends on all the sites."""
        rules = self.rules
        for site in list(self.members.sites.values()):
            if now - site.heard_at > self.longest_silence:
                self.members.remove(site, f"it has been silent for {rules.silence_seconds:g} s", may_return=True)
        for sync in self._syncs.values() if self.trouble else ():  # Nobody can upload meanwhile.
            sync.opened_at = math.inf
            sync.quorum_at = None
        ready = [site for site in self.members.sites.values() if site.has_joined]
        quiet = _QUIET_SECONDS + 2 * self.report_seconds
        self._active = [s for s in ready if s.is_training and now - s.heard_at < quiet + 4 * s.report.round_trip]
        sound = [site for site in self._active if site.sequences_per_second and not site.is_rejected]
        self._pace_setter = max(sound, key=lambda site: site.sequences_per_second, default=None)
        leading = [
            site.report.update_seconds for site in self._active if self._leads(site) or site is self._pace_setter
        ]
        self.step_seconds = min(filter(None, leading), default=self.step_seconds)
        self._shortage = "" if self.step >= rules.total_steps else self._describe_shortage(ready, now)

    def expel(self, invites: Collection[str]) -> None:
        """Remove the sites whose invites are no longer among the valid ones."""
        for site in [
            site for site in self.members.sites.values() if site.invite != NO_INVITE and site.invite not in invites
        ]:
            self.members.remove(site, "its invite was revoked")
            for sync in self._syncs.values():
                if not sync.is_closed:
                    sync.shares.pop(site.id, None)

    def next_entry(self, now: float) -> pb.Entry | None:
        """Return the next entry, if one is due. A sync's still lacks its outcomes, rates, payload and checksums."""
        if self._is_writing or self.finished:
            return None
        entry = self._close_a_sync(now) if self.is_planned else self._plan(now)
        self._is_writing = entry is not None
        return entry

    def logged(self, entry: pb.Entry, now: float) -> None:
        """Take over an entry that is safely on disk. Only now may any site hear of it."""
        self._is_writing = False
        self.ledger.apply(entry)
        if entry.HasField("sync"):
            del self._syncs[entry.sync.turn.fragment]
        for share in entry.shares:
            if site := self.members.sites.get(share.contribution.site):
                site.outcome = share.outcome
                site.reason = share.reason
                site.rejections = site.rejections + 1 if site.is_rejected else 0
        self.review(now)

    def _follow(self, site: Site, step: int) -> None:
        if self._leads(site) or self.rules.total_steps == 1:  # Any update ends a run of one step.
            self.step = max(self.step, min(step, self.rules.total_steps))

    def _count_sequences(self, site: Site) -> None:
        """What a site had trained on before this process first heard of it is already in the step."""
        trained = site.report.trained
        if self.rules.sequences_per_step and site.counted is not None and not site.is_rejected:
            self._sequences += max(0, trained - site.counted)
            self.step = max(self.step, min(self._sequences // self.rules.sequences_per_step, self.rules.total_steps))
        site.counted = trained

    def _leads(self, site: Site) -> bool:
        """A site whose batch is reduced, or whose work is rejected, must not use up the run's steps."""
        if site.report.sequences < self.rules.sequences_per_step:
            return False
        if self._pace_setter in (None, site) or self.rules.lockstep:
            return True
        return site.report.sequences == site.report.full_sequences and not site.is_rejected

    def is_awaiting(self, now: float) -> bool:
        """Whether the host has just restarted, and sites that were in the run may yet report."""
        return bool(self._awaited_names) and now < self._awaited_until

    def _describe_shortage(self, ready: list[Site], now: float) -> str:
        rules = self.rules
        if ready and all(site.rejections >= _HOPELESS_ROUNDS * len(self.ledger.fragments) for site in ready):
            return (
                f"Every site's contributions keep being rejected, last for {ready[0].reason}. "
                "Start a site anew, or restart the host with a lower --lr."
            )
        if rules.lockstep and self.is_planned:
            missing = {member.name for member in self.ledger.plan.members} - {site.name for site in ready}
            is_short = missing and not self.is_awaiting(now)
            return f"Waiting for {abbreviated_list(sorted(missing))}, since the run is in lockstep." if is_short else ""
        needed = max(rules.min_sites, rules.quorum or 0)
        if len(ready) >= needed and not rules.lockstep:
            return ""
        if self.is_planned and self.is_awaiting(now):  # Sites that trained through a restart must not pause now.
            return ""
        if len(ready) < needed <= len(self.members.sites):
            return "Waiting for the sites that have joined to be ready."
        flag = "--min-sites" if needed == rules.min_sites else "--quorum"
        return f"Waiting for {counted(max(1, needed - len(ready)), 'more site')} ({flag} is {needed})."

    def _settings(self, now: float) -> SyncSettings | None:
        return self.choice.settings(list(self.members.sites.values()), self.step_seconds, now)

    def _plan(self, now: float) -> pb.Entry | None:
        ledger = self.ledger
        ready = sorted((site for site in self.members.sites.values() if site.has_joined), key=lambda site: site.name)
        is_over = self.step >= self.rules.total_steps
        if not is_over and len(ready) < self.rules.min_sites:
            return None
        settings = self._settings(now) or (self.choice.default if is_over else None)
        if settings is None:
            return None
        step = ledger.step if self.rules.lockstep else self.step
        plan = pb.Plan(settings_digest=self.rules.settings_digest, step=step)
        if self.rules.lockstep:
            plan.first_sequence = max((edge for covered in ledger.covered for edge in covered.edges), default=0)
            for site in ready:
                plan.members.add(name=site.name, sequences=0 if site.report.own_data else site.report.full_sequences)
        turns = self._schedule.first_turns(ledger, step, settings)
        return pb.Entry(number=ledger.entries + 1, step=step, plan=plan, turns=turns)

    def _close_a_sync(self, now: float) -> pb.Entry | None:
        for turn in sorted(self.ledger.turns.values(), key=lambda turn: turn.step):
            if turn.kind == pb.Turn.NONE or self.step < turn.step:
                continue
            sync = self._syncs.setdefault(turn.fragment, _OpenSync(now))
            sync.opened_at = min(sync.opened_at, now)
            if self._may_close(turn, sync, now):
                return self._close(turn, sync, now)
        return None

    def _may_close(self, turn: pb.Turn, sync: _OpenSync, now: float) -> bool:
        if self.rules.lockstep:
            names = {share.name for share in sync.shares.values()}
            return all(member.name in names for member in self.ledger.plan.members)
        is_closing = turn.kind == pb.Turn.CLOSING
        expected = [site for site in self.members.sites.values() if site.has_joined] if is_closing else self._active
        grace = self._grace_seconds(turn, expected)
        # A site may go on reporting while it sends nothing, so the wait for a quorum has a deadline too.
        may_do_without = self.step >= self.rules.total_steps or (sync.shares and not self.rules.quorum)
        if may_do_without and now > sync.opened_at + grace * (_CLOSING_DEADLINE if is_closing else _DEADLINE):
            return True
        if not self._has_quorum(sync, expected):
            return False
        sync.quorum_at = sync.quorum_at or now
        all_have_answered = all(site.id in sync.shares for site in expected) and not self.is_awaiting(now)
        return all_have_answered or now > sync.quorum_at + grace

    def _has_quorum(self, sync: _OpenSync, expected: list[Site]) -> bool:
        if self.rules.quorum:
            return len(sync.shares) >= self.rules.quorum
        speeds = {site.id: site.sequences_per_second for site in expected if not site.is_rejected}
        missing = sum(speed for key, speed in speeds.items() if key not in sync.shares)
        return bool(sync.shares) and (not missing or missing < sum(speeds.values()) / 2)

    def _grace_seconds(self, turn: pb.Turn, expected: list[Site]) -> float:
        """A share of the slack in a round, but enough for a site to end its update, hear of the turn, and upload."""
        transfer = statistics.median([site.report.sync_seconds for site in expected] or [0])
        least = 1.5 * self.step_seconds + 2 * self.report_seconds + transfer
        if turn.kind == pb.Turn.REGULAR:
            return max(least, _GRACE_SHARE * (turn.settings.sync_steps * self.step_seconds - transfer))
        # The closing sync is larger, comes for all fragments at once, and is a slow site's last chance.
        slowest = max((site.report.update_seconds for site in expected), default=0)
        return _CLOSING_GRACE_SECONDS + min(slowest, 10 * self.step_seconds) + self._closing_seconds(turn, expected)

    def _closing_seconds(self, turn: pb.Turn, expected: list[Site]) -> float:
        speeds = [site.report.up_mbit for site in expected if site.report.up_mbit]
        megabits = self.choice.trainable * turn.settings.quant_bits / 1e6
        return 2 * megabits / statistics.median_low(speeds) if speeds else 0.0

    def _close(self, turn: pb.Turn, sync: _OpenSync, now: float) -> pb.Entry:
        sync.is_closed = True
        ledger = self.ledger
        step = turn.step if self.rules.lockstep else self.step
        last = ledger.fragments[turn.fragment]
        steps_since = max(turn.settings.sync_steps, round((step - last.step) / self.stride))
        for key, share in sync.shares.items():
            share.held_seconds = now - sync.arrived_at[key]
            self._weigh(share, steps_since, has_missed=bool(last.names) and share.name not in last.names)
        return pb.Entry(
            number=ledger.entries + 1,
            step=step,
            sync=pb.Sync(turn=turn),
            shares=sorted(sync.shares.values(), key=lambda share: share.name),
            turns=[
                self._schedule.turn_after(
                    ledger, turn, step, self._settings(now) or settings_from(turn.settings), self.stride
                )
            ],
        )

    def _weigh(self, share: pb.Share, steps_since: int, has_missed: bool) -> None:
        """A contribution weighs as its tokens do. One that missed syncs is already larger, so it counts as one.

        The others have made much of its progress in the meantime, so it is also shortened to the length of one round's.
        """
        contribution = share.contribution
        rounds = max(1.0, contribution.updates / steps_since) if has_missed else 1.0
        share.weight = 1.0 if self.rules.lockstep else max(1.0, contribution.tokens / rounds)
        if rounds > 1.5 and not self.rules.lockstep:
            share.scale = rounds**-0.5

    def _check_membership_of_lockstep(self, site: Site) -> None:
        if not (self.rules.lockstep and self.is_planned) or self.finished:
            return
        if problem := lockstep.why_not_a_member(self.ledger.plan, site.name, site.report):
            self.members.remove(site, "it is not part of the lockstep", may_return=True)
            advice = "Join with the same --name, batch and data, or restart the host with other flags."
            raise Refused(f"{problem} {advice}")

    def first_needed_sequence(self) -> int:
        """No sequence before this one will be leased again."""
        plan = self.ledger.plan
        if self.rules.lockstep and self.is_planned:
            earliest = min(record.step for record in self.ledger.fragments)
            return plan.first_sequence + max(0, earliest - plan.step) * sum(m.sequences for m in plan.members)
        return (RangeSet.of(0, ENDLESS) - self._used_up()).edges[0]

    def _used_up(self) -> RangeSet:
        return self.ledger.committed | RangeSet.of(0, self.first_readable)


def _full_update_seconds(site: Site) -> float:
    return site.report.full_sequences / site.sequences_per_second if site.sequences_per_second else 0.0
