import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import bad_disks, faults, plain, samples
from tests.support.elastic import HEARTBEAT_TIMEOUT, SLACK, Fleet, stop
from tests.support.jobs import ROOT, Running, layout, stored_tensors, wait_until
from tests.support.wandb_files import read_run, wandb_env


def test_undisturbed_allreduce_follows_a_plain_loop_and_resumes(job, corpus):
    expected = AutoModelForCausalLM.from_pretrained(job.model)
    history = plain.train(expected, plain.byte_sequences(corpus), 8, batch=8)
    flags = [*layout(2, 2), "--elastic", "--min-replicas", 2, "--total-scheduler-steps", 8]
    job.run(*flags).ok()
    job.run(*flags, "--total-steps", 8).ok()
    plain.assert_follows(job, history)
    plain.assert_same_weights(job.exported_model(), expected)


def test_an_absent_replicas_share_of_the_data_is_not_skipped(job, corpus):
    history = plain.train(AutoModelForCausalLM.from_pretrained(job.model), plain.byte_sequences(corpus), 4, batch=4)
    Fleet(job, 1, 2, "allreduce", "--total-steps", 4, "--lr", 1e-2).start(1).wait().ok()
    plain.assert_follows(job, history)
    assert job.column("replicas") == [1] * 4 and job.column("tokens")[-1] == 4 * 4 * 16


@pytest.mark.parametrize(
    ("stages", "mode", "flags"),
    [
        (1, "allreduce", []),
        (2, "cocktail_sgd", []),
        (1, "local", ["--sync-steps", 3]),
        (2, "diloco", ["--sync-steps", 4, "--sync-fragments", 2]),
        (1, "sparseloco", ["--sync-steps", 2]),
    ],
)
def test_any_replica_may_be_killed_and_is_started_again(job, stages, mode, flags):
    fleet = Fleet(job, stages, 3, mode, "--checkpoint-steps", 2, "--keep-checkpoints", 2, *flags)
    running = fleet.start(None, "--heartbeat-timeout", 30)
    fleet.wait_for_members(0, 1, 2)
    os.kill(running.process.pid, signal.SIGSTOP)  # So that the survivors get no help from a restart.
    running.ranks()[0].kill()  # It may be serving the store, and it logs and saves.
    assert fleet.wait_for_members(1, 2, updates=1) < 2 + SLACK
    os.kill(running.process.pid, signal.SIGCONT)
    fleet.wait_for_members(0, 1, 2)
    step = job.column("step")[-1]
    wait_until(lambda: max(job.saved(), default=0) > step)
    assert len(job.records("start")) == 2, "The replica that took over the metrics must keep them."
    assert "Rank 0 was killed by SIGKILL" in stop(running)[0].stderr
    fleet.assert_one_run()
    assert [(record["replica"], record["replicas"]) for record in job.records("join")] == [(0, 3)]
    steps = job.column("step")
    assert steps == sorted(steps)
    assert all(parameter.isfinite().all() for parameter in job.exported_model().parameters())


def test_a_death_in_the_middle_of_a_vote_leaves_the_survivors_agreed(job):
    fault = partial(faults.die_in_a_vote, 2, 5)
    fleet = Fleet(job, 1, 3, "cocktail_sgd", "--total-steps", 12, "--max-restarts", 0, fault=fault)
    assert "Giving up on rank 2" in fleet.start().wait().ok().stderr
    fleet.assert_one_run()
    assert job.column("step") == list(range(1, 13)) and job.column("replicas")[-1] == 2
    assert job.column("replicas").count(3) == 7, "The sync that one replica had committed must count for all."


def test_a_frozen_replica_is_dropped_and_rejoins_and_too_few_save_and_wait(job):
    fleet = Fleet(job, 1, 3, "diloco", "--sync-steps", 4, "--min-replicas", 2)
    machines = [fleet.start(replica) for replica in range(3)]
    fleet.wait_for_members(0, 1, 2)
    servers = [
        rank
        for running in machines
        for rank in running.ranks()
        if any(str(c.laddr.port) in fleet.url for c in rank.net_connections())
    ]
    frozen, leaving = [replica for replica in range(3) if machines[replica].ranks()[0] not in servers]
    (sleeper,), stays = machines[frozen].ranks(), 3 - frozen - leaving
    sleeper.suspend()
    assert fleet.wait_for_members(*sorted([stays, leaving])) < HEARTBEAT_TIMEOUT + 2 + SLACK
    stop(machines[leaving])
    wait_until(lambda: len(list(job.checkpoints.glob("step-*/complete"))) == 2)
    updates = len(fleet.rows())
    time.sleep(1)
    assert len(fleet.rows()) == updates
    sleeper.resume()
    fleet.wait_for_members(*sorted([stays, frozen]))
    assert "This replica was dropped" in stop(machines[frozen], machines[stays])[0].stderr
    fleet.assert_one_run()


