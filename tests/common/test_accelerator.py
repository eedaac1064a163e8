import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from highball.cli.launcher import start_method
from highball.comm.control.addresses import Location
from highball.comm.control.rendezvous import Rendezvous
from highball.comm.transport.groups import cpu_backend
from highball.comm.transport.nccl import avoid_false_peer_to_peer
from highball.common import accelerator
from highball.common.errors import UsageError, is_lack_of_memory
from highball.training import hardware
from highball.training.kernel_report import describe_builds
from tests.support import pretending
from tests.support.jobs import ROOT, config_of, layout


def pretend(monkeypatch, kind, count=1, **properties):
    """Make torch a build for this kind of GPU."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    monkeypatch.setattr(accelerator, "_properties", lambda device: SimpleNamespace(**properties))


@pytest.mark.parametrize(
    "flags",
    [
        "--device cpu --use-cuda",
        "--device cuda --use-cuda false",
        "--device mps --use-cuda",
        "--device cpu --cuda-id 0",
    ],
)
def test_flags_that_name_two_devices_are_refused(flags):
    with pytest.raises(UsageError, match=r"--device \w+ contradicts --"):
        config_of(flags)


def test_device_on_the_command_line_replaces_use_cuda_in_a_file(tmp_path):
    (tmp_path / "config.yaml").write_text("use_cuda: false")
    assert config_of(f"--config {tmp_path}/config.yaml").layout.device_kind == "cpu"
    assert config_of(f"--config {tmp_path}/config.yaml --device mps").layout.device_kind == "mps"


def test_a_device_that_is_absent_is_refused_with_the_reason(monkeypatch):
    pretend(monkeypatch, "xpu", count=0)
    with pytest.raises(UsageError, match=r"--device xpu, but torch finds no such GPU.*Intel"):
        accelerator.require("xpu")
    pretend(monkeypatch, "xpu", count=1)
    accelerator.require("xpu")
    with pytest.raises(UsageError, match=r"--device mps, but torch .* is not built for it"):
        accelerator.require("mps")


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_ranks_are_forked_only_for_the_cpu_on_linux(monkeypatch, kind):
    pretend(monkeypatch, kind)
    monkeypatch.setattr(torch.version, "cuda", None)  # As on ROCm.
    assert start_method(config_of("")) == "spawn"
    assert start_method(config_of("--device cpu")) == "fork"
    monkeypatch.setattr(sys, "platform", "darwin")
    assert start_method(config_of("--device cpu")) == "spawn"


def test_the_ranks_of_a_mac_share_its_gpu(monkeypatch):
    pretend(monkeypatch, "mps")
    assert hardware.choose_device(None, gpus=1, place=1, neighbours=2) == torch.device("mps", 0)


def test_a_mac_and_linux_on_one_subnet_do_not_use_gloo():
    first, second, mac = (
        Location(name, "10.0.0.0/24", system) for name, system in enumerate(["linux"] * 2 + ["darwin"])
    )
    assert (cpu_backend([first, second]), cpu_backend([first, mac])) == ("gloo", "tls")


@pytest.mark.parametrize(
    ("message", "is_the_gpus"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("HIP out of memory. Tried to allocate 20.00 MiB", True),
        ("MPS backend out of memory (MPS allocated: 9.01 GB, other allocations: 1.52 MB)", True),
        ("Invalid buffer size: 16.00 GB", True),
        ("Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes.", False),
    ],
)
def test_every_backends_lack_of_memory_is_recognized(message, is_the_gpus):
    assert is_lack_of_memory(RuntimeError(message))
    assert accelerator.is_out_of_memory(RuntimeError(message)) == is_the_gpus


@pytest.mark.parametrize(
    ("name", "capability", "own", "expected"),
    [
        ("NVIDIA GeForce RTX 4090", (8, 9), {}, {"NCCL_P2P_DISABLE": "1"}),
        ("NVIDIA GeForce RTX 3090", (8, 6), {}, {"NCCL_P2P_LEVEL": "NVL"}),
        ("NVIDIA GeForce RTX 4090", (8, 9), {"NCCL_P2P_DISABLE": "0"}, {}),
        ("NVIDIA GeForce RTX 4090", (8, 9), {"NCCL_P2P_LEVEL": "SYS"}, {}),
        ("NVIDIA H100", (9, 0), {}, {}),
    ],
)
def test_nccl_makes_no_direct_copies_between_gaming_cards(monkeypatch, name, capability, own, expected):
    pretend(monkeypatch, "cuda", count=2, name=name, major=capability[0], minor=capability[1])
    monkeypatch.setattr(os, "environ", dict(own))
    avoid_false_peer_to_peer()
    assert os.environ == own | expected


def test_a_job_on_macos_reads_nothing_that_only_linux_has(job):
    job.run(*layout(1, 2, "diloco"), "--optimizer", "muon", fault=pretending.on_macos).ok()
    assert len(job.records()) == 4


def test_native_windows_is_pointed_to_wsl2():
    command = [sys.executable, "-c", "import sys; sys.platform = 'win32'; import highball.cli.main"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 2 and "WSL2" in done.stderr and done.stderr.count("\n") == 1


def test_a_run_says_when_torch_cannot_see_the_gpu(monkeypatch, caplog):
    pretend(monkeypatch, "xpu", count=0)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(hardware, "log", logging.getLogger("test"))
    config = config_of("", OMP_NUM_THREADS="1")
    assert hardware.settle_hardware(config, Rendezvous(config.network, 0, 1)).device.type == "cpu"
    assert "cannot see this machine's GPU" in caplog.text
    assert "Intel's GPU driver" in describe_builds()[1]
