"""Tiny models and text."""

import json
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import highball.modules.architecture  # noqa: F401  Registers H3.

_COMMON = {"vocab_size": 264, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_COMMON |= {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 128}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
FAMILIES = {
    "gpt2": {"n_positions": 128, **_NO_DROPOUT},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]], "window_size": 5, "num_layers": 3},
    "gptj": {"rotary_dim": 4, "n_positions": 128},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0, "max_position_embeddings": 128},
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": 6},
    "qwen2": {**_LLAMA, "tie_word_embeddings": True},
    "qwen3": {**_LLAMA, "head_dim": 8},
    "mixtral": {**_LLAMA, "num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0},
    "gemma2": {**_LLAMA, "head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 2.0},
    "bloom": {},
    "h3": {"embedding_dropout": 0.0, "state_size": 8},
}


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **{**_COMMON, **FAMILIES.get(family, {}), **changes})


def tiny_model(family, seed=0, **changes):
    """Every weight is moved off its initial value, so that one that failed to load shows."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def prose(count, seed=0):
    generator = random.Random(seed)
    words = ["slow", "links", "join", "the", "stages", "and", "replicas", "of", "a", "naïve", "model,", '"quoted"']
    return [" ".join(generator.choices(words, k=generator.randint(3, 30))) + "." for _ in range(count)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path
