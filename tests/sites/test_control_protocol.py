"""What `highball control` does to a run, in simulation, and the rules for what it stores."""

import itertools

import pytest

from highball.comm.rpc import sites_pb2 as pb
from highball.common.errors import UsageError
from highball.optimizer.config import OptimizerConfig
from highball.optimizer.schedule import Transition, rate_factor
from highball.sites.config import HostConfig
from highball.sites.host.control_state import ControlState, open_control_state
from highball.sites.host.earlier_rates import EarlierRates
from highball.sites.host.folder import HostFolder
from highball.sites.host.members import Kick
from highball.sites.host.summary import shortfalls
from highball.sites.ranges import HOST_DATA, RangeSet
from highball.training.config.run_config import Config
from tests.sites.simulation import BATCH, World, fixed_work, members, steps

LONG = pytest.mark.parametrize("length", [steps(900), fixed_work(900 * BATCH)], ids=["steps", "epochs"])


def tell_to_finish(world, decay_steps=0):
    stop_at = decay_steps and int(world.host.protocol.progress.position) + decay_steps
    world.host.change_rules(stop_at=stop_at, plan_digest=f"stop at {stop_at}")
    return stop_at


def run_to_the_end(world, sites, seconds=20):
    """Every fragment must then have exactly what these sites have trained on."""
    assert world.run(seconds, lambda: world.host.protocol.finished)
    trained = RangeSet.union(map(world.trained_by, sites))
    assert [set(counts) for counts in world.model()] == [members(trained)] * 2
    assert world.ledger.committed == trained


@LONG
@pytest.mark.parametrize("decay_steps", [0, 15])
@pytest.mark.parametrize("before", ["", "pause", "restart", "outage"])
def test_finishing_brings_all_that_was_trained_to_the_model(length, decay_steps, before):
    world = World(length, seed=decay_steps, epoch=900 * BATCH)
    sites = [world.join("a"), world.join("b", speed=0.4), world.join("clinic", own_rows=300)]
    world.run_to_step(12)
    world.host.protocol.is_paused_by_owner = before == "pause"
    sites[1].is_cut_off = before == "outage"
    world.run(1.5)
    world.host.protocol.is_paused_by_owner = False
    updates = len(sites[0].updates)
    stop_at = tell_to_finish(world, decay_steps)
    if before == "restart":
        world.host.restart()
    if before == "outage":
        assert not world.run(14, lambda: world.host.protocol.finished)
        sites[1].is_cut_off = False
    run_to_the_end(world, sites)
    if before != "outage":  # That may have given the site's sequences to another.
        assert not world.repeats()
        assert len(sites[0].updates) - updates == pytest.approx(decay_steps, abs=2 + decay_steps / 3)
        assert world.host.protocol.progress.position == pytest.approx(stop_at, abs=2) or not decay_steps


@pytest.mark.parametrize("decay_steps", [0, 10])
def test_a_run_in_lockstep_finishes_too(decay_steps):
    world = World(steps(900), lockstep=True, min_sites=2)
    sites = [world.join("a", batch=2), world.join("b", batch=3, speed=0.5)]
    world.run_to_step(12)
    world.run(0.5)
    world.host.change_rules(length=world.ledger.plan.length)
    assert not world.host.protocol.policy.has_stale_contributions
    stop_at = tell_to_finish(world, decay_steps)
    assert world.host.protocol.policy.has_stale_contributions  # The outer rate must allow for that from here on.
    run_to_the_end(world, sites)
    assert not world.repeats() and world.ledger.step == pytest.approx(stop_at or 16, abs=3)


def test_a_run_finishes_without_any_site_and_says_whose_work_it_lacks():
    world = World(steps(900))
    site = world.join("a")
    world.run_to_step(12)
    world.run(1)
    site.kill()
    tell_to_finish(world)
    assert world.run(10, lambda: "Waiting up to 24 s for a" in world.host.protocol.pause)
    assert world.run(25, lambda: world.host.protocol.finished)
    assert "The last work of a" in shortfalls(world.host.protocol.state)[0]


