"""An export keeps what its source had, and says nothing of the machine that trained it."""

import dataclasses
import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from highball.common.errors import HighballError, UsageError
from highball.modules import slices
from highball.modules.config import ModelConfig
from highball.modules.config_file import for_transformers_4
from highball.modules.safetensors_pieces import DTYPE_NAMES, SafetensorsWriter
from highball.modules.weight_files import public_name
from highball.training.checkpoints.migrations import fill_in_history
from highball.training.model import stored
from highball.training.model.export_folder import write_export
from highball.training.model.opening import open_stored_model, skeleton_of_run
from highball.training.model.part import ModelPart, open_model
from highball.training.model.source import Source, read_source
from highball.training.model.stored import StoredModel
from tests.support import samples, templates
from tests.support.jobs import Job, highball, layout
from tests.support.sites import Run


def weights_in(folder):
    return {file.name: safetensors.torch.load_file(file) for file in folder.glob("*.safetensors")}


def edit_json(file, without=(), **changes):
    kept = {key: value for key, value in json.loads(file.read_text()).items() if key not in without}
    file.write_text(json.dumps(kept | changes))


def exported(source, output, dtype=None, **settings):
    """Export a model that no update has changed, in this process."""
    model = open_stored_model([], ModelConfig(**{"model_name": str(source), "tokenizer_name": "bytes"} | settings))
    output.mkdir()
    write_export(model, output, False, dtype)
    return output


def test_weights_that_training_does_not_use_are_carried_over(tmp_path, corpus):
    source = tmp_path / "model"
    samples.tiny_model("mixtral").save_pretrained(source)  # Its experts have other names and shapes in memory.
    weights = safetensors.torch.load_file(source / "model.safetensors")
    second = {name: tensor.bfloat16() for name, tensor in weights.items() if name.startswith("model.layers.1.")}
    weights |= {name.replace("model.layers.1.", "mtp.layers.0."): tensor for name, tensor in second.items()}
    weights |= {name.replace("model.layers.1.", "model.layers.3."): tensor + 1 for name, tensor in second.items()}
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    safetensors.torch.save_file(weights, source / "model.safetensors", {"format": "pt"})
    job = Job(tmp_path, source, corpus, *layout(2, 1))
    job.run("--lr", 0, "--total-steps", 1).ok()

    moved = source.rename(tmp_path / "moved")
    export = ["export", "--checkpoint-path", job.checkpoints, "--output", tmp_path / "lacking"]
    highball(*export).fails(2, "The export needs model.layers.3.", "--model-name", "--allow-incomplete")
    assert not (tmp_path / "lacking").exists()
    (leftover := tmp_path / "lacking" / ".highball-draft-killed").mkdir(parents=True)
    assert "The export lacks model.layers.3." in highball(*export, "--allow-incomplete").ok().stderr
    assert not leftover.exists()
    exported = safetensors.torch.load_file(job.export("--model-name", moved) / "model.safetensors")
    torch.testing.assert_close(exported, weights, rtol=0, atol=0)


def _sharded_with_two_types(folder):
    model = samples.tiny_model("mixtral", num_local_experts=12).bfloat16()
    model.model.norm.float()
    model.save_pretrained(folder, max_shard_size="100KB")


def _with_fused_experts(folder):
    samples.tiny_model("mixtral").half().save_pretrained(folder, save_original_format=False)


def _without_a_prefix(folder):
    samples.tiny_model("gpt2").transformer.save_pretrained(folder)


def _tied_under_both_names(folder):
    model = samples.tiny_model("qwen2")
    model.save_pretrained(folder)
    safetensors.torch.save_file({k: v.clone() for k, v in model.state_dict().items()}, folder / "model.safetensors")


def _wrapper_with_transposed_experts(folder):
    text = {"vocab_size": 264, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
    text |= {"num_key_value_heads": 2, "moe_intermediate_size": 24, "num_experts": 4, "num_experts_per_tok": 2}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights |= {key: tensor.mT.contiguous() for key, tensor in weights.items() if ".experts." in key}
    safetensors.torch.save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    "write_source",
    [
        _sharded_with_two_types,
        _with_fused_experts,
        _without_a_prefix,
        _tied_under_both_names,
        _wrapper_with_transposed_experts,
    ],
)
def test_an_export_has_the_sources_config_and_its_keys_types_shapes_and_files(tmp_path, write_source):
    write_source(source := tmp_path / "source")
    export = exported(source, tmp_path / "export")
    torch.testing.assert_close(weights_in(export), weights_in(source), rtol=0, atol=0)
    assert (export / "config.json").read_bytes() == (source / "config.json").read_bytes()
    for index in source.glob("*.index.json"):
        assert (
            json.loads((export / index.name).read_text())["weight_map"] == json.loads(index.read_text())["weight_map"]
        )


