from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import ddp, faults, plain, pretending, samples
from tests.support.jobs import layout, stored_tensors

SERIAL, BY_TENSOR = ["--overlap-communication", "false"], ["--shard-strategy", "tensor"]
AUTO = ["--placement", "auto"]
# Each level meets each overlap, strategy and placement.
LAYOUTS = {
    "zero1": layout(1, 2, "zero1"),
    "zero1 serial by tensor on the CPU": [*layout(1, 3, "zero1"), *SERIAL, *BY_TENSOR, "--use-offload"],
    "zero1 auto, tensor parallel": [*layout(1, 2, "zero1", 2), *AUTO],
    "zero2, tensor parallel": layout(1, 2, "zero2", 2),
    "zero2 serial on the CPU": [*layout(2, 2, "zero2"), *SERIAL, "--placement", "cpu", "--pp-mode", "1f1b"],
    "zero2 auto by tensor": [*layout(1, 3, "zero2"), *BY_TENSOR, *AUTO, "--gpu-margin-mem-ratio", 0],
    "zero3 serial by tensor": [*layout(1, 2, "zero3"), *SERIAL, *BY_TENSOR],
    "zero3 recomputed on the CPU": [*layout(1, 3, "zero3"), "--placement", "cpu", "--activation-checkpointing"],
    "zero3 auto 2x2x2": [*layout(2, 2, "zero3", 2), *AUTO],
    "allreduce serial on the CPU": [*layout(1, 2), *SERIAL, "--use-offload"],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_follows_ddp(job, name):
    ddp.assert_matches(job, job.model, LAYOUTS[name])


@pytest.mark.parametrize(
    "flags",
    [
        [*layout(1, 2, "zero3"), "--activation-checkpointing"],
        layout(1, 1, "zero2", 2),
        [*layout(2, 1, "zero1"), "--pp-mode", "zero_bubble"],
    ],
    ids=["zero3", "tensor parallel", "zero_bubble"],
)
def test_compiled_blocks_follow_ddp(job, flags):
    result = ddp.assert_matches(job, job.model, [*flags, "--compile"], fault=pretending.compile_without_kernels)
    assert "Compiled in" in result.stdout and "eagerly" not in result.stderr


def test_a_model_larger_than_the_device_is_paged_through_it(job, models):
    folder = models(num_hidden_layers=16)  # 0.86 MB of weights, and four times that with gradients and moments.
    flags = [*layout(1, 1, "zero3"), *AUTO, "--activation-checkpointing", "--micro-batch-size", 1]
    assert "and 864 kB of 864 kB" not in ddp.assert_matches(job, folder, [*flags, "--device-memory", "800kB"]).stdout
    small = job.variant("small", "--model-name", folder, *flags)
    small.run("--device-memory", "60kB").fails(2, "--device-memory leaves this rank 60 kB")
    small.run("--placement", "cpu", "--cpu-memory-limit", "1MB").fails(2, "--cpu-memory-limit leaves this rank 1 MB")


@pytest.mark.parametrize(
    ("flags", "rank"),
    [
        (layout(1, 2, "zero3", 2), 3),
        ([*layout(2, 2, "zero2"), "--placement", "cpu"], 2),
        ([*layout(1, 2, "zero1", 2), *AUTO], 1),
    ],
    ids=["cuda", "cpu", "auto"],
)
def test_an_overflow_on_one_rank_skips_the_update_on_all(job, flags, rank):
    fp16 = ["--fp16", "--hysteresis", 1, "--initial-loss-scale", 1024]
    fp16 += ["--checkpoint-steps", 1, "--keep-checkpoints", 0]
    job.run(*flags, *fp16, fault=partial(faults.overflow, rank, [2])).ok()
    assert job.column("skipped") == [False, False, True, False]
    assert job.column("loss_scale") == [1024, 1024, 1024, 512]
    before, after, later = (stored_tensors(job.saved()[step]) for step in (2, 3, 4))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert not any(torch.equal(later[key], before[key]) for key in before if "mlp" in key[2])


def test_a_block_that_runs_twice_in_one_forward(job, models, corpus):
    expected = samples.tiny_model("gpt2")
    blocks = expected.transformer.h
    blocks[2] = blocks[0]
    folder = job.folder / "twice"
    expected.config.save_pretrained(folder)
    torch.save(expected.state_dict(), folder / "pytorch_model.bin")
    expected.config.use_cache = False
    history = plain.train(expected, plain.byte_sequences(corpus), 10, batch=8)
    job.run(*layout(1, 2, "zero3"), "--model-name", folder, "--total-steps", 10, fault=faults.repeat_a_block).ok()
    plain.assert_follows(job, history)


@pytest.mark.parametrize(
    ("family", "flags", "tolerance"),
    [
        ("h3", [], 1e-4),
        ("opt", ["--precision", "bf16"], 1e-2),
        ("mixtral", ["--optimizer", "muon", "--activation-checkpointing"], 3e-3),
        ("qwen2", ["--lora-rank", 2, "--tensor-group-size", 2], 1e-4),
    ],
)
def test_zero3_trains_and_evaluates_as_one_process_does(job, models, tmp_path, family, flags, tolerance):
    # Three batches to evaluate, the last of them short, so the replicas' turns are uneven.
    valid = samples.write_rows(tmp_path / "valid.jsonl", [{"text": "x" * 70 + "an odd length " * 7}])
    changes = {"router_aux_loss_coef": 0.1} if family == "mixtral" else {}
    common = ["--model-name", models(family, **changes), "--evaluation-data", valid, *flags]
    alone, sharded = job.variant("alone", *common), job.variant("sharded", *common)
    alone.run("--batch-size", 8, "--tensor-group-size", 1, "--activation-checkpointing", "false").ok()
    sharded.run("--data-group-size", 2, "--dp-mode", "zero3").ok()
    assert sharded.column("loss") == pytest.approx(alone.column("loss"), abs=tolerance)
    assert sharded.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=10 * tolerance)
    assert sharded.column("valid.loss", "valid") == pytest.approx(alone.column("valid.loss", "valid"), abs=tolerance)


