"""Host folders of every released format must open. Run this file to store a sample of the current one."""

import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch

from highball.sites.host.folder import VERSION
from tests.support import samples
from tests.support.jobs import Job, Running
from tests.support.sites import Run

STORED = Path(__file__).parent / "stored"
FLAGS = ["--total-steps", 12, "--sync-steps", 4, "--sync-fragments", 2, "--sync-delay", 0, "--lockstep"]
FLAGS += ["--load-pretrained-model", "false"]


def run_in(folder):
    return Run(Job(folder, folder / "model", folder / "text.jsonl"), *FLAGS)


def copy_of(version, tmp_path):
    return run_in(shutil.copytree(STORED / f"version-{version}", tmp_path / str(version)))


def test_a_stored_folder_gives_its_global_model_and_the_run_goes_on(tmp_path):
    for version in range(1, VERSION + 1):
        run = copy_of(version, tmp_path)
        run.start_host()
        expected = json.loads((run.job.folder / "status.json").read_text())
        assert {key: run.status()[key] for key in expected} == expected
        run.host.process.terminate()
        run.host.wait().fails(1, "stopped by a signal")
        weights = {name: values.flatten() for name, values in run.job.exported_model().named_parameters()}
        torch.testing.assert_close(
            weights, safetensors.torch.load_file(run.job.folder / "global.safetensors"), rtol=0, atol=0
        )
        run.start_host()
        for process in (run.join("a"), run.host):
            process.wait().ok()
        # One of the two fragments never got the steps 5 and 6.
        assert run.job.records()[-1]["tokens"] == (12 + 10) * 4 * 16 // 2
        assert "already finished" in Running("host", *run.flags).wait().ok().stdout


def test_a_damaged_or_newer_folder_is_refused_by_name(tmp_path):
    run = copy_of(VERSION, tmp_path)
    root = run.job.checkpoints / "host"
    entry = sorted((root / "log").iterdir())[1]
    data = entry.read_bytes()
    entry.write_bytes(data[:2] + bytes([data[2] ^ 1]) + data[3:])
    Running("host", *run.flags).wait().fails(2, entry, "Restore it")
    entry.unlink()
    Running("host", *run.flags).wait().fails(2, entry, "is missing")
    (root / "format.json").write_text(json.dumps({"version": VERSION + 1}))
    Running("host", *run.flags).wait().fails(2, f"format version {VERSION + 1}", "Upgrade")


def stop_after_step(step):
    from highball.sites.site.leader import Action, Leader, Order

    original = Leader._decide

    def decide(leader):
        order = original(leader)
        if order.action == Action.TRAIN and order.step > step:
            signal.raise_signal(signal.SIGINT)
            return Order(Action.WAIT)
        return order

    Leader._decide = decide


def store_sample(target):
    from functools import partial

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "tie_word_embeddings": True}
        samples.tiny_config("llama", **sizes).save_pretrained(folder / "model")
        samples.write_rows(folder / "text.jsonl", [{"text": text} for text in samples.prose(15)])
        run = run_in(folder)
        run.start_host()
        run.join("a", faults=[partial(stop_after_step, 6)]).wait()
        status = {key: run.status()[key] for key in ("step", "tokens", "loss")}
        run.host.kill()
        private = shutil.ignore_patterns("identity.pem", "invites.json", "scratch", ".*")
        shutil.copytree(folder / "checkpoints" / "host", target / "checkpoints" / "host", ignore=private)
        shutil.copytree(folder / "model", target / "model")
        for file in (folder / "text.jsonl", folder / "a" / "global.safetensors"):
            shutil.copy(file, target)
        (target / "status.json").write_text(json.dumps(status))


if __name__ == "__main__":
    sys.exit(store_sample(STORED / f"version-{VERSION}"))
