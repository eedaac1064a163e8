import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from highball.comm.control.addresses import free_loopback_url
from highball.pipeline_parallel.executor import Objective
from tests.support import faults
from tests.support.jobs import ROOT, layout, stored_tensors
from tests.support.local import executor_for, load_part, micro_batches

OPTIONAL = [
    "datasets",
    "wandb",
    "peft",
    "accelerate",
    "psutil",
    "pyarrow",
    "pandas",
    "xxhash",
    "hypothesis",
    "backports",
    "bitsandbytes",
]


@pytest.mark.skipif(not shutil.which("g++") or torch.version.cuda is not None, reason="needs g++ and torch's CPU build")
def test_a_step_on_fake_cuda_tensors_has_none_on_the_host_and_reads_one_value(models, tmp_path):
    library, installed = tmp_path / "pretend_cuda.so", Path(torch.__file__).parent
    build = [
        "g++",
        "-std=c++20",
        "-shared",
        "-fPIC",
        f"-I{installed}/include",
        Path(__file__).with_name("pretend_cuda.cpp"),
    ]
    subprocess.run(
        [*build, f"-L{installed}/lib", f"-Wl,-rpath,{installed}/lib", "-lc10", "-ltorch_cpu", "-o", library], check=True
    )
    cases = {
        "gpt2:cocktail_sgd:adamw:bf16:cuda": models("gpt2"),
        "llama:cocktail_sgd:muon:fp16:torch": models("llama"),
        "h3:sharded_ps:muon:bf16:cuda": models("h3"),
        "lora:allreduce:adamw:fp32:cuda": models("gptj"),
        "gpt2:diloco:adamw:bf16:cuda": models("gpt2"),
        "sliced:zero3:muon:bf16:cuda:auto": models("qwen3"),
        "gpt2:zero1:adamw:fp16:cuda:cpu": models("gpt2"),
    }
    command = [
        sys.executable,
        "-m",
        "tests.without_gpu.fake_step",
        library,
        *(item for case in cases.items() for item in case),
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-5000:]
    assert json.loads(done.stdout) == [[1, 1, 1]] * 2 * len(cases)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "qwen3", "h3"])
def test_forward_and_backward_ask_for_no_value(models, family):
    """transformers skips some of its checks for fake tensors, so this looks at real ones."""

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function is not torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    executor = executor_for(load_part(models(family)))
    with Reads():
        loss = executor.train([micro_batches(2)], Objective(1, 1, 1), lambda chunk: None)
    assert loss > 0


@pytest.mark.parametrize("mode", ["allreduce", "sharded_ps", "cocktail_sgd"])
def test_copies_of_a_weight_stay_equal_on_devices_that_round_differently(job, mode):
    url = free_loopback_url()
    flags = [*layout(2, 2, mode), "--dist-url", url, "--train-warmup-steps", 2, "--total-steps", 6]
    disks = [job.folder / f"disk-{rank}" for rank in range(4)]
    machines = [
        job.start(*flags, "--rank", rank, "--checkpoint-path", disk, fault=partial(faults.another_device, rank))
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
    for command, expected in (
        (["pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner", "tests/gpu"], " passed"),
        (["benchmarks.gpu", "--rehearse"], "| step, H3 / transformer |"),
    ):
        done = subprocess.run(
            [sys.executable, "-m", *command], env=environment, cwd=ROOT, capture_output=True, text=True
        )
        assert done.returncode == 0 and expected in done.stdout, done.stdout[-4000:] + done.stderr[-4000:]