def test_a_config_of_transformers_4_changes_only_in_what_the_run_and_the_export_changed(tmp_path, corpus):
    source = tmp_path / "model"
    model = samples.tiny_model("qwen2").bfloat16()
    model.model.norm.float()
    model.save_pretrained(source)
    edit_json(source / "config.json", ["rope_parameters", "dtype"], rope_theta=500000.0, torch_dtype="bfloat16")
    edit_json(source / "generation_config.json", eos_token_id=7, transformers_version="4.57.6")
    config, generation = (json.loads((source / n).read_text()) for n in ("config.json", "generation_config.json"))
    for name in ("LICENSE", "secrets.json"):
        (source / name).write_text(name)
    job = Job(tmp_path, source, corpus, "--total-steps", 1, "--untie-embeddings")
    job.run().ok()
    keys = weights_in(source)["model.safetensors"].keys()
    (source / "model.safetensors").unlink()
    job.run("--total-steps", 2).ok()
    shutil.rmtree(source)

    for flags, dtype in (([], "bfloat16"), (["--dtype", "fp32"], "float32")):
        export = job.export(*flags)
        changes = {"tie_word_embeddings": False, "torch_dtype": dtype}
        assert json.loads((export / "config.json").read_text()) == config | changes
        types = {key: tensor.dtype for key, tensor in weights_in(export)["model.safetensors"].items()}
        expected = dict.fromkeys([*keys, "lm_head.weight"], getattr(torch, dtype))
        assert types == expected | {"model.norm.weight": torch.float32}
    assert json.loads((export / "generation_config.json").read_text()) == generation | {"eos_token_id": [7, 256]}
    assert (export / "LICENSE").read_text() == "LICENSE" and not (export / "secrets.json").exists()


def test_a_checkpoint_of_an_earlier_release_takes_the_layout_from_its_source_unless_that_has_changed(tmp_path):
    source = templates.tokenizer_with("{{ messages }}", tmp_path / "source")
    _without_a_prefix(source)
    (source / "tokenizer.model").write_bytes(b"pieces")
    files = {name: (source / name).read_bytes() for name in ("config.json", "tokenizer.json", "tokenizer_config.json")}
    settings = dataclasses.asdict(ModelConfig(model_name=str(source)))
    state = {"settings": settings, "lineage": {"imported": False}, "model": {"--lora-targets": None}}
    fill_in_history(state["lineage"])
    model = StoredModel(skeleton_of_run(state, files, ModelConfig()))
    write_export(model, export := tmp_path / "export", False, None)
    torch.testing.assert_close(weights_in(export), weights_in(source), rtol=0, atol=0)
    assert (export / "tokenizer.model").read_bytes() == b"pieces"

    edit_json(source / "config.json", layer_norm_epsilon=0.5)
    write_export(model, export := tmp_path / "later", False, None)
    assert AutoModelForCausalLM.from_pretrained(export).config.layer_norm_epsilon == 1e-5


def test_a_model_from_random_weights_is_in_fp32_and_has_what_transformers_4_reads(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500000.0}
    samples.tiny_config("llama", rope_parameters=rope, dtype="bfloat16").save_pretrained(tmp_path / "source")
    export = exported(tmp_path / "source", tmp_path / "export", load_pretrained_model=False)
    config = json.loads((export / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (500000, {"rope_type": "linear", "factor": 2})
    assert (config["dtype"], config["architectures"]) == ("float32", ["LlamaForCausalLM"])
    assert {tensor.dtype for tensor in weights_in(export)["model.safetensors"].values()} == {torch.float32}
    assert json.loads((export / "tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.parametrize(
    ("family", "old_keys"),
    [
        ("gpt_neox", {"rotary_emb_base": 50, "rotary_pct": 0.5}),
        ("gemma3_text", {"rope_theta": 50.0, "rope_local_base_freq": 7.0}),
        ("qwen3_moe", {"rope_theta": 50.0, "num_experts": 4}),
        ("phi", {"rope_theta": 50.0, "partial_rotary_factor": 0.25}),
    ],
)
def test_each_family_gets_its_own_old_keys(family, old_keys):
    config = json.loads(AutoConfig.for_model(family, **old_keys).to_json_string())
    assert for_transformers_4(config) == config | old_keys != config


def test_the_tokenizers_files_are_the_sources_but_for_a_template_that_training_replaced(tmp_path, corpus):
    source = templates.tokenizer_with("{{ messages }}", tmp_path / "model")
    samples.tiny_model("llama").save_pretrained(source)
    (source / "chat_template.jinja").unlink()
    settings = json.loads((source / "tokenizer_config.json").read_text())
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "{{ messages }}"}))
    (source / "tokenizer.model").write_bytes(b"\x0a\xff pieces")
    (source / "special_tokens_map.json").write_text(json.dumps({"eos_token": settings["eos_token"]}))
    names = ["tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"]
    originals = {name: (source / name).read_bytes() for name in names}
    job = Job(tmp_path, source, corpus, "--tokenizer-name", source, "--total-steps", 1)
    job.run().ok()
    (tmp_path / "new.jinja").write_text("New: {{ messages }}")
    retemplated = job.variant("retemplated")
    retemplated.run("--chat-template", tmp_path / "new.jinja").ok()
    source.rename(tmp_path / "gone")

    export = job.export()
    assert {name: (export / name).read_bytes() for name in names} == originals
    export = retemplated.export()
    assert json.loads((export / "tokenizer_config.json").read_text()) == settings
    assert AutoTokenizer.from_pretrained(export).chat_template == "New: {{ messages }}"


