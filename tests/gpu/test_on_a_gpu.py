"""`make test-gpu`. With HIGHBALL_TEST_DEVICE=cpu, those that can run without a GPU do, to keep them working."""

import os
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from highball.comm.compression import cuda, reference
from highball.comm.compression.format import Format
from highball.comm.compression.kernels import kernels_for
from highball.comm.config import NetworkConfig
from highball.comm.control.rendezvous import Rendezvous
from highball.comm.transport.group import Group
from highball.comm.transport.groups import connect
from highball.pipeline_parallel.objective import LossWeights
from tests.support import faults, plain, pretending
from tests.support.codec_cases import assert_like_reference, seeded_cases
from tests.support.jobs import layout
from tests.support.local import executor_for, load_part, micro_batches

KIND = os.environ.get("HIGHBALL_TEST_DEVICE")
GPU = torch.device("cuda", 0)
pytestmark = pytest.mark.skipif(KIND is None, reason="run by `make test-gpu`")
needs_gpu = pytest.mark.skipif(KIND != "cuda", reason="needs a GPU")
needs_two = pytest.mark.skipif(KIND != "cuda" or torch.cuda.device_count() < 2, reason="needs two GPUs")
ONE_CARD = ["--use-cuda", "--cuda-id", 0] if KIND == "cuda" else []
EXACT = [
    "--precision",
    "fp32",
    "--tf32",
    "false",
    "--lr",
    1e-3,
    "--adam-eps",
    1e-4,
]  # A small epsilon would magnify rounding.


def plain_run(job, batch, family_folder=None):
    expected = AutoModelForCausalLM.from_pretrained(family_folder or job.model)
    optimizers = [plain.adamw(list(expected.parameters()), 1e-3, eps=1e-4)]
    return expected, plain.train(expected, plain.byte_sequences(job.data), 4, batch, optimizers=optimizers)


@needs_gpu
@pytest.mark.parametrize("codec", ["cuda", "torch"])
def test_the_codecs_give_the_references_results(codec):
    kernels = kernels_for(GPU, Format(4, 0.2)) if codec == "cuda" else reference
    assert codec == "torch" or isinstance(kernels, cuda.CudaKernels)
    for case in seeded_cases(720, most_blocks=30):
        assert_like_reference(kernels, *case, device=GPU)
    assert_like_reference(kernels, "ties", 3_000_001, Format(2, 0.01), "random_rolling", 1.0, True, 0, GPU)


@needs_gpu
def test_the_kernels_run_on_the_current_stream():
    kernels, format = kernels_for(GPU, Format(32)), Format(32)
    x, decoded = torch.zeros(2, 1000, device=GPU)
    payload = torch.empty(format.size(1000), dtype=torch.uint8, device=GPU)
    x.fill_(0)  # A kernel's first launch may wait, as it is loaded.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x.fill_(1)
        kernels.encode(x, None, cuda.Mask(1000, 1000), format, 0, payload)
        kernels.add_decoded(payload, cuda.Mask(1000, 1000), format, 1.0, decoded)
        assert not torch.cuda.current_stream().query(), "The CPU must not have waited."
        assert decoded.sum().item() == 1000


@needs_gpu
@pytest.mark.parametrize("family", ["gpt2", "llama", "h3"])
def test_forward_and_backward_never_make_the_cpu_wait(models, family):
    executor = executor_for(load_part(models(family)), device=GPU)
    step = partial(executor.train, [micro_batches(2)], LossWeights(1, 1), lambda chunk: None)
    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second.item() == pytest.approx(first.item())


@needs_gpu
@pytest.mark.parametrize("backend", ["nccl", "cupy_nccl"])
def test_a_group_of_one_rank(backend):
    group = Group.alone("data")
    connect(group, torch.distributed.HashStore(), Rendezvous(NetworkConfig(), 0, 1), backend, GPU)
    values, copy = torch.arange(1000.0, device=GPU), torch.zeros(1000, device=GPU)
    group.all_reduce(values).wait()
    group.exchange({0: values}, {0: copy}).wait()
    assert torch.equal(copy.cpu(), torch.arange(1000.0))


