"""The host's state machine, against simulated sites on a network that drops, delays, repeats and reorders."""

import itertools
import random
from collections import Counter
from contextlib import suppress

import pytest

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import Refused, TryAgain
from highball.sites.host.ledger import Ledger
from highball.sites.host.link_choice import LinkChoice
from highball.sites.host.protocol import HostProtocol, Rules
from highball.sites.layout import Layout
from highball.sites.ranges import RangeSet

FRAGMENTS = 2
SEQ_LENGTH = 8
BATCH = 2
TICK = 0.1
TOTAL_STEPS = 700


def members(edges):
    return {number for numbers in RangeSet(list(edges)).ranges() for number in numbers}


def edges_of(numbers):
    return sorted(numbers ^ {number + 1 for number in numbers})


class SimulatedHost:
    def __init__(self, rules):
        self.rules = rules
        self.log = []
        self.noted_step = 0
        self.snapshot = pb.LedgerState(fragments=[pb.FragmentRecord()] * FRAGMENTS)
        self.starts = itertools.count()
        self.restart(0.0)

    def restart(self, now):
        """Only what was on disk is left."""
        parameters = [pb.Parameter(name="weight", length=8)]
        segments = [pb.Segment(name=str(place), place=place, parameters=parameters) for place in range(FRAGMENTS)]
        layout = Layout(pb.Run(mode="diloco", fragments=FRAGMENTS, segments=segments))
        ledger = Ledger(pb.LedgerState.FromString(self.snapshot.SerializeToString()), SEQ_LENGTH)
        for entry in self.log[ledger.entries :]:
            ledger.apply(entry)
        choice = LinkChoice(layout, layout.mode, {"sync_steps": 6, "sync_delay": 0}, None, is_fixed=True)
        self.protocol = HostProtocol(self.rules, ledger, choice, f"host {next(self.starts)}", self.noted_step, now)
        self.writing = None

    def tick(self, now, random):
        """Writing an entry takes a while, and its rename may or may not have happened when the host is killed."""
        self.protocol.review(now)
        if self.writing is None:
            self.writing = self.protocol.next_entry(now)
        elif self.writing.number > len(self.log):
            self.log.append(self.writing)
        else:
            self.protocol.logged(self.writing, now)
            self.writing = None
            if random.random() < 0.1:
                self.snapshot = self.protocol.ledger.state()

    def answer(self, request, now):
        protocol = self.protocol
        match request:
            case pb.SiteReport():
                reply = protocol.report(request, "invite", now)
            case pb.LeaseRequest():
                reply = (request.number, members(protocol.lease(request, "invite", now).edges))
            case pb.Contribution():
                reply = protocol.contribute(request, "invite", now)
            case pb.FollowRequest():
                reply = self.log[request.number - 1 : protocol.ledger.entries]
        assert protocol.step >= self.noted_step
        self.noted_step = protocol.step
        return reply


class SimulatedSite:
    """Its work is a set of update ids, which `sent_work` records for each contribution."""

    ids = itertools.count()

    def __init__(self, name, sent_work):
        self.id = f"site {next(self.ids)}"
        self.name = name
        self.sent_work = sent_work
        self.serial = self.step = self.leases = 0
        self.directive = pb.Directive()
        self.unused = set()
        self.seen = []
        self.turns = {}
        self.unsent = [{} for _ in range(FRAGMENTS)]  # The sequences of each update, by its id.
        self.pending = {}

    def requests(self):
        self.train()
        self.serial += 1
        works = [*self.unsent, *(work for _, work in self.pending.values())]
        held = self.unused.union(*(numbers for work in works for numbers in work.values()))
        yield pb.SiteReport(
            site=self.id,
            name=self.name,
            machine=self.name,
            serial=self.serial,
            step=self.step,
            state="TRAINING",
            sequences=BATCH,
            full_sequences=BATCH,
            update_seconds=TICK,
            held=edges_of(held),
            leases=self.leases,
            settings_digest="settings",
        )
        yield pb.FollowRequest(number=len(self.seen) + 1)
        if len(self.unused) < 8 * BATCH:
            yield pb.LeaseRequest(site=self.id, number=self.leases + 1, count=8 * BATCH)
        for fragment, turn in self.turns.items():
            if fragment not in self.pending and turn.kind != pb.Turn.NONE and self.step >= turn.step:
                work, self.unsent[fragment] = self.unsent[fragment], {}
                header = pb.Contribution(site=self.id, fragment=fragment, turn_id=turn.id, step=self.step)
                header.ranges[:] = edges_of(set().union(*work.values()))
                header.updates, header.tokens = len(work), len(work) * BATCH * SEQ_LENGTH
                self.pending[fragment] = (header, work)
                self.sent_work[self.id, fragment, turn.id] = set(work)
        yield from (header for header, _ in self.pending.values())

    def train(self):
        self.step = max(self.step, self.directive.step)
        if len(self.unused) >= BATCH and self.step < TOTAL_STEPS and not self.directive.pause:
            batch = set(sorted(self.unused)[:BATCH])
            self.unused -= batch
            self.step += 1
            update = next(self.ids)
            for work in self.unsent:
                work[update] = batch

    def hear(self, reply):
        match reply:
            case pb.Directive():
                self.directive = reply
                self.unused -= members(reply.revoked)
            case tuple((number, numbers)) if number == self.leases + 1:
                self.leases += 1
                self.unused |= numbers
            case list():
                for entry in reply:
                    if entry.number == len(self.seen) + 1:
                        self.apply(entry)

    def apply(self, entry):
        self.seen.append(entry.SerializeToString())
        for turn in entry.turns:
            self.turns[turn.fragment] = turn
            _, work = self.pending.pop(turn.fragment, (None, {}))
            if all(share.contribution.site != self.id for share in entry.shares):
                self.unsent[turn.fragment] |= work


