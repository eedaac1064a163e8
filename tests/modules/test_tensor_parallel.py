import pytest
import torch
from transformers import AutoModelForCausalLM

from highball.comm.control.addresses import free_loopback_url
from highball.comm.transport.groups import build_group
from highball.common.errors import UsageError
from highball.pipeline_parallel.objective import LossWeights
from tests.support import ddp, faults, pretending
from tests.support.jobs import layout, stored_tensors
from tests.support.local import executor_for, load_part, micro_batches
from tests.support.ranks import on_ranks

SMALL = {"intermediate_size": 48, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("family", "changes"),
    [(family, {}) for family in ("gpt2", "gpt_neox", "gptj", "llama", "qwen3", "gemma2", "mixtral")]
    + [("phi3", SMALL), ("olmo2", SMALL)],
)
def test_the_shards_gradients_make_up_those_of_transformers(models, family, changes):
    folder = models(family, **changes)
    (batch,) = micro_batches(1)
    expected = AutoModelForCausalLM.from_pretrained(folder)
    expected(batch.tokens, labels=batch.tokens).loss.backward()
    parts = [load_part(folder, tensor_size=(2, number)) for number in range(2)]

    def backward(rendezvous):
        part = parts[rendezvous.rank]
        part.tensor_parallel.group = build_group(rendezvous, "tensor", range(2))
        executor_for(part).train([[batch]], LossWeights(1 / 30, 1), lambda chunk: None)
        return {w.name: (w, chunk.view(chunk.grad, w)) for chunk in part.weights.chunks for w in chunk.spans}

    found = on_ranks(2, backward)
    assert any(weight.shard_spec for weight, _ in found[0].values())
    for name, parameter in expected.named_parameters():
        for weight, gradient in (gradients[name] for gradients in found):
            actual = sum(gradients[name][1] for gradients in found) if weight.partial else gradient
            whole = parameter.grad
            torch.testing.assert_close(
                actual, weight.shard_spec.of(whole) if weight.shard_spec else whole, rtol=1e-3, atol=1e-6
            )


def test_tensor_parallelism_with_stages_and_replicas_follows_ddp(job, models):
    ddp.assert_matches(job, models("qwen3"), [*layout(2, 2, "allreduce", 2), "--pp-mode", "zero_bubble"])
    # Each rank sends half of the activations: six sequences of 16 × 32 values in all.
    assert job.column("pp_bytes")[0] == pytest.approx(4 * 3 * 16 * 32, abs=64)


def test_muon_orthogonalizes_whole_matrices(job):
    whole, tensor_sharded = (job.variant(name, "--optimizer", "muon") for name in ("whole", "sharded"))
    whole.run("--batch-size", 8).ok()
    tensor_sharded.run(*layout(1, 2, "zero1", 2)).ok()
    torch.testing.assert_close(
        tensor_sharded.exported_model().state_dict(), whole.exported_model().state_dict(), rtol=0, atol=2e-3
    )


def test_dropout_is_replayed_exactly_and_agrees_between_tensor_ranks(job, models):
    flags = ["--model-name", models(resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2), *layout(1, 2, "cocktail_sgd", 2)]
    kept = job.variant("kept", *flags)
    recomputed = job.variant("recomputed", *flags, "--activation-checkpointing")
    kept.run(fault=faults.assert_tensor_ranks_agree).ok()
    recomputed.run().ok()
    torch.testing.assert_close(stored_tensors(recomputed.saved()[4]), stored_tensors(kept.saved()[4]), rtol=0, atol=0)


def test_no_tensor_rank_compiles_unless_all_do(job, models):
    flags = ["--model-name", models(resid_pdrop=0.2), *layout(1, 1, tensor_size=2)]
    eager = job.variant("eager", *flags)
    mixed = job.variant("mixed", *flags, "--dist-url", free_loopback_url())
    eager.run().ok()
    ranks = [mixed.start("--rank", n, "--compile", n == 0, fault=pretending.compile_to_other_dropout) for n in (0, 1)]
    first, _ = (rank.wait().ok() for rank in ranks)
    assert mixed.column("grad_norm") == eager.column("grad_norm")
    assert "Rank 1, which shares this stage, does not compile" in first.stderr


def test_tensor_ranks_that_draw_different_masks_are_refused_only_with_dropout(job, models):
    job.run(*layout(1, 1, tensor_size=2), fault=pretending.heterogeneous_dropout).ok()
    dropping = job.variant("dropping", "--model-name", models(resid_pdrop=0.1), *layout(1, 1, tensor_size=2))
    dropping.run(fault=pretending.heterogeneous_dropout).fails(2, "Ranks 0 to 1", "different dropout")


@pytest.mark.parametrize(
    ("family", "tensor_size", "message"),
    [("gpt2", 3, "4 attention heads"), ("llama", 4, "2 key-value heads"), ("h3", 2, "no plan")],
)
def test_what_cannot_be_split_is_refused(models, family, tensor_size, message):
    with pytest.raises(UsageError, match=f"--tensor-group-size is {tensor_size}.*{message}"):
        load_part(models(family), tensor_size=(tensor_size, 0))
