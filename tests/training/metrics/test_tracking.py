import json
import os
import pty
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from highball.training.metrics.reporter import sink_makers
from tests.support import plain, pretending, samples
from tests.support.jobs import ROOT, config_of, highball, layout
from tests.support.wandb_files import read_run, wandb_env

KEYS = {
    "step",
    "loss",
    "lr",
    "grad_norm",
    "tokens",
    "step_s",
    "tokens_per_s",
    "tflops",
    "dp_bytes",
    "pp_bytes",
    "replicas",
    "peak_memory_bytes",
}


def test_the_metrics_file_has_a_line_for_each_update_and_evaluation(job, tmp_path):
    held_out = samples.write_rows(tmp_path / "valid.jsonl", [{"text": text} for text in samples.prose(9, seed=1)])
    flags = ["--gradient-accumulate-step", 2, "--total-steps", 7, "--evaluation-steps", 3, "--evaluation-num-batch", 5]
    result = job.run(*layout(2, 2, "cocktail_sgd"), *flags, "--evaluation-data", held_out).ok()
    assert all(record.keys() >= KEYS for record in job.records())
    assert job.column("step") == [2, 4, 6, 8] and job.column("tokens") == [256, 512, 768, 1024]
    assert job.column("step", "valid") == [4, 6, 8]
    assert "1,024 tokens in all" in result.stdout and "step 8/7  loss" in result.stdout and "\x1b" not in result.stdout

    sequences = plain.byte_sequences(held_out)[:20]
    with torch.no_grad():
        loss = job.exported_model()(sequences, labels=sequences).loss
    assert job.records("valid")[-1]["valid.loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert job.records("valid")[-1]["valid.perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    evaluate = ["eval", "--evaluation-data", held_out, "--batch-size", 4, "--evaluation-num-batch", 5]
    printed = highball(*evaluate, "--checkpoint-path", job.checkpoints).ok().stdout.split()
    assert [float(printed[1]), float(printed[3])] == pytest.approx([loss.item(), loss.exp().item()], rel=1e-4)
    printed = (
        highball(*evaluate, "--model-name", job.model, "--tokenizer-name", "bytes", "--seq-length", 16).ok().stdout
    )
    untrained = AutoModelForCausalLM.from_pretrained(job.model)(sequences, labels=sequences).loss.item()
    assert float(printed.split()[1]) == pytest.approx(untrained, abs=1e-5)


def test_a_new_run_moves_an_earlier_runs_metrics_aside(job):
    job.metrics.write_text("earlier\n")
    job.run().ok()
    assert job.column("step") == [1, 2, 3, 4] and job.metrics.with_suffix(".jsonl.1").read_text() == "earlier\n"


def test_a_terminal_gets_a_live_display(job):
    screen, terminal = pty.openpty()
    command = [sys.executable, ROOT / "dist_lm_train.py", *map(str, job.flags)]
    process = subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"})
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError):  # The terminal closes with the process.
        while True:
            shown += os.read(screen, 4096) or os.read(-1, 1)
    assert process.wait() == 0
    for part in ("━", "step 4/4", "loss", "tokens/s", "left", "\x1b[?25h"):
        assert part.encode() in shown


def test_many_ranks_and_a_resume_make_one_wandb_run_with_every_step_and_no_secret(job, tmp_path):
    env = wandb_env(tmp_path, WANDB_MODE="offline", WANDB_NAME="trial", HF_TOKEN="hf_secret", MY_PASSWORD="my_secret")
    flags = [*layout(2, 2, "cocktail_sgd"), "--project-name", "test", "--evaluation-data", job.data]
    for total in (3, 6):
        job.run(*flags, "--total-steps", total, env=env).ok()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    runs = [read_run(file) for file in files]
    assert len(runs) == 2 and {(run.id, run.name, run.project) for run in runs} == {(runs[0].id, "trial", "test")}
    logged = [row for run in runs for row in run.history]
    for event, key in (("train", "loss"), ("train", "dp_bytes"), ("valid", "valid.loss")):
        assert [(row["step"], row[key]) for row in logged if key in row] == [
            (r["step"], r[key]) for r in job.records(event)
        ]
    assert runs[0].config["dp_mode"] == "cocktail_sgd" and runs[0].config["task_name"] == job.data.name
    assert [path.name for path in tmp_path.glob("wandb/offline-run-*/files/*")] == []
    for private in (tmp_path.parent, sys.executable, ROOT, "--project-name"):
        assert not any(str(private).encode() in file.read_bytes() for file in files), private
    assert {run.host for run in runs} == {""}
    assert not any(b"_secret" in file.read_bytes() for file in files) and "_secret" not in json.dumps(runs[0].config)

    branch = job.variant("branch", "--load-checkpoint-path", job.checkpoints, "--project-name", "test")
    branch.run("--total-steps", 7, env=env).ok()
    assert len({read_run(file).id for file in tmp_path.glob("wandb/offline-run-*/*.wandb")}) == 2


def test_only_a_project_turns_wandb_on():
    def is_on(flags, **variables):
        return "wandb" in sink_makers(config_of(flags, **variables), "run", 1, 1, resumed=False)

    assert not is_on("", WANDB_ENTITY="lab", WANDB_MODE="online", WANDB_NAME="trial", WANDB_RUN_ID="1")
    assert is_on("", WANDB_PROJECT="ours") and is_on("--project-name ours")


@pytest.mark.parametrize("trouble", ["no key", "down", "not installed"])
def test_training_goes_on_with_one_notice_when_wandb_cannot_be_used(job, tmp_path, trouble):
    env = wandb_env(tmp_path, **({"WANDB_API_KEY": "0" * 40} if trouble == "down" else {}))
    fault = pretending.hide_wandb if trouble == "not installed" else None
    result = job.run(*layout(1, 2), "--project-name", "test", env=env, fault=fault).ok()
    assert job.column("step") == [1, 2, 3, 4]
    assert len(result.stderr.splitlines()) == 1 and "wandb" in result.stderr
    if trouble != "not installed":
        (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
        assert [row["loss"] for row in read_run(file).history] == job.column("loss")