@pytest.mark.parametrize("first", [steps(60), fixed_work(60 * BATCH)])
@pytest.mark.parametrize("then", [steps(35), steps(90), fixed_work(45 * BATCH), fixed_work(90 * BATCH)])
def test_a_new_length_of_either_kind_is_trained_in_full_and_nothing_twice(first, then):
    world = World(first, epoch=90 * BATCH)
    sites = [world.join("a"), world.join("b", speed=0.5), world.join("clinic", own_rows=60, speed=0.3)]
    world.run_to_step(12)
    live = pb.LiveSettings(digest="new", flags={"total_steps": str(then.total_steps)})
    world.host.change_rules(length=then, live=live, plan_digest="new")
    run_to_the_end(world, sites, 600)
    assert world.ledger.step == then.total_steps and not RangeSet.of(0, then.sequences) - world.ledger.committed
    assert not world.repeats() and sites[0].updates[-1].number >= then.total_steps - 3


def test_the_choice_of_syncs_follows_a_new_kind_of_length():
    world = World(steps(60), epoch=90 * BATCH)
    world.host.change_rules(length=fixed_work(90 * BATCH), plan_digest="new")
    assert world.host.protocol.state.choice.shares_batch


def test_an_upload_can_be_withdrawn_after_its_site_has_left():
    world = World(steps(60))
    world.join("a")
    kicked = world.join("b")
    protocol = world.host.protocol
    world.run_to_step(12)
    protocol.next_entry, next_entry = lambda now: None, protocol.next_entry
    assert world.run(10, lambda: any(kicked.id in sync.shares for sync in protocol.state.syncs.values()))
    kicked.kill()
    assert world.run(10, lambda: "b" in protocol.members.gone)
    protocol.withdraw(protocol.members.gone["b"].site)
    earlier = len(world.syncs)
    protocol.next_entry = next_entry
    world.finish()
    assert {share.name for entry in world.syncs[earlier:] for share in entry.shares} == {"a"}


def test_a_length_that_changes_back_before_it_is_logged_loses_no_upload():
    world = World(steps(40))
    site = world.join("a")
    assert world.run(60, lambda: site.protocol.next_upload())
    world.host.protocol.next_entry, next_entry = lambda now: None, world.host.protocol.next_entry
    world.host.change_rules(plan_digest="another")
    world.run(1)
    world.host.change_rules(plan_digest="plan")
    world.host.protocol.next_entry = next_entry
    world.finish()


@pytest.mark.parametrize("lockstep", [False, True])
def test_once_a_pause_has_settled_nothing_moves(lockstep):
    world = World(steps(60), lockstep=lockstep, min_sites=2)
    sites = [world.join("a"), world.join("b", speed=0.5)]
    protocol = world.host.protocol

    def has_settled():
        return all(site.report.is_held for site in protocol.state.ready) and not protocol.has_sync_under_way

    for _ in range(8):
        world.run(1.7)
        protocol.is_paused_by_owner = True
        assert world.run(5, has_settled)
        before = (world.ledger.entries, [len(site.updates) for site in sites])
        world.run(3)
        assert before == (world.ledger.entries, [len(site.updates) for site in sites])
        protocol.is_paused_by_owner = False
    world.finish()
    assert not world.repeats()


@pytest.mark.parametrize("way_out", ["returns", "returns without it", "kick", "finish"])
def test_the_run_waits_for_a_site_whose_own_data_is_missing_also_through_a_restart(way_out):
    world = World(fixed_work(300), epoch=300)
    world.join("a")
    clinic = world.join("clinic", own_rows=200)
    world.run_to_step(15)
    clinic.kill()
    world.host.restart()
    assert not world.run(100, lambda: world.host.protocol.finished)
    assert "Waiting for clinic, whose own data" in world.host.protocol.pause
    if way_out == "finish":
        tell_to_finish(world)
    elif way_out == "kick":
        world.host.protocol.members.kicks["clinic"] = Kick("", "")
    else:
        world.join("clinic", own_rows=200 if way_out == "returns" else None)
    world.finish(40)
    assert ((world.ledger.committed - HOST_DATA).size == 200) == (way_out == "returns")
    assert bool(shortfalls(world.host.protocol.state)) == (way_out in ("kick", "finish"))


