"""Multimodal wrappers, and weights that are published in MXFP4."""

import json

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

from tests.support import plain, samples
from tests.support.jobs import Job, layout


def test_a_multimodal_wrapper_trains_its_text_model_and_keeps_the_rest(tmp_path, corpus):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 8,
    }
    text = samples.tiny_config("mistral").to_dict()
    config = AutoConfig.for_model("mistral3", text_config=text, vision_config=vision, image_token_index=263)
    model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "preprocessor_config.json").write_text('{"size": 7}')
    job = Job(tmp_path, tmp_path / "model", corpus, *layout(2, 1))
    job.run().ok()
    plain.assert_follows(job, plain.train(model, plain.byte_sequences(corpus), 4, 4))
    export = job.export()
    plain.assert_same_weights(AutoModelForImageTextToText.from_pretrained(export), model)
    assert (export / "preprocessor_config.json").read_text() == '{"size": 7}'


def test_gpt_oss_loads_from_its_published_format(tmp_path, corpus):
    sizes = {"intermediate_size": 64, "head_dim": 8, "num_key_value_heads": 2, "num_local_experts": 4}
    folder = tmp_path / "model"
    samples.tiny_model("gpt_oss", **sizes, num_experts_per_tok=2, router_aux_loss_coef=0.0).save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(119, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    job = Job(tmp_path, folder, corpus, *layout(2, 1))
    job.run().ok()
    expected = AutoModelForCausalLM.from_pretrained(folder, quantization_config=Mxfp4Config(dequantize=True)).float()
    plain.assert_follows(job, plain.train(expected, plain.byte_sequences(corpus), 4, 4))
    plain.assert_same_weights(job.exported_model(), expected, atol=2e-3)


def test_blocks_that_share_keys_and_values_train_as_one_stage_and_are_refused_as_two(tmp_path, corpus):
    sizes = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "global_head_dim": 16}
    sizes |= {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2}
    model = samples.tiny_model(
        "gemma4_text", **sizes, num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2
    )
    model.save_pretrained(tmp_path / "model")
    job = Job(tmp_path, tmp_path / "model", corpus)
    job.variant("split").run(*layout(2, 1)).fails(2, "cannot be split into these stages", "--pipeline-group-size 1")
    job.run().ok()
    assert job.column("loss") == pytest.approx(plain.train(model, plain.byte_sequences(corpus), 4, 4)["loss"], abs=1e-3)
