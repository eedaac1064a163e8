"""Turns the model flags into a transformers config, and refuses flags that contradict the config."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RevisionNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from highball.common import compat
from highball.common.errors import UsageError, first_line, refuse_missing_folder
from highball.modules.built_in import llama_of_size
from highball.modules.config import ModelConfig
from highball.modules.h3 import H3Config, H3ForCausalLM

log = logging.getLogger(__name__)

_SPARSE_LAYERS = {"indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"}

AutoConfig.register("h3", H3Config, exist_ok=True)
AutoModelForCausalLM.register(H3Config, H3ForCausalLM, exist_ok=True)


def read_config(name: str, revision: str | None = None) -> PreTrainedConfig:
    if os.path.isdir(name) and not Path(name, "config.json").exists():
        raise UsageError(f"--model-name is {name}, but that folder has no config.json.")
    with _reading_config(name, revision):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def current_commit(name: str, revision: str | None) -> str:
    """Return the commit that a Hub model's revision stands for now, or that it last stood for if the Hub is away."""
    with _reading_config(name, revision):
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name  # A folder for each commit.


@contextmanager
def _reading_config(name: str, revision: str | None) -> Iterator[None]:
    refuse_missing_folder("--model-name", name)
    try:
        yield
    except RevisionNotFoundError:
        raise UsageError(f"--model-revision is {revision}, but {name} has no such branch, tag or commit.") from None
    except Exception as error:  # The Hub client, the JSON reader and each config's validators all have their own.
        model = f"{name} at --model-revision {revision}" if revision else name
        raise UsageError(f"--model-name {model}: cannot read its config. {first_line(error)}") from None


def has_own_files(settings: ModelConfig) -> bool:
    """Return whether --model-name has a config to read.

    The flags alone describe the model of --model-size. They may describe an H3 model too, and its --model-name may
    then point at nothing.
    """
    if settings.model_size:
        return False
    if settings.family != "h3":
        return True
    if settings.model_name is None:
        return False
    if settings.load_pretrained_model:
        return True
    path = Path(settings.model_name, "config.json")
    return path.exists() and '"h3"' in path.read_text(errors="replace")


def load_architecture(settings: ModelConfig, vocabulary: int | None = None) -> PreTrainedConfig:
    """Return the model's config, after checking it against the flags.

    `vocabulary` is the tokenizer's size. Only a model without files of its own needs it.
    """
    if not has_own_files(settings):
        assert vocabulary is not None
        if settings.model_size:
            return llama_of_size(settings.model_size, vocabulary)
        return _new_h3(settings, vocabulary)
    if settings.model_name is None:
        raise UsageError("--model-name is missing. Give a Hugging Face model, such as distilbert/distilgpt2.")
    config = read_config(settings.model_name, settings.model_revision)
    description = f"{settings.model_name} ({config.model_type})"
    is_decoder = compat.auto_class(config) and not getattr(config, "is_encoder_decoder", False)
    if not is_decoder or not hasattr(config.get_text_config(), "vocab_size"):  # An encoder may have a text config too.
        raise UsageError(f"--model-name {description} is not a decoder-only language model.")
    if quantization := getattr(config, "quantization_config", None):
        if quantization.get("quant_method") != "mxfp4":
            raise UsageError(
                f"--model-name {description} is quantized, and cannot be trained. Use the unquantized model, "
                "with --lora-rank and --base-bits 4 if memory is short."
            )
        del config.quantization_config  # gpt-oss is published in no other form. Its experts are unpacked as they load.
    text_config = config.get_text_config()
    # Each entry is a flag, the value that it gives, and the config's value.
    stated: list[tuple[str, Any, Any]] = [
        ("--model-type", settings.family and settings.family.replace("_", ""), config.model_type.replace("_", "")),
        ("--embedding-dim", settings.embedding_dim, getattr(text_config, "hidden_size", None)),
        ("--num-heads", settings.num_heads, getattr(text_config, "num_attention_heads", None)),
        ("--attention-layers", settings.attention_blocks(), getattr(text_config, "attention_blocks", None)),
    ]
    if config.model_type == "h3":
        stated.append(("--num-layers", settings.num_layers, text_config.num_hidden_layers))
    for flag, given, actual in stated:
        if given is not None and given != actual:
            raise UsageError(f"{flag} is {given}, but {description} has {actual}. Leave the flag out, or correct it.")
    return config


