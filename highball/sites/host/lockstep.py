"""--lockstep: every member takes every update, and every sync waits for all of them.

Who trains on what follows from the plan, which is an entry of the log. The clock is the run's step. If work was lost
on the way, the run's last plan has no members, and the asynchronous policy has that work trained again.
"""

from highball.comm.compression.format import UNQUANTIZED
from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import Refused, TryAgain, require
from highball.common.text import abbreviated_list, counted
from highball.data_parallel.outer.settings import SyncSettings
from highball.data_parallel.outer.sync_rules import is_too_late
from highball.sites.host import turns
from highball.sites.host.leases import Lease
from highball.sites.host.ledger import has_fixed_work
from highball.sites.host.members import Site
from highball.sites.host.policy import OpenSync, Policy
from highball.sites.ranges import HOST_DATA, RangeSet
from highball.training.batches import shortened


class Lockstep(Policy):
    has_stale_contributions = False

    @property
    def position(self) -> float:
        return self._state.ledger.step

    def steps_of(self, entry: pb.Entry) -> tuple[int, int]:
        return self._state.ledger.fragments[entry.sync.turn.fragment].clock, entry.clock

    def hear(self, site: Site, new_updates: int) -> None:
        state = self._state
        if state.is_planned and (problem := _why_not_a_member(state.ledger.plan, site)):
            state.members.remove(site, "it is not part of the lockstep", may_return=True)
            advice = "Join with the same --name, batch and data, or restart the host with other flags."
            raise Refused(f"{problem} {advice}")

    def direct(self, directive: pb.Directive, site: Site | None) -> None:
        """The position is where a member begins: at the last step that every fragment has synced."""
        ledger = self._state.ledger
        directive.lockstep = True
        directive.position = min(record.clock for record in ledger.fragments)
        if site and site.report.HasField("own_data"):
            directive.own[:] = self._state.progress.untrained_own(site).edges

    def lease(self, site: Site, request: pb.LeaseRequest, now: float) -> Lease:
        if not self._state.is_planned:
            raise TryAgain(self.shortage(now))
        lease = _lease_for(self._state.ledger.plan, site.name, request)
        site.lease_number = max(site.lease_number, request.number)
        site.on_the_way[request.number] = lease.sequences
        return lease

    def receive(self, site: Site, turn: pb.Turn, share: pb.Share) -> None:
        share.weight = 1.0

    def review(self, is_paused: bool, now: float) -> None:
        """Time decides nothing here."""

    def is_due(self, turn: pb.Turn) -> bool:
        return all(site.report.step >= turn.clock for site in self._state.ready)

    def shortage(self, now: float) -> str:
        state = self._state
        if state.is_planned:
            missing = {member.name for member in state.ledger.plan.members} - {site.name for site in state.ready}
            is_short = missing and not state.is_awaiting(now)
            return f"Waiting for {abbreviated_list(sorted(missing))}, since the run is in lockstep." if is_short else ""
        needed = state.rules.min_sites
        if len(state.members.sites) >= needed:
            return "Waiting for the sites that have joined to be ready."
        return f"Waiting for {counted(needed - len(state.ready), 'more site')} (--min-sites is {needed})."

    def plan(self, now: float) -> pb.Entry | None:
        state = self._state
        ledger = state.ledger
        if state.is_planned:
            if any(turn.kind != pb.Turn.NONE for turn in ledger.turns.values()):
                return None
            is_complete = ledger.is_complete(ledger.plan.length)
            return self._entry(pb.Plan(length=ledger.plan.length, is_end=is_complete), [])
        plan = pb.Plan(length=state.rules.length)
        steps_left = max(0, plan.length.total_steps - ledger.step)
        if steps_left and len(state.ready) < state.rules.min_sites:
            return None
        for site in sorted(state.ready, key=lambda site: site.name) if steps_left else ():
            plan.members.add(name=site.name, sequences=_sequences_of(site))
        per_update = sum(member.sequences for member in plan.members)
        plan.length.batch = per_update or plan.length.batch
        plan.length.first_sequence = max((RangeSet.union(ledger.covered) & HOST_DATA).edges, default=0)
        if not has_fixed_work(plan.length):
            plan.length.sequences = plan.length.first_sequence + steps_left * per_update
        first_turns = [
            self._turn(fragment, turns.first_due(fragment, ledger.step, self._settings), record.syncs)
            for fragment, record in enumerate(ledger.fragments if steps_left else ())
        ]
        return self._entry(plan, first_turns)

    def close(self, turn: pb.Turn, sync: OpenSync, now: float) -> pb.Entry | None:
        ledger = self._state.ledger
        names = {share.name for share in sync.shares.values()}
        if not all(member.name in names for member in ledger.plan.members):
            return None
        if turn.kind == pb.Turn.CLOSING:
            following = turns.no_turn(ledger, turn.fragment)
        elif any(other.kind != pb.Turn.REGULAR for other in ledger.turns.values()):
            following = self._closing_turn(turn.fragment, turn.round + 1)
        else:
            due = turns.next_due(ledger, turn.fragment, self._settings)
            following = self._turn(turn.fragment, due, turn.round + 1)
        return pb.Entry(clock=turn.clock, turns=[following])

    @property
    def _settings(self) -> SyncSettings:
        return self._state.choice.default

    def _entry(self, plan: pb.Plan, first_turns: list[pb.Turn]) -> pb.Entry:
        ledger = self._state.ledger
        none = [turns.no_turn(ledger, fragment) for fragment in range(len(ledger.fragments))]
        return pb.Entry(clock=ledger.step, plan=plan, turns=first_turns or none)

    def _turn(self, fragment: int, due: int, round: int) -> pb.Turn:
        """As in a fixed job, a sync counts only if it is applied before the run ends."""
        if is_too_late(due, self._state.rules.length.total_steps, self._settings):
            return self._closing_turn(fragment, round)
        return turns.regular_turn(self._state.ledger, fragment, due, self._settings, round)

    def _closing_turn(self, fragment: int, round: int) -> pb.Turn:
        """It is exact, as in a fixed job."""
        last_step = self._state.rules.length.total_steps
        return turns.closing_turn(self._state.ledger, fragment, last_step, self._settings, round, UNQUANTIZED)


