"""A host and its sites in simulation. `World.finish` checks that the model holds all the planned work."""

import dataclasses
import statistics

import pytest

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import Refused
from highball.sites.ranges import HOST_DATA, RangeSet
from highball.sites.site.actions import Ending
from tests.sites.simulation import BATCH, FRAGMENTS, World, fixed_work, members, steps

EPOCH = 80 * BATCH + 5
ROUND = 6 * BATCH  # The sequences that one site trains on between two syncs of a fragment.
LENGTHS = pytest.mark.parametrize("length", [steps(80), fixed_work(EPOCH)], ids=["steps", "epochs"])


def storm(world, seconds):
    """Sites are killed, stopped, cut off and spoiled, and the host is killed or has its folder restored."""
    choose = world.random
    world.is_stormy = True
    backup = world.host.disk.backup()
    for _ in range(seconds // 2):
        if world.run(2, lambda: world.host.protocol.finished):
            break
        site = choose.choice([site for site in world.sites if site.is_alive])
        match choose.choice(["kill", "stop", "cut", "cut", "spoil", "host", "backup", "restore", "", ""]):
            case "kill" | "stop" as fault:
                getattr(site, fault)()
                world.join(site.name, speed=site.speed, own_rows=site.own and site.own.epoch)
            case "cut":
                site.is_cut_off = not site.is_cut_off
            case "spoil":
                site.sends_nan = not site.sends_nan
            case "host":
                world.host.restart()
            case "backup":
                backup = world.host.disk.backup()
            case "restore":
                world.host.restart(backup.backup())
    world.is_stormy = False
    for site in world.sites:
        site.is_cut_off = site.sends_nan = False


@pytest.mark.parametrize("seed", range(16))
def test_whatever_goes_wrong_the_run_ends_with_all_of_its_work(seed):
    length = [steps(60), fixed_work(2 * EPOCH)][seed % 2]
    world = World(length, seed, epoch=EPOCH, own_epochs=2)
    for name in "abc":
        world.join(name, speed=world.random.choice([0.2, 1, 1, 2]), own_rows=40 if name == "c" and seed > 11 else None)
    storm(world, 50)
    world.join("late")
    world.finish()


@LENGTHS
def test_a_lone_site_takes_the_very_updates_of_a_fixed_job(length):
    world = World(length, epoch=EPOCH)
    site = world.join("a")
    sequences = world.finish()
    assert len(sequences) == (length.sequences or 80 * BATCH) and not world.repeats()
    expected = [RangeSet.of(start, min(start + BATCH, len(sequences))) for start in range(0, len(sequences), BATCH)]
    assert [(update.number, update.sequences) for update in site.updates] == list(enumerate(expected))
    assert [entry.sync.turn.kind for entry in world.syncs].count(pb.Turn.CLOSING) == FRAGMENTS
    assert world.host.steps_seen == sorted(world.host.steps_seen)
    assert world.run(2, lambda: site.ending == Ending.FINISHED)


@pytest.mark.parametrize("speed", [0.05, 0.3, 1, 3])
def test_under_total_steps_a_friend_adds_work_and_the_fastest_takes_all_updates(speed):
    world = World(steps(80))
    sites = [world.join("a"), world.join("b", speed=speed)]
    sequences = world.finish()
    fastest = max(sites, key=lambda site: world.trained_by(site).size)
    assert 0.93 * 80 * BATCH <= world.trained_by(fastest).size <= 81 * BATCH and not world.repeats()
    assert len(sequences) >= 0.9 * 80 * BATCH * (1 + min(speed, 1 / speed))
    assert sequences == members(world.trained_by(sites[0]) | world.trained_by(sites[1]))


@pytest.mark.parametrize("speeds", [(1, 1, 1), (2, 1, 0.5)])
def test_with_fixed_work_sites_share_the_batch_and_end_sooner(speeds):
    world = World(fixed_work(EPOCH), epoch=EPOCH)
    sites = [world.join(name, speed=speed) for name, speed in zip("abc", speeds, strict=True)]
    world.finish()
    assert not world.repeats() and sum(world.trained_by(site).size for site in sites) == EPOCH
    sizes = [statistics.median(update.size for update in site.updates) for site in sites]
    assert sizes == pytest.approx([BATCH * speed / sum(speeds) for speed in speeds], abs=1)
    assert all(len(site.updates) > 65 and site.updates[-1].number >= 76 for site in sites)
    assert world.now < 1.3 * EPOCH * 0.04 / sum(speeds) + 2


def test_one_long_update_does_not_shrink_the_next():
    world = World(steps(80), epoch=EPOCH)
    world.join("steady")
    site = world.join("stalled")
    world.run(8)
    site.is_hung = True
    world.run(3)
    site.is_hung = False
    world.finish()
    assert {update.size for update in site.updates} == {BATCH}


def test_a_late_friend_shares_the_current_epoch():
    world = World(fixed_work(2 * EPOCH), epoch=EPOCH)
    first = world.join("a")
    world.run_to_step(20)
    assert first.protocol.supply.unused.edges[-1] > EPOCH
    late = world.join("late")
    world.finish()
    in_first_epoch = world.trained_by(late) & RangeSet.of(0, EPOCH)
    assert in_first_epoch.size > 0.25 * EPOCH and late.updates[0].sequences.edges[-1] < EPOCH and not world.repeats()


@pytest.mark.parametrize("rows", [3, 900])
def test_own_data_is_seen_as_often_as_the_hosts_and_both_are_spread_over_the_run(rows):
    world = World(fixed_work(2 * 300), epoch=300, own_epochs=2)
    sites = [world.join("a"), *(world.join("clinic", own_rows=rows) for _ in ("the original", "its clone"))]
    world.finish()
    first = sites[1].own.first
    own = RangeSet.of(first, first + 2 * rows)
    assert world.ledger.committed - HOST_DATA == own and not world.repeats()
    for data in (own, HOST_DATA):
        updates = [update for site in sites for update in site.updates]
        numbers = sorted(update.number for update in updates for _ in range((update.sequences & data).size))
        assert numbers[0] < 5 and 15 < statistics.median(numbers) < 35 and numbers[-1] > 38


def test_a_run_may_go_on_in_lockstep():
    world = World(steps(60))
    sites = [world.join(name) for name in "ab"]
    world.run_to_step(20)
    for site in sites:
        site.kill()
    step = world.ledger.step
    world.host.rules = dataclasses.replace(world.host.rules, lockstep=True, min_sites=2, plan_digest="another")
    world.host.restart()
    sites = [world.join(name) for name in "ab"]
    world.run(600, lambda: world.host.protocol.finished)
    assert world.ledger.step == 60 and not world.ledger.partly_synced
    for site in sites:
        assert [update.number for update in site.updates[: 60 - step]] == list(range(step, 60))
        assert len(site.updates) <= 60 - step + 6


@LENGTHS
def test_sites_that_all_have_their_own_data_end_the_run(length):
    world = World(length, epoch=EPOCH)
    world.join("clinic", own_rows=50)
    assert len(world.finish()) == length.sequences


@LENGTHS
@pytest.mark.parametrize("is_alone", [True, False])
def test_a_site_that_is_stopped_sends_its_work_first(length, is_alone):
    world = World(length, epoch=EPOCH)
    site = world.join("a")
    if not is_alone:
        world.join("b")
    world.run_to_step(30)
    world.run(1.3)
    site.stop()
    assert world.run(3, lambda: site.ending == Ending.STOPPED)
    assert not world.trained_by(site) - world.ledger.committed
    world.join("a")
    world.finish()
    assert not world.repeats()


def test_a_site_that_is_stopped_without_its_host_does_not_wait_long():
    world = World(steps(80))
    site = world.join("a")
    world.run_to_step(10)
    site.is_cut_off = True
    site.stop()
    assert world.run(8, lambda: site.ending == Ending.STOPPED_WITH_WORK)


@LENGTHS
def test_the_work_of_a_killed_site_is_trained_again_at_an_earlier_rate(length):
    world = World(length, epoch=EPOCH)
    killed = world.join("a")
    world.run(600, lambda: len(killed.updates) == 78)
    killed.kill()
    assert not world.run(60, lambda: world.host.protocol.finished)
    again = world.join("a")
    assert len(world.finish()) == (length.sequences or 80 * BATCH)
    assert again.updates[0].number in world.host.steps_seen
    assert again.updates[0].number < 77 and 0 < world.repeats() <= ROUND


@LENGTHS
@pytest.mark.parametrize("outage", [3, 15, 200])
def test_a_link_that_drops_during_the_closing_sync_loses_nothing(length, outage):
    world = World(length, epoch=EPOCH)
    site = world.join("a")
    world.run(600, lambda: site.protocol.directive.is_closing and site.updates)
    site.is_cut_off = True
    assert not world.run(outage, lambda: world.host.protocol.finished)
    site.is_cut_off = False
    world.finish()
    assert not world.repeats() and len(site.updates) == length.total_steps


def test_a_short_outage_beside_another_site_repeats_nothing():
    world = World(fixed_work(3 * EPOCH), epoch=3 * EPOCH)
    away, _ = world.join("a"), world.join("b")
    world.run_to_step(20)
    away.protocol.supply.give_up()
    away.is_cut_off = True
    world.run(10)
    assert away.id not in world.host.protocol.members.sites and away.protocol.trained
    away.is_cut_off = False
    world.finish()
    assert not world.repeats()


@LENGTHS
def test_after_a_restore_the_run_goes_on_from_the_backup(length):
    world = World(length, epoch=EPOCH)
    site = world.join("a")
    world.run_to_step(10)
    backup = world.host.disk.backup()
    world.run_to_step(70)
    world.host.restart(backup)
    world.finish()
    assert len(site.updates) > 135 and world.repeats() <= ROUND


@LENGTHS
@pytest.mark.parametrize("fault", ["is_hung", "cannot_upload", "sends_nan"])
def test_a_site_that_reports_but_brings_nothing_cannot_keep_the_run_from_ending(length, fault):
    world = World(length, epoch=EPOCH)
    world.join("a")
    faulty = world.join("faulty", speed=2)
    world.run_to_step(10)
    setattr(faulty, fault, True)
    world.finish(300)


def test_no_number_that_a_site_reports_ends_the_run():
    world = World(steps(80))
    world.join("a")
    world.run_to_step(5)
    for serial in range(1, 60):
        boast = pb.SiteReport(site="x", name="x", serial=serial, state="TRAINING", settings_digest="settings")
        boast.MergeFrom(pb.SiteReport(step=10**9, updates=serial * 10**9, trained=[10**6, 10**9], is_idle=True))
        world.host.report(boast)
        world.run(0.5)
        assert world.ledger.step * BATCH <= world.ledger.committed.size
    assert len(world.finish()) >= 80 * BATCH


def test_a_report_that_two_leases_have_overtaken_frees_neither():
    world = World(fixed_work(EPOCH))
    reports = {name: pb.SiteReport(site=name, name=name, state="TRAINING", settings_digest="settings") for name in "ab"}
    for report in reports.values():
        world.host.report(report)
    leases = [world.host.lease(pb.LeaseRequest(site="a", number=number, count=5, needed=5)) for number in (1, 2)]
    reports["a"].serial = 1
    world.host.report(reports["a"])
    leases.append(world.host.lease(pb.LeaseRequest(site="b", number=1, count=5, needed=5)))
    assert [lease.sequences.edges for lease in leases] == [[0, 5], [5, 10], [10, 15]]


def test_clones_all_train_and_a_site_that_starts_again_keeps_its_name():
    world = World(steps(80))
    clones = [world.join("ubuntu", machine="the same") for _ in range(3)]
    world.run_to_step(20)
    clones[0].kill()
    again = world.join("ubuntu", machine="the same")
    world.finish()
    assert again.protocol.directive.name == clones[0].protocol.directive.name
    assert sorted(world.ledger.tokens_by_site) == ["ubuntu", "ubuntu-2", "ubuntu-3"]
    assert all(len(site.updates) > 40 for site in (*clones[1:], again))


@pytest.mark.parametrize("host_restarts", [False, True])
def test_credit_follows_a_site_whose_name_another_has_asked_for_too(host_restarts):
    world = World(steps(200))
    first = world.join("ubuntu", machine="first")
    world.run_to_step(30)
    second = world.join("ubuntu", machine="second")
    world.run_to_step(60)
    first.stop()
    second.stop()
    world.run(20)
    before = world.ledger.credits
    assert list(before) == ["ubuntu", "ubuntu-2"]
    if host_restarts:
        world.host.restart()
    world.join("ubuntu", machine="second")
    world.join("ubuntu", machine="third")
    world.finish()
    after = world.ledger.credits
    assert after["ubuntu"] == before["ubuntu"] and after["ubuntu-2"] > before["ubuntu-2"] and after["ubuntu-3"]
    assert sum(after.values()) == world.ledger.tokens


@pytest.mark.parametrize("fault", ["", "kill", "reject"])
def test_in_lockstep_every_member_takes_every_update_and_lost_work_is_made_up(fault):
    world = World(steps(30), lockstep=True, min_sites=2)
    first, second = world.join("a", batch=2), world.join("b", batch=3, speed=0.5)
    world.run_to_step(9)
    if fault == "kill":
        second.kill()
        world.join("b", batch=3)
    second.sends_nan = fault == "reject"
    world.run_to_step(15)
    second.sends_nan = False
    assert len(world.finish()) == 30 * 5
    assert [update.sequences.edges for update in first.updates[:30]] == [[5 * n, 5 * n + 2] for n in range(30)]
    assert bool(world.repeats()) == bool(fault)


@pytest.mark.parametrize(("quorum", "silent", "goes_on"), [(None, 3, True), (2, 2, True), (3, 2, False)])
def test_syncs_go_on_exactly_while_a_quorum_lives(quorum, silent, goes_on):
    world = World(steps(10**4), quorum=quorum)
    sites = [world.join(name) for name in "abcd"]
    world.run(5)
    for site in sites[:silent]:
        site.is_cut_off = True
    world.run(6)
    before = len(world.syncs)
    world.run(10)
    assert (len(world.syncs) > before + 5) if goes_on else (len(world.syncs) == before)
    assert goes_on != bool(world.host.protocol.pause)
    for site in sites:
        site.is_cut_off = False
    world.run(15)
    assert world.contributors(world.syncs[-1]) == list("abcd")


@pytest.mark.parametrize("is_the_host_away", [True, False])
def test_work_done_while_the_host_was_away_counts_in_full_and_that_of_missed_rounds_does_not(is_the_host_away):
    world = World(steps(10**4))
    sites = [world.join(name) for name in "abc"]
    world.run(10)
    for site in sites if is_the_host_away else sites[:1]:
        site.is_cut_off = True
    world.run(20)
    for site in sites:
        site.is_cut_off = False
    if is_the_host_away:
        world.host.restart()
    assert not world.run(15, lambda: world.host.protocol.pause)
    scales = [share.scale for entry in world.syncs for share in entry.shares if share.contribution.updates > 24]
    assert scales and all(scale == 1 if is_the_host_away else scale < 0.6 for scale in scales)
    assert world.ledger.step <= max(len(site.updates) for site in sites) + 3


def test_the_run_pauses_when_every_site_keeps_being_rejected():
    world = World(steps(80))
    site = world.join("a")
    site.sends_nan = True
    world.run(60)
    assert "rejected, last for NaN" in world.host.protocol.pause and not world.ledger.step
    site.kill()
    world.join("a")
    assert len(world.finish()) == 80 * BATCH


def test_the_host_lingers_for_a_site_that_is_still_starting():
    host = World(steps(80)).host
    host.protocol.note_starting_site()
    assert host.protocol.has_listeners(0)
    for serial, state in ((1, "JOINING"), (2, "LEFT")):
        host.report(pb.SiteReport(site="1", name="late", serial=serial, state=state, settings_digest="settings"))
    assert not host.protocol.has_listeners(0)


def test_a_restarted_host_lingers_for_sites_that_its_log_does_not_name():
    world = World(steps(80))
    world.host.protocol.note_listening(world.now)
    assert not world.host.protocol.has_listeners(world.now)
    world.join("a")
    world.finish()
    world.host.restart()
    protocol = world.host.protocol
    protocol.state.awaited_names.clear()
    protocol.note_listening(world.now)
    assert protocol.has_listeners(world.now + 2) and not protocol.has_listeners(world.now + 10)


def test_a_site_past_the_limit_is_refused():
    host = World(steps(80)).host
    reports = (pb.SiteReport(site=str(n), name="site", machine=str(n), settings_digest="settings") for n in range(1025))
    names = set()
    with pytest.raises(Refused, match="1,024 sites"):
        for report in reports:
            names.add(host.report(report).name)
    assert len(names) == 1024