def test_8bit_adam_follows_the_librarys_optimizer_in_any_number_of_shards(job, corpus):
    import bitsandbytes

    expected = AutoModelForCausalLM.from_pretrained(job.model)
    groups = plain.adamw(list(expected.parameters()), 1e-2).param_groups
    groups = [{"params": group["params"], "weight_decay": group["weight_decay"]} for group in groups]
    optimizer = bitsandbytes.optim.AdamW8bit(groups, 1e-3, eps=1e-6)
    tables = [module for module in expected.modules() if isinstance(module, torch.nn.Embedding)]
    for table in tables:  # As transformers' Trainer does.
        optimizer.mng.register_module_override(table, "weight", {"optim_bits": 32})
    history = plain.train(expected, plain.byte_sequences(corpus), 6, batch=12, optimizers=[optimizer])
    job.run(*layout(1, 3, "zero1"), "--optimizer", "8bit-adam", "--lr", 1e-3, "--total-steps", 6).ok()
    plain.assert_follows(job, history)
    plain.assert_same_weights(job.exported_model(), expected, atol=3e-4)
    codes = [tensor for (_, kind, _), tensor in stored_tensors(job.saved()[6]).items() if kind == "exp_avg_codes"]
    moments = [state["state1"] for state in optimizer.state.values()]
    assert 0 < sum(map(len, codes)) == sum(moment.numel() for moment in moments if moment.dtype == torch.uint8)


def test_backward_passes_through_a_later_stages_blocks_that_have_no_adapter(job, models):
    flags = ["--model-name", models("h3", attention_blocks=[0, 2]), "--lora-rank", 2, "--stage-layers", "1,2"]
    flags += ["--lora-targets", "0.mixer.q_proj,2.mixer.q_proj"]
    plain_run, sharded = job.variant("plain", *flags), job.variant("sharded", *flags)
    plain_run.run(*layout(2, 1), "--batch-size", 8).ok()
    sharded.run(*layout(2, 2, "zero3")).ok()
    assert sharded.column("grad_norm") == pytest.approx(plain_run.column("grad_norm"), rel=1e-3)