@pytest.mark.parametrize("scheduler", ["linear", "cosine", "constant", "wsd"])
@pytest.mark.parametrize("start", [3, 50, 92])
def test_a_last_decay_never_rises_and_a_longer_run_has_no_jump(scheduler, start):
    config = OptimizerConfig(scheduler=scheduler, warmup_steps=10, lr=1, min_lr=0.01)
    factor = rate_factor(config, start, 100)
    decay = [rate_factor(config, u, start + 4, Transition(start, 4, factor, True)) for u in range(start, start + 6)]
    assert decay == pytest.approx([0.01 + (factor - 0.01) * left / 4 for left in (4, 3, 2, 1, 0, 0)])
    longer = [rate_factor(config, u, 400, Transition(start, 30, factor)) for u in range(start, 400)]
    assert longer[0] == factor and longer[30:] == [rate_factor(config, u, 400) for u in range(start + 30, 400)]
    assert max(after - before for before, after in itertools.pairwise(longer)) < 0.06


@pytest.mark.parametrize(
    ("launches", "kept"),
    [
        ([{"lr": 0.1, "total_steps": 9}], {"lr", "epochs"}),
        ([{}], {"lr", "epochs"}),
        ([{"lr": 0.2, "total_steps": 9}], {"epochs"}),
        ([{"lr": 0.1, "total_tokens": 99}], {"lr"}),
        ([{"total_steps": 9}, {"lr": 0.1, "total_steps": 9}], {"epochs"}),
        ([{"lr": 0.2}, {"lr": 0.1}], {"epochs"}),
    ],
)
def test_only_a_flag_that_differs_from_the_last_launch_overrides_a_command(tmp_path, launches, kept):
    folder = HostFolder(tmp_path)
    folder.prepare()
    state = ControlState(is_paused=True, kicks={"b": Kick("id", "owner")}).after_launch({"lr": 0.1, "total_steps": 9})
    state = state.with_settings({"lr": 0.5, "epochs": 2.0})
    folder.write(folder.control, ControlState(**vars(state) | {"stop_at": 5}).as_bytes())
    for flags in launches:
        state = open_control_state(folder, flags, Config().replace(**flags), HostConfig())
    config, _ = state.applied_to(Config().replace(**flags), HostConfig())
    assert (config.optimizer.lr == 0.5, config.batch.epochs == 2) == ("lr" in kept, "epochs" in kept)
    assert (state.stop_at == 5) == ("epochs" in kept) and state.is_paused and state.kicks["b"].owner == "owner"


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1, "settings": {"model_name": "x"}}'])
def test_a_damaged_file_is_named(tmp_path, text):
    folder = HostFolder(tmp_path)
    folder.prepare()
    folder.control.write_text(text)
    with pytest.raises(UsageError, match=r"control\.json"):
        open_control_state(folder, {}, Config(), HostConfig())


def test_an_earlier_rate_counts_until_each_site_has_sent_its_own_work():
    rates = EarlierRates(1)
    rates.note_change(1.0, ["prompt", "late"])
    prompt = [rates.take(pb.Entry(shares=[{"name": "prompt"}]), 0.1) for _ in range(20)]
    assert prompt[:3] == [1, 1, 1] and prompt == sorted(prompt, reverse=True) and prompt[-1] == 0
    assert [rates.take(pb.Entry(shares=[{"name": name}]), 0.1) for name in ("new", "late")] == [0, 1]
