"""LoRA adapters, through peft."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from highball.common.errors import UsageError, first_line
from highball.common.libraries import import_bitsandbytes
from highball.modules.config import ModelConfig
from highball.modules.probe import find_blocks


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def base_name(name: str) -> str:
    """Return the name that a parameter or module had before peft wrapped it."""
    return name.replace(".base_layer", "")


def _is_linear(module: nn.Module) -> bool:
    """Return whether a module is a plain linear layer. Some routers derive from nn.Linear, but return more."""
    return isinstance(module, nn.Linear | Conv1D) and type(module).__name__.endswith(("Linear", "Conv1D"))


def whole_modules(model: PreTrainedModel, settings: ModelConfig) -> dict[str, nn.Module]:
    """Return the modules that --lora-train names, and any that share their weights, as a tied head does."""
    modules = {name: module for name, module in model.named_modules() if name and list(module.parameters())}
    named: dict[str, nn.Module] = {}
    for target in map(str.strip, settings.lora_train.split(",")) if settings.lora_train else ():
        found = {name: module for name, module in modules.items() if f".{name}".endswith(f".{target}")}
        if not found:
            known = sorted({name.rsplit(".")[-1] for name, module in modules.items() if not list(module.children())})
            raise UsageError(f"--lora-train names {target!r}, but the model's modules are: {', '.join(known)}.")
        named |= found
    trained = {parameter for module in named.values() for parameter in module.parameters()}
    inside = {inner for module in named.values() for inner in module.modules()}
    sharing = {
        n: m for n, m in modules.items() if m not in inside and not trained.isdisjoint(m.parameters(recurse=False))
    }
    return named | sharing


def adapter_config(model: PreTrainedModel, settings: ModelConfig) -> Any:
    """Return the `peft.LoraConfig` for the flags. Only the linear layers inside the blocks can be adapted."""
    from peft import LoraConfig

    assert settings.lora_rank is not None
    in_blocks = set(find_blocks(model).modules())
    whole = {inner for module in whole_modules(model, settings).values() for inner in module.modules()}
    layers = {name: m for name, m in model.named_modules() if m in in_blocks and _is_linear(m) and m not in whole}
    if settings.lora_targets is not None:
        targets = [target.strip() for target in settings.lora_targets.split(",")]
        for target in targets:
            if not any(name.endswith(f".{target}") for name in layers):
                known = ", ".join(sorted({name.rsplit(".")[-1] for name in layers}))
                raise UsageError(f"--lora-targets names {target!r}, but the blocks' linear layers are: {known}.")
        suffixes = tuple(f".{target}" for target in targets)
        layers = {name: layer for name, layer in layers.items() if name.endswith(suffixes)}
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        lora_dropout=settings.lora_dropout or 0.0,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )


def add_adapters(model: PreTrainedModel, settings: ModelConfig) -> None:
    """Add LoRA adapters to the model in place, and freeze its other parameters but for those of --lora-train."""
    with contextlib.suppress(ImportError):  # peft would import it anyway, and works without it.
        import_bitsandbytes()
    from peft import inject_adapter_in_model

    whole = whole_modules(model, settings)
    try:
        inject_adapter_in_model(adapter_config(model, settings), model)
    except ValueError as error:
        raise UsageError(
            f"peft cannot adapt these layers; name others with --lora-targets: {first_line(error)}"
        ) from None
    for module in whole.values():
        module.requires_grad_(True)


def initialize_adapter(name: str, weight: Tensor, generator: torch.Generator) -> None:
    """Initialize one LoRA factor as peft does: A is random and B is zero, so training starts from the base model."""
    if ".lora_A." in name:
        nn.init.kaiming_uniform_(weight, a=math.sqrt(5), generator=generator)
    else:
        nn.init.zeros_(weight)
