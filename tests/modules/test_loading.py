import json
import os
import shutil

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from highball.common.errors import UsageError
from tests.support import plain, samples
from tests.support.jobs import highball, layout
from tests.support.local import load_part, logits_through

TOKENS = torch.arange(32).view(2, 16)
# Each family's block list, and the modules of CocktailSGD's embeddings and head.
COCKTAIL = {
    "gpt2": ("h", ["wte", "wpe"], ["ln_f"], "lm_head"),
    "gpt_neo": ("h", ["wte", "wpe"], ["ln_f"], "lm_head"),
    "gptj": ("h", ["wte"], ["ln_f"], "lm_head"),
    "gpt_neox": ("layers", ["embed_in"], ["final_layer_norm"], "embed_out"),
    "llama": ("layers", ["embed_tokens"], ["norm"], "lm_head"),
    "opt": (
        "layers",
        ["embed_tokens", "embed_positions", "project_in"],
        ["final_layer_norm", "project_out"],
        "lm_head",
    ),
}


def cocktail_layers(model):
    """The state of the embeddings, of each block, and of the head."""
    blocks, front, back, head = COCKTAIL[model.config.model_type]
    body = getattr(model.base_model, "decoder", model.base_model)
    ends = [{name: getattr(body, name) for name in names} for names in (front, back)]
    ends[1][head] = model.get_output_embeddings()
    first, last = (torch.nn.ModuleDict(modules).state_dict() for modules in ends)
    return [first, *(block.state_dict() for block in getattr(body, blocks)), last]


def assert_loads(folder, model, stages=3):
    with torch.no_grad():
        expected = model.eval()(TOKENS).logits
    torch.testing.assert_close(logits_through([load_part(folder, stages, i) for i in range(stages)], TOKENS), expected)


def test_a_stage_needs_only_its_own_shards(tmp_path):
    model = samples.tiny_model("llama")
    model.save_pretrained(tmp_path, max_shard_size="20kB")
    assert_loads(tmp_path, model)
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    others = set(shards.values()) - {file for name, file in shards.items() if ".layers.1." in name}
    for file in others:
        (tmp_path / file).unlink()
    load_part(tmp_path, 3, 1)
    with pytest.raises(UsageError, match=r"lacks the weight file model-0000\d"):
        load_part(tmp_path, 3, 0)


def test_weights_of_more_layers_than_the_config_are_pointed_out(tmp_path, caplog):
    samples.tiny_model("gpt_neox").save_pretrained(tmp_path)
    samples.tiny_config("gpt_neox", num_hidden_layers=2).save_pretrained(tmp_path)
    load_part(tmp_path)
    assert "more layers than its config" in caplog.text


def test_large_16_bit_tensors_are_read_in_ranges(tmp_path):
    model = samples.tiny_model("llama", vocab_size=70_001).bfloat16()
    model.save_pretrained(tmp_path)
    assert_loads(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))


def test_a_pickled_file_of_a_base_model_loads(tmp_path):
    model = samples.tiny_model("opt")
    model.config.save_pretrained(tmp_path)
    torch.save(model.base_model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_loads(tmp_path, model)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    samples.tiny_config("opt").save_pretrained(tmp_path)
    torch.save({"weight": Trap()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match=r"pytorch_model\.bin"):
        load_part(tmp_path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("damage", ["no file", "cut short", "no tensor", "other shape"])
def test_damaged_weights_are_an_error_and_never_random(job, tmp_path, damage):
    file = shutil.copytree(job.model, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    name = "transformer.h.2.mlp.c_fc.weight"
    if damage == "no file":
        file.unlink()
    elif damage == "cut short":
        os.truncate(file, file.stat().st_size - 100)
    else:
        weight = tensors.pop(name)
        safetensors.torch.save_file(tensors | ({name: weight[:5]} if damage == "other shape" else {}), file)
    job.run(*layout(2, 1), "--model-name", file.parent).fails(
        2, file.name if damage in ("no file", "cut short") else name
    )


@pytest.mark.parametrize("family", COCKTAIL)
def test_cocktailsgds_per_layer_folders_load(tmp_path, family):
    model = samples.tiny_model(family)
    model.config.save_pretrained(tmp_path)
    for name, state in zip(["embs", 0, 1, 2, "lm_head"], cocktail_layers(model), strict=True):
        torch.save(state, tmp_path / f"pytorch_{name}.pt")
    assert_loads(tmp_path, model)
    (tmp_path / "pytorch_1.pt").unlink()
    load_part(tmp_path, 3, 0)
    with pytest.raises(UsageError, match=r"pytorch_1\.pt"):
        load_part(tmp_path, 3, 1)


def test_cocktailsgds_checkpoints_import_with_their_head_untied(job, tmp_path):
    trained = samples.tiny_model("gpt2", seed=5, tie_word_embeddings=False).half()
    layers = cocktail_layers(trained)
    folder = tmp_path / "theirs" / "checkpoint_30"
    folder.mkdir(parents=True)
    (folder.parent / "latest").write_text("30")
    (folder / "meta.json").write_text('{"step": 30}')
    for stage, own in enumerate((layers[:2], layers[2:])):
        state = {f"{position}.{name}": value for position, layer in enumerate(own) for name, value in layer.items()}
        torch.save(state, folder / f"prank_{stage}_checkpoint.pt")
    trained.float()

    theirs = ["--checkpoint-path", folder.parent, "--model-name", job.model, "--tokenizer-name", "bytes"]
    plain.assert_same_weights(job.exported_model(*theirs), trained, atol=0)
    flags = [*layout(3, 1), "--load-checkpoint-path", folder.parent, "--lr", 0]
    for total in (31, 32):  # The second resumes from a checkpoint of our own.
        job.run(*flags, "--total-steps", total).ok()
    assert job.column("step") == [31, 32]
    plain.assert_same_weights(job.exported_model(), trained, atol=0)

    (folder / "prank_1_checkpoint.pt").unlink()
    highball("export", *theirs, "--output", tmp_path / "out").fails(2, "prank_N_checkpoint.pt")