class World:
    def __init__(self, seed, **rules):
        self.random = random.Random(seed)
        self.now = 0.0
        self.sent_work = {}
        self.host = SimulatedHost(Rules(TOTAL_STEPS, SEQ_LENGTH, "settings", silence_seconds=2, **rules))
        self.sites = {name: SimulatedSite(name, self.sent_work) for name in "abcd"}
        self.all_sites = list(self.sites.values())
        self.silent_until = dict.fromkeys(self.sites, 0.0)
        self.in_flight = []  # The time of arrival, the site, whether it goes to the host, and the message.

    def run(self, ticks, stormy):
        for _ in range(ticks):
            self.now += TICK
            if stormy:
                self.strike()
            self.host.tick(self.now, self.random)
            for name, site in self.sites.items():
                for request in site.requests() if self.now > self.silent_until[name] else ():
                    self.send(site, True, request, stormy)
            due = [message for message in self.in_flight if message[0] <= self.now]
            self.in_flight = [message for message in self.in_flight if message[0] > self.now]
            self.random.shuffle(due)
            for _, site, to_host, message in due:
                if not to_host:
                    site.hear(message)
                    continue
                with suppress(TryAgain, Refused):
                    self.send(site, False, self.host.answer(message, self.now), stormy)
            held = [members(site.held.edges) for site in self.host.protocol.members.sites.values()]
            assert sum(map(len, held)) == len(set().union(*held))

    def strike(self):
        name = self.random.choice("abcd")
        chance = self.random.random()
        if chance < 0.015:
            self.host.restart(self.now)
        elif chance < 0.03:
            self.sites[name] = SimulatedSite(name, self.sent_work)
            self.all_sites.append(self.sites[name])
        elif chance < 0.05:
            self.silent_until[name] = self.now + self.random.uniform(0, 5)

    def send(self, site, to_host, message, stormy):
        for _ in range(self.random.choice([0, 1, 1, 1, 2]) if stormy else 1):
            delay = self.random.choice([0, 0, 0, 0.3, 3]) * self.random.random() if stormy else 0
            self.in_flight.append((self.now + delay, site, to_host, message))

    @property
    def syncs(self):
        return [entry for entry in self.host.log if entry.HasField("sync")]

    def check_history(self):
        log = self.host.log
        assert [entry.number for entry in log] == list(range(1, len(log) + 1))
        assert [entry.step for entry in log] == sorted(entry.step for entry in log)
        for site in self.all_sites:
            assert site.seen == [entry.SerializeToString() for entry in log[: len(site.seen)]]
        applied = Counter()
        covered = [set() for _ in range(FRAGMENTS)]
        for entry in self.syncs:
            for each in (share.contribution for share in entry.shares):
                assert (each.fragment, each.turn_id) == (entry.sync.turn.fragment, entry.sync.turn.id)
                applied.update(
                    (each.fragment, update) for update in self.sent_work[each.site, each.fragment, each.turn_id]
                )
                covered[each.fragment] |= members(each.ranges)
        assert set(applied.values()) == {1}
        ledger = self.host.protocol.ledger
        assert members(ledger.committed.edges) == set.intersection(*covered)
        assert ledger.tokens == sum(map(len, covered)) * SEQ_LENGTH // FRAGMENTS


@pytest.mark.parametrize("seed", range(12))
def test_one_history_no_repeat_no_lost_sequence_and_an_end(seed):
    world = World(seed, quorum=[None, None, 2][seed % 3])
    world.run(400, stormy=True)
    assert not world.host.protocol.finished
    leased_in_storm = max(max(site.unused, default=0) for site in world.all_sites)
    for _ in range(40):
        world.run(50, stormy=False)
        if world.host.protocol.finished:
            break
    assert world.host.protocol.finished
    world.check_history()
    assert set(range(leased_in_storm)) <= members(world.host.protocol.ledger.committed.edges)