def test_an_adapter_of_a_local_base_names_no_folder(tmp_path, models, corpus):
    base = shutil.copytree(models("llama"), tmp_path / "private" / "base")
    shutil.copy(corpus, tmp_path / "private" / "text.jsonl")
    # From any other folder, these two look like Hub ids.
    job = Job(tmp_path, "private/base", "private/text.jsonl", "--lora-rank", 2, "--total-steps", 1)
    job.run(cwd=tmp_path).ok()
    export = job.export("--adapter", "--model-name", base)
    assert [file.name for file in export.iterdir() if b"private" in file.read_bytes()] == []
    assert json.loads((export / "adapter_config.json").read_text())["base_model_name_or_path"] == "base"
    assert 'task-name: "text.jsonl"' in (export / "README.md").read_text()


def test_a_model_from_the_hub_keeps_its_id(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--org--base"
    samples.write_rows(repository / "snapshots" / ("a" * 40) / "config.json", [{}])
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    assert [public_name(name) for name in ("org/base", "org/other", "/a/b/base/")] == ["org/base", "other", "base"]


def test_a_host_that_starts_again_without_the_weight_files_keeps_their_layout(tmp_path, corpus):
    _sharded_with_two_types(source := tmp_path / "source")
    original = weights_in(source)
    run = Run(job := Job(tmp_path, source, corpus))
    run.start_host().kill()
    for file in source.glob("*.safetensors*"):
        file.unlink()
    run.start_host().kill()
    torch.testing.assert_close(weights_in(job.export()), original, rtol=0, atol=0)


def test_a_run_that_could_not_record_the_layout_is_not_exported_in_another_unasked(tmp_path):
    samples.tiny_config("llama").save_pretrained(tmp_path)
    settings = ModelConfig(model_name=str(tmp_path), tokenizer_name="bytes")
    model = StoredModel(ModelPart(*open_model(settings), dataclasses.replace(settings, load_pretrained_model=False), 2))
    model.part.settings = settings
    model.part.source = Source.from_stored(read_source(settings, None, Source()).stored())
    with pytest.raises(UsageError, match=r"has not recorded the layout.*--allow-incomplete"):
        write_export(model, tmp_path / "refused", False, None)
    write_export(model, tmp_path / "allowed", False, None, allow_incomplete=True)
    assert weights_in(tmp_path / "allowed")


@pytest.mark.parametrize("version", ["v1", "v2"])  # The replicas' mean, and a tensor-parallel checkpoint.
def test_a_checkpoint_gives_the_same_export_in_slices_of_any_length(tmp_path, monkeypatch, version):
    sample = Path(__file__).parents[1] / "training" / "checkpoints" / "stored" / version
    for module in (slices, stored):
        monkeypatch.setattr(module, "SLICE_LENGTH", 100)
    write_export(open_stored_model([str(sample / "checkpoints")], ModelConfig()), tmp_path, False, None)
    expected = safetensors.torch.load_file(sample / "exported.safetensors")
    torch.testing.assert_close(weights_in(tmp_path)["model.safetensors"], expected)


def test_a_checkpoint_that_changes_during_an_export_is_noticed(tmp_path):
    sample = Path(__file__).parents[1] / "modules" / "stored_lora"
    checkpoints = shutil.copytree(sample / "checkpoints", tmp_path / "checkpoints")
    model = open_stored_model([str(checkpoints)], ModelConfig(model_name=str(sample / "model")))
    write_export(model, tmp_path / "first", True, None)
    (file,) = checkpoints.glob("*/*/weights-*")
    file.write_bytes(file.read_bytes()[:-4] + b"flip")
    with pytest.raises(HighballError, match="changed while it was read"):
        write_export(model, tmp_path / "second", True, None)


def test_files_that_are_written_in_pieces_have_the_bytes_of_the_librarys(tmp_path):
    values = torch.arange(16, dtype=torch.uint8) % 2
    tensors = {f"é{name[::-1]}": values.clone().view(dtype) for dtype, name in DTYPE_NAMES.items()}
    tensors |= {"scalar": torch.tensor(1.0), "empty": torch.empty(0, 3), "matrix": torch.rand(3, 5)}
    writer = SafetensorsWriter(tensors, dict.fromkeys(tensors, tmp_path / "ours"))
    for key, tensor in tensors.items():
        writer.write(key, tensor.flatten().split(2))
    writer.finish()
    assert (tmp_path / "ours").read_bytes() == safetensors.torch.save(tensors, {"format": "pt"})