def vocabulary_size(config: PreTrainedConfig) -> int:
    """Return the number of ids that the model has embeddings for. Some tokenizers have a few unused ids beyond it."""
    return int(config.get_text_config().vocab_size)


def check_fits(config: PreTrainedConfig, end_token: int, seq_length: int) -> None:
    """Raise unless the model has the token that ends and pads documents, and enough positions for `seq_length`."""
    if end_token >= vocabulary_size(config):
        raise UsageError(
            f"The tokenizer (--tokenizer-name) ends a document with id {end_token:,}, but the model's vocabulary has "
            f"only {vocabulary_size(config):,} tokens. Use the model's own tokenizer."
        )
    if (positions := max_positions(config)) and seq_length > positions:
        raise UsageError(f"--seq-length is {seq_length}, but the model has only {positions} positions. Lower it.")


def refuse_layerdrop(config: PreTrainedConfig, flag: str) -> None:
    """Raise if the model skips blocks at random, which the parallelism that `flag` turns on cannot handle.

    A skipped block may be the one that receives a stage's activation, or the one after which the head's weights are
    gathered.
    """
    for key in ("layerdrop", "decoder_layerdrop"):
        if rate := getattr(config.get_text_config(), key, 0):
            raise UsageError(
                f"The model's {key} is {rate}, so it skips blocks at random, which does not work with {flag}. "
                f"Set {key} to 0 in its config.json."
            )


def max_positions(config: PreTrainedConfig) -> int | None:
    """Return the longest sequence that the model accepts, or None if it has no limit."""
    text_config = config.get_text_config()
    positions = getattr(text_config, "max_position_embeddings", None) or getattr(text_config, "max_seq_len", None)
    return positions if positions and positions > 0 else None


def shortest_window(config: PreTrainedConfig) -> int | None:
    """Return the fewest tokens to which any layer limits its attention, or None. Families name that in many ways."""
    sizes = [
        value
        for name, value in vars(config.get_text_config()).items()
        if re.search(r"(window|window_size|window_length|chunk_size)$", name) and type(value) is int and value > 0
    ]
    return min(sizes, default=None)


def counts_from_sequence_start(config: PreTrainedConfig, seq_length: int) -> bool:
    """Return whether, at this length, attention depends on a token's index in the sequence and not on its position id.

    These cases begin too far into a sequence for a probe to see them. Llama 4 scales its attention by the index. Sparse
    attention, such as DeepSeek's, pools or chooses keys among all the earlier tokens of the sequence. Falcon rounds
    ALiBi's bias to bf16, so its error grows with the index.
    """
    text_config = config.get_text_config()
    if getattr(text_config, "alibi", False):
        return True
    if not _SPARSE_LAYERS.isdisjoint(getattr(text_config, "layer_types", None) or ()):
        return True
    return bool(getattr(text_config, "attn_temperature_tuning", False)) and seq_length >= text_config.floor_scale


def _new_h3(settings: ModelConfig, vocabulary: int) -> PreTrainedConfig:
    if settings.load_pretrained_model:
        raise UsageError("--model-type h3 without --model-name has no weights. Add --load-pretrained-model false.")
    try:
        return H3Config(
            vocab_size=-(-vocabulary // 8) * 8,  # Rounded up to a multiple of 8.
            hidden_size=settings.embedding_dim or 768,
            num_hidden_layers=settings.num_layers or 12,
            num_attention_heads=settings.num_heads,
            attention_blocks=settings.attention_blocks(),
        )
    except ValueError as error:
        raise UsageError(f"--embedding-dim, --num-heads, --num-layers and --attention-layers clash: {error}") from None