def test_a_pause_does_not_change_the_checkpoint_that_is_being_written(job):
    flags = ["--min-replicas", 2, "--checkpoint-steps", 1]
    fleet = Fleet(job, 1, 2, "cocktail_sgd", *flags, fault=partial(bad_disks.note_what_is_saved, job.folder))
    stays, leaves = fleet.start(0), fleet.start(1)
    fleet.wait_for_members(0, 1)
    leaves.kill()
    wait_until(lambda: "so training waits" in stays.output())
    stop(stays)
    step, checkpoint = max(job.saved().items())
    expected = torch.load(job.folder / f"0-{step}.pt")
    for (_, kind, key), tensor in stored_tensors(checkpoint).items():
        assert torch.equal(tensor, expected[kind, key]), (kind, key)


def test_a_store_of_its_own_may_be_restarted_and_only_those_with_the_secret_get_in(job, tmp_path):
    fleet, secret = Fleet(job, 1, 3, "cocktail_sgd"), {"HIGHBALL_SECRET": "open sesame"}
    store = Running("store", "--dist-url", fleet.url)
    wait_until(lambda: "Serving" in store.output())
    sockets = psutil.Process(store.process.pid).net_connections()
    assert [own.laddr.ip for own in sockets if own.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
    tracked = secret | wandb_env(tmp_path, WANDB_MODE="offline", WANDB_PROJECT="test")
    first = fleet.start(1, env=tracked)
    fleet.wait_for_members(1)
    store.kill()
    store = Running("store", "--dist-url", fleet.url)
    wait_until(lambda: "Serving" in store.output())
    second = fleet.start(2, env=tracked)
    fleet.wait_for_members(1, 2)
    own_home = {"HIGHBALL_SECRET": "", "HOME": str(tmp_path)}
    strangers = [fleet.start(0, env=own_home), fleet.start(0, env={"HIGHBALL_SECRET": "guess"})]
    strangers[0].wait().fails(2, "needs HIGHBALL_SECRET")
    strangers[1].wait().fails(2, "has another HIGHBALL_SECRET")
    fleet.start(2, env=secret).wait().fails(2, "already has a rank 2")
    fleet.start(0, "--lr", 1, env=secret).wait().fails(2, "--lr: 0.001 on rank 1, but 1.0 on rank 0")
    results = stop(first)
    fleet.wait_for_members(2)
    results += stop(second)
    before, after = (read_run(path) for path in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")))
    assert before.id == after.id and before.history[-1]["step"] <= after.history[-1]["step"], "Tracking moves on."
    assert {row["replicas"] for row in after.history} == {1}
    fleet.assert_one_run()
    assert {row[0] for row in fleet.rows()} == {1, 2}
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"sesame" in data for data in [*written, *((r.stdout + r.stderr).encode() for r in results)])

    # The store serves ordinary jobs too, one after another, and the secret of one that has ended binds nobody.
    for name, env in (("one", secret), ("another", secret), ("a third", own_home)):
        job.variant(name).run(*layout(1, 2), "--dist-url", fleet.url, "--job-id", "plain", env=env).ok()


@pytest.mark.parametrize(
    ("mode", "how", "message"),
    [
        ("allreduce", "nan", "NaN or infinity"),
        ("diloco", "nan", "NaN or infinity"),
        ("cocktail_sgd", "1e6", "times the usual size"),
        ("local", "length", "were due"),
    ],
)
def test_a_faulty_peer_is_left_out_and_named(job, mode, how, message):
    flags = ["--total-steps", 8, *(["--sync-steps", 1] if mode != "allreduce" else [])]
    fleet = Fleet(job, 1, 3, mode, *flags, fault=partial(faults.misbehave, 1, 3, how))
    result = fleet.start().wait().ok()
    assert "Rank 1 sent" in result.stderr and message in result.stderr and "Rank 0 sent" not in result.stderr
    fleet.assert_one_run()
    assert {record["replica"] for record in job.records("left_out")} == {1} and not any(job.column("skipped"))
    assert max(tensor.abs().max() for tensor in stored_tensors(job.saved()[8]).values()) < 10
    assert torch.tensor(job.column("loss")).isfinite().all()


def test_reversed_updates_are_left_out_and_healthy_ones_are_untouched(job):
    flags = ["--total-steps", 24, "--sync-steps", 4, "--sync-fragments", 1, "--sync-delay", 0, "--quant-bits", 8]
    faulty = job.variant("faulty")
    result = Fleet(faulty, 1, 3, "diloco", *flags, fault=partial(faults.reverse_updates, 1)).start().wait().ok()
    assert "Rank 1 sent updates that keep pointing against" in result.stderr
    assert {record["replica"] for record in faulty.records("left_out")} == {1}
    Fleet(job, 1, 3, "diloco", *flags).start().wait().ok()
    fixed = job.variant("fixed", "--data-group-size", 3, "--dp-mode", "diloco", "--lr", 1e-3, *flags)
    fixed.run().ok()
    assert not job.records("left_out") and job.column("loss") == fixed.column("loss")


def test_one_replicas_easy_batch_makes_no_other_absurd(job):
    Fleet(job, 1, 2, "allreduce", "--total-steps", 4, fault=partial(faults.easy_batch, 0, 2)).start().wait().ok()
    assert job.column("replicas") == [2] * 4 and not job.records("left_out")


@pytest.mark.parametrize("loses_store", [False, True])
def test_replicas_that_load_other_constants_do_not_train_apart(job, tmp_path, loses_store):
    """The refused replica comes back as a later one, even if it is back before the member has found the new store."""
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "head_dim": 8}
    sizes |= {"intermediate_size": 48, "moe_intermediate_size": 16, "num_key_value_heads": 2}
    model = samples.tiny_model("glm4_moe", **sizes)
    for number in range(2):
        model.model.layers[-1].mlp.gate.e_score_correction_bias[number] = 1
        model.save_pretrained(tmp_path / str(number))
    fault = partial(faults.find_a_new_store_late, tmp_path / "loaded") if loses_store else None
    fleet = Fleet(job, 1, 2, "allreduce", "--min-replicas", 2, fault=fault)

    def start(replica):
        own = ["--model-name", tmp_path / str(replica), "--checkpoint-path", tmp_path / f"disk-{replica}"]
        return fleet.start(replica, *own)

    # If the refused replica served the store, it could take it along before the other had heard that the run began.
    store = Running("store", "--dist-url", fleet.url)
    wait_until(lambda: "Serving" in store.output())
    machines = [start(0), start(1)]
    machines[1].wait(60).fails(2, "other weights under --model-name")
    wait_until(lambda: "training waits" in machines[0].output())
    if loses_store:
        (tmp_path / "loaded").unlink()
        store.kill()
        store = Running("store", "--dist-url", fleet.url)
        wait_until(lambda: "Serving" in store.output())
    machines[1] = start(1)  # When it joins, it takes the member's.
    wait_until(lambda: fleet.updates_of(1) or not machines[1].process.is_alive())
    assert machines[1].process.is_alive()
    fleet.wait_for_members(0, 1)
    stop(*machines)
    newest = (stored_tensors(max(job.saved(tmp_path / f"disk-{replica}").values())) for replica in range(2))
    first, second = ({key: t.tolist() for (_, kind, key), t in own.items() if kind == "constant"} for own in newest)
    assert first == second and any(any(values) for values in first.values())