@pytest.mark.parametrize("flags", [layout(1, 1), layout(2, 1), layout(1, 2), layout(1, 2, "sharded_ps")], ids=str)
def test_ranks_that_share_a_card_follow_a_plain_loop_on_the_cpu(job, flags):
    expected, history = plain_run(job, 4 * flags[3])
    job.run(*flags, *ONE_CARD, *EXACT, "--total-steps", 2, "--total-scheduler-steps", 4).ok()
    job.run(*flags, *ONE_CARD, *EXACT).ok()
    plain.assert_follows(job, history)
    plain.assert_same_weights(job.exported_model(), expected)
    assert min(job.column("peak_memory_bytes")) > 16 * 20_000


def test_cocktail_sgd_between_a_gpu_and_a_cpu_follows_the_run_on_cpus(job):
    flags = [*layout(1, 2, "cocktail_sgd"), *EXACT, "--total-steps", 8, "--train-warmup-steps", 2, "--adam-eps", 1e-2]
    on_cpus = job.variant("cpus", *flags)
    on_cpus.run("--use-cuda", "false").ok()
    for result in job.run_machines([*flags, "--rank", 0, *ONE_CARD], [*flags, "--rank", 1, "--use-cuda", "false"]):
        assert "torch codec" not in result.ok().stderr
    assert job.column("loss") == pytest.approx(on_cpus.column("loss"), abs=1e-3)


def test_fp16_skips_an_overflow_on_every_stage_and_learns(job):
    flags = ["--fp16", "--hysteresis", 1, "--initial-loss-scale", 1024, "--total-steps", 10, "--optimizer", "muon"]
    job.run(
        *layout(2, 1),
        *ONE_CARD,
        *flags,
        fault=partial(pretending.start_ranks_by, "fork", partial(faults.overflow, 1, [2])),
    ).ok()
    assert job.column("skipped") == [False] * 2 + [True] + [False] * 7 and job.column("loss_scale")[-1] == 512
    assert job.column("loss")[-1] < job.column("loss")[0] - 0.5


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "h3"])
def test_compiled_mixed_precision_follows_a_plain_loop(job, models, family):
    _, history = plain_run(job, 4, models(family))
    assert (
        "eagerly"
        not in job.run(*ONE_CARD, "--model-name", models(family), "--compile", "--lr", 1e-3, "--adam-eps", 1e-4)
        .ok()
        .stderr
    )
    plain.assert_follows(job, history, loss=2e-2, norm=5e-2)


@needs_two
@pytest.mark.parametrize("backend", ["nccl", "cupy_nccl"])
@pytest.mark.parametrize("flags", [layout(2, 1), layout(1, 2), layout(1, 2, "sharded_ps")], ids=str)
def test_nccl_between_two_cards_follows_a_plain_loop(job, backend, flags):
    expected, history = plain_run(job, 4 * flags[3])
    job.run(*flags, *EXACT, "--use-cuda", "--dist-backend", backend, "--dp-backend", backend).ok()
    plain.assert_follows(job, history)
    plain.assert_same_weights(job.exported_model(), expected)


@needs_two
@pytest.mark.parametrize("backend", ["nccl", "cupy_nccl"])
def test_cocktail_sgd_over_nccl_follows_its_run_over_gloo(job, backend):
    flags = [*layout(1, 2, "cocktail_sgd"), *EXACT, "--use-cuda", "--total-steps", 8, "--adam-eps", 1e-2]
    over_gloo = job.variant("gloo", *flags)
    over_gloo.run().ok()
    job.run(*flags, "--dp-backend", backend).ok()
    assert job.column("loss") == pytest.approx(over_gloo.column("loss"), abs=1e-3)
