import os
import signal
import time
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import bad_disks, faults, plain, samples
from tests.support.jobs import layout, stored_tensors, wait_until

COCKTAIL = layout(2, 2, "cocktail_sgd")
RUNS = {
    "allreduce": layout(2, 2),
    "sharded muon": [*layout(1, 3, "sharded_ps"), "--optimizer", "muon", "--precision", "bf16"],
    "fp16": [*layout(2, 1), "--fp16", "--initial-loss-scale", 2**19, "--loss-scale-window", 2],
    "sync in flight": [*COCKTAIL, "--quant-stochastic", "--optimizer", "muon"],
    "before and after the switch": [*COCKTAIL, "--train-warmup-steps", 4],
    "at the switch, and between syncs": [*layout(1, 3, "cocktail_sgd"), "--train-warmup-steps", 3, "--sync-steps", 2],
    "zero3, tensor parallel": [*layout(1, 2, "zero3", 2), "--precision", "bf16", "--placement", "auto"],
    "8 bits, offloaded": [*layout(1, 3, "zero2"), "--optimizer", "8bit-adam", "--use-offload"],
    "local with lora": [*layout(2, 2, "local"), "--sync-steps", 2, "--lora-rank", 2],
    "diloco in flight": [*layout(2, 2, "diloco"), "--sync-steps", 4, "--sync-fragments", 2, "--fp16"],
    "sparseloco": [*layout(1, 3, "sparseloco"), "--sync-steps", 2, "--sync-delay", 1, "--train-warmup-steps", 1],
    "lora": [*COCKTAIL, "--lora-rank", 2, "--load-pretrained-model", "false"],
}


def assert_same_run(job, other, step):
    torch.testing.assert_close(stored_tensors(job.saved()[step]), stored_tensors(other.saved()[step]), rtol=0, atol=0)
    for key in ("step", "loss", "lr", "grad_norm", "tokens", "loss_scale", "dp_bytes"):
        assert [record.get(key) for record in job.records()] == [record.get(key) for record in other.records()], key


@pytest.fixture
def random_job(job, models, tmp_path):
    """With dropout, and a shuffled mixture that wraps around."""
    short = samples.write_rows(tmp_path / "short.jsonl", [{"text": text} for text in samples.prose(3, seed=1)])
    flags = ["--model-name", models(resid_pdrop=0.1, embd_pdrop=0.1), "--task-name", f"{job.data}:2,{short}:1"]
    return job.variant("random", *flags, "--shuffle", "true", "--total-steps", 9, "--total-scheduler-steps", 9)


@pytest.mark.parametrize("name", RUNS)
def test_stopping_twice_in_nine_steps_gives_the_run_of_nine_steps(random_job, name):
    whole, stopped = (random_job.variant(folder, *RUNS[name]) for folder in ("whole", "stopped"))
    whole.run().ok()
    for total in (3, 6, 9):
        stopped.run("--total-steps", total).ok()
    assert_same_run(stopped, whole, 9)
    assert name != "fp16" or (any(whole.column("skipped")) and not all(whole.column("skipped")))


def test_saving_and_evaluating_do_not_change_the_run_and_a_slow_save_holds_its_own_step(random_job, tmp_path):
    other = samples.write_rows(tmp_path / "valid.jsonl", [{"text": text} for text in samples.prose(3, seed=2)])
    quiet, busy, resumed = (random_job.variant(folder, *COCKTAIL) for folder in ("quiet", "busy", "resumed"))
    quiet.run().ok()
    saving = ["--checkpoint-steps", 2, "--keep-checkpoints", 0]
    busy.run(*saving, "--evaluation-data", other, "--evaluation-steps", 1, fault=bad_disks.slow_disk).ok()
    assert_same_run(busy, quiet, 9)
    resumed.run("--load-checkpoint-path", busy.saved()[4]).ok()
    assert resumed.column("loss") == quiet.column("loss")[4:]
    torch.testing.assert_close(stored_tensors(resumed.saved()[9]), stored_tensors(quiet.saved()[9]), rtol=0, atol=0)


@pytest.mark.parametrize("flags", [layout(2, 2), [*COCKTAIL, "--sync-steps", 3]], ids=["allreduce", "rare syncs"])
def test_a_signal_to_any_rank_saves_on_all_and_the_run_carries_on(random_job, flags):
    whole, stopped = (random_job.variant(folder, *flags) for folder in ("whole", "stopped"))
    whole.run().ok()
    for rank, update, number in ((3, 0, signal.SIGTERM), (0, 4, signal.SIGINT)):
        stopped.run(fault=partial(faults.send_signal, rank, update, number)).fails(1, "The same command resumes it")
        step = max(stopped.saved())
        assert update < step < 9 and "final" not in {kind for _, kind, _ in stored_tensors(stopped.saved()[step])}
    stopped.run().ok()
    assert_same_run(stopped, whole, 9)


@pytest.mark.parametrize("target", ["launcher", "rank"])
def test_a_second_signal_stops_at_once(job, target):
    running = job.start(*layout(1, 2), "--total-steps", 10**6)
    wait_until(lambda: job.records())
    first, second = running.ranks()
    second.suspend()  # So that the update cannot finish.
    for _ in range(2):
        os.kill(running.process.pid if target == "launcher" else first.pid, signal.SIGTERM)
        time.sleep(0.5)
    running.wait(30).fails(1, "second signal")
    assert not job.saved()


