import os
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch

from highball.comm.control.addresses import free_loopback_url
from highball.common import accelerator
from highball.training.config.run_config import Config, Environment
from highball.training.hardware import Hardware, settle_hardware
from tests.support import pretending
from tests.support.jobs import ROOT, layout, stored_tensors
from tests.support.local import load_part
from tests.support.ranks import on_ranks

OPTIONAL = [
    "datasets",
    "wandb",
    "peft",
    "accelerate",
    "pyarrow",
    "pandas",
    "xxhash",
    "hypothesis",
    "backports",
    "bitsandbytes",
    "xopen",
]


def test_ranks_that_each_see_another_gpu_as_number_zero_all_get_one(monkeypatch):
    own = threading.local()
    monkeypatch.setattr(accelerator, "count", lambda requested: 1)
    monkeypatch.setattr(accelerator, "identity", lambda device: own.uuid)
    monkeypatch.setattr(accelerator, "capability", lambda device: (7, 5))
    monkeypatch.setattr(accelerator, "start", lambda device: None)
    config = Config(environment=Environment(threads_are_set=True))

    def settle(rendezvous):
        own.uuid = f"GPU-{rendezvous.rank}"
        return settle_hardware(config, rendezvous)

    assert on_ranks(2, settle) == [Hardware(torch.device("cuda", 0), "fp16", ranks_on_machine=2)] * 2


def test_experts_multiply_in_sixteen_bits(models):
    part = load_part(models("mixtral"))
    part.start(Hardware(torch.device("cpu"), "bf16"))
    assert {p.dtype for p in part.stage.model.parameters() if p.ndim == 3} == {torch.bfloat16}


@pytest.mark.parametrize("mode", ["allreduce", "sharded_ps", "cocktail_sgd"])
def test_copies_of_a_weight_stay_equal_on_devices_that_round_differently(job, mode):
    url = free_loopback_url()
    flags = [*layout(2, 2, mode), "--dist-url", url, "--train-warmup-steps", 2, "--total-steps", 6]
    disks = [job.folder / f"disk-{rank}" for rank in range(4)]
    machines = [
        job.start(*flags, "--rank", rank, "--checkpoint-path", disk, fault=partial(pretending.another_device, rank))
        for rank, disk in enumerate(disks)
    ]
    for running in machines:
        running.wait().ok()
    copies = {}
    for disk in disks:
        for (_, kind, key), tensor in stored_tensors(job.saved(disk)[6]).items():
            assert kind != "weights" or torch.equal(tensor, copies.setdefault(key, tensor)), key
    assert "transformer.wte.weight@0" in copies


def test_the_gpu_tests_and_benchmark_run_on_a_cpu_with_only_the_core_libraries(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({OPTIONAL}))")
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path),
        "HIGHBALL_TEST_DEVICE": "cpu",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    # One interpreter and one layout are enough, since tests/emulated_gpu runs the others.
    tests = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner", "tests/gpu", "-k", "not share or sharded"]
    program = f"import pytest, benchmarks.gpu; assert pytest.main({tests}) == 0; benchmarks.gpu.main()"
    command = [sys.executable, "-c", program, "--rehearse"]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert "3 passed" in done.stdout and "| step, H3 / transformer |" in done.stdout