def test_another_layout_is_refused_while_the_run_lives_and_may_follow_it(job):
    fleet = Fleet(job, 1, 3, "allreduce")
    store = Running("store", "--dist-url", fleet.url)
    wait_until(lambda: "Serving" in store.output())
    member = fleet.start(2)
    fleet.wait_for_members(2)
    strangers = [fleet.start(0, "--data-group-size", 1), fleet.start(1, "--pipeline-group-size", 2)]
    for stranger, shape in zip(strangers, ("1 × 1", "3 × 2"), strict=True):
        stranger.wait(30).fails(2, "has 3 × 1 ranks", f"expects {shape}")
    assert "dropped" not in stop(member)[0].stderr
    step = max(job.saved())
    fleet.start(0, "--data-group-size", 1, "--total-steps", step + 1).wait(30).ok()
    assert max(job.saved()) == step + 1


def test_a_joining_replica_that_the_runs_end_overtakes_begins_no_run_of_its_own(job):
    fleet = Fleet(
        job, 1, 2, "cocktail_sgd", "--total-steps", 8, fault=partial(faults.end_slowly_under_a_joining_replica, 4)
    )
    member = fleet.start(0)
    fleet.wait_for_members(0)
    late = fleet.start(1, "--checkpoint-path", job.folder / "late").wait().ok()
    assert member.wait().ok() and "have finished the run" in late.stdout and "again" not in late.stderr
    assert not job.saved(job.folder / "late")


def test_a_latecomer_with_another_runs_checkpoint_is_refused_and_a_lone_rank_starts_itself_over(job):
    ahead = Fleet(job.variant("ahead"), 1, 2, "allreduce")
    ahead.job.run("--total-steps", 1).ok()
    (saved,) = ahead.job.saved().values()
    saved.rename(saved.with_name(saved.name.replace("000000001", "000090000")))

    fleet = Fleet(job, 1, 2, "allreduce", "--heartbeat-timeout", 2)
    first = fleet.start(0)
    fleet.wait_for_members(0)
    fleet.start(1, "--checkpoint-path", ahead.job.checkpoints).wait().fails(2, "holds step 90000 of another run")

    def replicas_become(count):
        seen = len(job.records())
        wait_until(lambda: count in job.column("replicas")[seen:])

    command = [sys.executable, ROOT / "dist_lm_train.py", *job.flags, *fleet.flags, "--rank", 1]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as rank:
        try:
            replicas_become(2)
            rank.send_signal(signal.SIGSTOP)
            replicas_become(1)
            rank.send_signal(signal.SIGCONT)
            replicas_become(2)
        finally:
            rank.kill()
        assert "This replica was dropped" in rank.stderr.read()
    stop(first)