def test_the_loss_curve_carries_on_through_any_exact_layout(job, corpus):
    expected = AutoModelForCausalLM.from_pretrained(job.model)
    history = plain.train(expected, plain.byte_sequences(corpus), 10, batch=12)
    by_tensor = [*layout(1, 3, "zero3"), "--shard-strategy", "tensor"]
    legs = [layout(2, 2, "sharded_ps"), layout(1, 2, "zero2", 2), layout(1, 1, tensor_size=4), by_tensor, layout(2, 2)]
    for leg, flags in enumerate(legs, start=1):
        result = job.run(
            *flags, "--batch-size", 12 // flags[3], "--total-steps", 2 * leg, "--total-scheduler-steps", 10
        ).ok()
    assert "--pipeline-group-size 1 → 2" in result.stderr and "--batch-size 4 → 6" in result.stderr
    plain.assert_follows(job, history)
    plain.assert_same_weights(job.exported_model(), expected)


def test_a_compressed_run_carries_on_over_other_stages(job):
    whole, moved = (job.variant(name, *COCKTAIL, "--total-scheduler-steps", 8, "--adam-eps", 1e-2) for name in "ab")
    whole.run("--total-steps", 8).ok()
    moved.run().ok()
    moved.run("--total-steps", 8, "--pipeline-group-size", 1).ok()
    assert moved.column("loss") == pytest.approx(whole.column("loss"), abs=1e-4)
    plain.assert_same_weights(moved.exported_model(), whole.exported_model(), atol=1e-3)


@pytest.mark.parametrize("flags", [layout(3, 1), layout(1, 3, "cocktail_sgd")], ids=["exact", "more replicas"])
def test_leaving_a_compressed_layout_folds_in_what_each_replica_owes(job, flags):
    common = [*COCKTAIL, "--total-scheduler-steps", 9]
    ended, halfway, moved = job.variant("ended", *common), job.variant("halfway", *common), job.variant("moved")
    ended.run("--total-steps", 5).ok()
    halfway.run("--total-steps", 6, "--checkpoint-steps", 5).ok()
    assert (
        "averaged"
        in moved.run(*flags, "--load-checkpoint-path", halfway.saved()[5], "--total-steps", 6, "--lr", 0).ok().stdout
    )
    average = ended.exported_model()
    plain.assert_same_weights(moved.exported_model(), average, atol=1e-6)
    plain.assert_same_weights(halfway.exported_model("--checkpoint-path", halfway.saved()[5]), average, atol=1e-6)


def test_trading_replicas_for_accumulation_names_the_total_that_keeps_the_schedule(job):
    whole, traded = job.variant("whole", *layout(1, 2)), job.variant("traded", "--gradient-accumulate-step", 2)
    whole.run("--total-steps", 8, "--checkpoint-steps", 4).ok()
    resume = ["--load-checkpoint-path", whole.saved()[4]]
    assert "pass --total-steps 12" in traded.variant("wrong").run(*resume, "--total-steps", 8).ok().stderr
    traded.run(*resume, "--total-steps", 12).ok()
    assert traded.column("loss") == pytest.approx(whole.column("loss")[4:], abs=1e-4)


def test_another_optimizer_starts_from_zero_with_a_warning(job):
    job.run().ok()
    assert "starts from zero" in job.run("--optimizer", "muon", "--total-steps", 6).ok().stderr


def test_another_model_is_refused_and_a_moved_one_is_not(job, models, tmp_path):
    job.run().ok()
    samples.tiny_model("gpt2", seed=1).save_pretrained(tmp_path / "retrained")
    samples.tiny_model("gpt2").save_pretrained(tmp_path / "moved")
    for folder, reason in (
        (models(num_hidden_layers=2), "n_layer: 3 there, but 2 here"),
        (tmp_path / "retrained", "other values"),
    ):
        job.run("--model-name", folder, "--total-steps", 6).fails(2, "another model", reason)
    job.run("--model-name", tmp_path / "moved", "--total-steps", 6).ok()
    assert job.column("step") == [1, 2, 3, 4, 5, 6]


def test_a_finished_run_is_left_alone(job):
    job.run().ok()
    saved = job.saved()
    assert "already finished" in job.run().ok().stdout
    copy = job.variant("copy")
    copy.run("--load-checkpoint-path", job.checkpoints).ok()
    assert list(copy.saved()) == [4]
    job.run("--load-checkpoint", "false").fails(2, "holds a checkpoint at step 4")
    assert job.saved() == saved and job.column("step") == [1, 2, 3, 4]


def test_a_finished_run_does_not_pass_for_another_one(job, tmp_path):
    at = job.flags.index("--total-steps")
    del job.flags[at : at + 2]
    first, moved, longer = (
        samples.write_rows(tmp_path / f"{name}.jsonl", [{"text": text}])
        for name, text in (("first", "a" * 120), ("moved", "a" * 120), ("longer", "b" * 190))
    )
    job.run("--task-name", first).ok()
    assert "already finished" in job.run("--task-name", moved).ok().stdout
    advice = ["another --checkpoint-path", "--total-steps above 2"]
    # One epoch of this has three steps, of which only the last would be trained.
    job.run("--task-name", longer).fails(2, f"--task-name: {first} there, but {longer} here", *advice)
    mixed = ["--task-name", f"{first},{longer}", "--total-steps", 4]
    job.run(*mixed).ok()
    changed = job.run(*mixed, "--task-name", f"{first}:3,{longer}", "--lr", 0.5)
    changed.fails(2, f"{first}:3,{longer} here", "--lr: 0.01 there, but 0.5 here")
    assert job.column("step") == [1, 2, 3, 4]