@pytest.mark.parametrize(("quorum", "silent", "goes_on"), [(None, "abc", True), (2, "ab", True), (3, "ab", False)])
def test_syncs_go_on_exactly_while_a_quorum_lives(quorum, silent, goes_on):
    world = World(0, quorum=quorum)
    world.run(50, stormy=False)
    world.silent_until |= dict.fromkeys(silent, world.now + 10)
    world.run(40, stormy=False)
    before = len(world.syncs)
    world.run(50, stormy=False)
    assert (len(world.syncs) > before + 5) if goes_on else (len(world.syncs) == before)
    assert goes_on != bool(world.host.protocol.pause)
    world.run(60, stormy=False)
    assert [share.name for share in world.syncs[-1].shares] == list("abcd")


def test_work_done_while_the_host_was_away_counts_in_full_and_a_missed_rounds_does_not():
    world = World(0)
    world.run(50, stormy=False)
    world.silent_until["a"] = world.now + 1.5
    for site in world.sites.values():
        for work in site.unsent:
            work |= {-number: set() for number in range(1, 100)}
    world.run(60, stormy=False)
    long = [share for entry in world.syncs for share in entry.shares if share.contribution.updates > 99]
    assert {share.scale for share in long if share.name != "a"} == {1}
    assert any(share.scale < 0.5 for share in long if share.name == "a")


@pytest.mark.parametrize("quorum", [None, 2])
def test_sites_that_report_but_never_contribute_cannot_keep_the_run_from_ending(quorum):
    world = World(0, quorum=quorum)
    for site in (world.sites[name] for name in "abc"):
        site.requests = lambda requests=site.requests: (r for r in requests() if not isinstance(r, pb.Contribution))
    world.run(300, stormy=False)
    assert bool(world.syncs) == (quorum is None)
    world.host.protocol.trouble = "The disk is full."
    world.host.protocol.step = TOTAL_STEPS
    before = len(world.syncs)
    world.run(400, stormy=False)
    assert len(world.syncs) == before
    world.host.protocol.trouble = ""
    world.run(600, stormy=False)
    assert world.host.protocol.finished and [share.name for share in world.syncs[-1].shares] == ["d"]


def test_the_run_pauses_when_every_site_keeps_being_rejected():
    world = World(0)
    protocol = world.host.protocol
    logged = protocol.logged

    def reject(entry, now):
        for share in entry.shares:
            share.outcome, share.reason = pb.Share.REJECTED, "NaN or infinity"
        logged(entry, now)

    protocol.logged = reject
    world.run(300, stormy=False)
    assert "rejected, last for NaN" in protocol.pause and protocol.step < 100
    protocol.logged = logged
    world.sites["a"] = SimulatedSite("a", world.sent_work)
    world.run(100, stormy=False)
    assert not protocol.pause and protocol.step > 100


def test_a_restart_pauses_no_site():
    world = World(0)
    world.run(50, stormy=False)
    world.host.restart(world.now)
    assert not world.host.answer(next(world.sites["a"].requests()), world.now).pause


def test_the_host_lingers_for_a_site_that_is_still_starting():
    host = SimulatedHost(Rules(TOTAL_STEPS, SEQ_LENGTH, "settings"))
    host.protocol.note_starting_site()
    assert host.protocol.has_listeners
    for serial, state in ((1, "JOINING"), (2, "LEAVING")):
        host.answer(pb.SiteReport(site="1", name="late", serial=serial, state=state, settings_digest="settings"), 0)
    assert not host.protocol.has_listeners


def test_a_site_past_the_limit_is_refused():
    host = SimulatedHost(Rules(TOTAL_STEPS, SEQ_LENGTH, "settings"))
    reports = (pb.SiteReport(site=str(n), name="site", machine=str(n), settings_digest="settings") for n in range(513))
    names = set()
    with pytest.raises(Refused, match="512 sites"):
        for report in reports:
            names.add(host.answer(report, 0).name)
    assert len(names) == 512


@pytest.mark.parametrize("seed", range(20))
def test_ranges_behave_as_sets(seed):
    generator = random.Random(seed)
    sets = [set(generator.sample(range(30), generator.randrange(30))) for _ in range(3)]
    one, other, third = (RangeSet.from_message(edges_of(numbers)) for numbers in sets)
    assert (one | other).edges == edges_of(sets[0] | sets[1]) and (one & other).edges == edges_of(sets[0] & sets[1])
    assert (one - other).edges == edges_of(sets[0] - sets[1]) and one.size == len(sets[0])
    assert RangeSet.union([one, other, third]).edges == edges_of(set.union(*sets))
    assert one.first(7).edges == edges_of(set(sorted(sets[0])[:7]))
