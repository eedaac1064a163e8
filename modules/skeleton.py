"""A full-size model that takes no memory, and can still be run.

Each parameter is a phantom: an overlapping view of one short random vector. Products with phantoms are replaced by
cheap stand-ins that still depend on every input, so a forward pass shows what feeds into what, at any model size.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from highball.comm.compression.mask import key_of

_OFFSETS = 4096
_FOLD = 8


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Only parameters: buffers such as rotary frequencies are computed once, and must stay real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta:
            return None  # Keeps the object, and with it any tie.
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def build_skeleton(config: PreTrainedConfig, adapt: Callable[[PreTrainedModel], None] | None = None) -> PreTrainedModel:
    with parameters_on_meta():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        if adapt:
            adapt(model)
    longest = max(sum(parameter.shape) for parameter in model.parameters())
    noise = torch.randn(longest + _OFFSETS, generator=torch.Generator().manual_seed(0)) / 2
    phantoms = {
        parameter: nn.Parameter(
            noise.as_strided(parameter.shape, [1] * parameter.ndim, key_of(name) % _OFFSETS), parameter.requires_grad
        )
        for name, parameter in model.named_parameters()
    }
    for module in model.modules():
        module._parameters.update({name: phantoms[old] for name, old in module._parameters.items() if old is not None})
    return model


class CheapProducts(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is F.linear and len(args) > 1 and is_phantom(args[1]):
            return function(_folded(args[0]), args[1][:, :_FOLD], *args[2:], **kwargs)
        if name == "addmm" and is_phantom(args[2]):
            return function(args[0], _folded(args[1]), args[2][:_FOLD], **kwargs)
        if name in ("matmul", "__matmul__") and is_phantom(args[1]):
            return function(_folded(args[0]), args[1][:_FOLD], **kwargs)
        if function is F.embedding and is_phantom(args[1]):
            return args[1][args[0]]
        return function(*args, **kwargs)


def is_phantom(tensor: Tensor) -> bool:
    return tensor.stride() == (1, 1) and min(tensor.shape) > _FOLD


def _folded(tensor: Tensor) -> Tensor:
    width = tensor.shape[-1]
    return F.pad(tensor, (0, -width % _FOLD)).unflatten(-1, (-1, _FOLD)).sum(dim=-2) / width**0.5


@contextmanager
def probing(model: PreTrainedModel, products: CheapProducts | None = None) -> Iterator[None]:
    configs = {id(module.config): module.config for module in model.modules() if isinstance(module, PreTrainedModel)}
    chosen = [(config, config._experts_implementation) for config in configs.values()]
    for config, _ in chosen:
        config._experts_implementation = "eager"  # A grouped product would copy out every phantom expert.
    model.eval()
    try:
        with torch.no_grad(), products or CheapProducts():
            yield
    finally:
        model.train()
        for config, implementation in chosen:
            config._experts_implementation = implementation