def _sequences_of(site: Site) -> int:
    """The host's sequences that a member takes in each update."""
    return 0 if site.report.HasField("own_data") else site.report.full_sequences


def _why_not_a_member(plan: pb.Plan, site: Site) -> str | None:
    sizes = {member.name: member.sequences for member in plan.members}
    if site.name not in sizes:
        return f"the run is in lockstep between {abbreviated_list(sizes)}, and {site.name} is not one of them."
    if sizes[site.name] != _sequences_of(site):
        return f"the run is in lockstep, and {site.name} began with {sizes[site.name]} of its sequences an update."
    return None


def _lease_for(plan: pb.Plan, name: str, request: pb.LeaseRequest) -> Lease:
    """The members take consecutive parts of each update's sequences, in the order of their names.

    They share a short last update as the replicas of a fixed job do.
    """
    length = plan.length
    sizes = {member.name: member.sequences for member in plan.members}
    require(sizes.get(name) and plan.step <= request.first_step <= length.total_steps, "first step")
    per_update = sum(sizes.values())
    passed, received = divmod(request.received, sizes[name])
    part = _part_of(sizes, name)
    parts = []
    wanted = request.count
    for step in range(request.first_step + passed, length.total_steps):
        first = length.first_sequence + (step - plan.step) * per_update
        if wanted <= 0 or first >= length.sequences:
            break
        if first + per_update > length.sequences:
            part = _part_of(shortened(sizes, length.sequences - first), name)
        parts.append(RangeSet.of(first + part.start + received, first + part.stop))
        wanted -= parts[-1].size
        received = 0
    return Lease(RangeSet.union(parts).first(request.count), is_all=wanted > 0)


def _part_of(sizes: dict[str, int], name: str) -> range:
    """Return where a member's sequences lie among those of one update."""
    start = sum(size for other, size in sizes.items() if other < name)
    return range(start, start + sizes[name])
