"""QLoRA: keeps the blocks' frozen linear layers in 4 bits, through bitsandbytes' NF4 format."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from highball.common.errors import UsageError, first_line
from highball.common.libraries import import_bitsandbytes

_BLOCK = 64  # Weights that share an fp32 scale.
BYTES_PER_WEIGHT = 1 / 2 + 4 / _BLOCK


def quantizable_layers(blocks: Iterable[nn.Module]) -> dict[Tensor, Any]:
    """Return the frozen linear layers of these blocks, by their weight."""
    layers: list[Any] = [
        module for block in blocks for module in block.modules() if type(module) in (nn.Linear, Conv1D)
    ]
    return {layer.weight: layer for layer in layers if not layer.weight.requires_grad}


class QuantizedLayers:
    """Each layer is packed as soon as it has been loaded, so the whole model is never held in fp32."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._layers = quantizable_layers(blocks)
        self.weights = set(self._layers)
        self._packed: dict[Tensor, tuple[Tensor, Any]] = {}  # The codes, and bitsandbytes' `QuantState`.
        try:
            self._library: Any = import_bitsandbytes() if self._layers else None
        except ImportError as error:
            raise UsageError(f"--base-bits needs bitsandbytes, which fails to load: {first_line(error)}") from None

    def pack(self, parameters: Collection[Tensor]) -> None:
        """Quantize those of these loaded parameters that are the layers' weights, and free them."""
        for weight in self.weights.intersection(parameters):
            matrix = weight.data.T.contiguous() if isinstance(self._layers[weight], Conv1D) else weight.data
            self._packed[weight] = self._library.functional.quantize_4bit(matrix, blocksize=_BLOCK, quant_type="nf4")
            weight.data = torch.full((), torch.nan).expand(weight.shape)  # A stray read cannot pass unseen.

    def start(self, device: torch.device, dtype: torch.dtype) -> None:
        """Move the codes to the device, and make the layers compute with them in `dtype`."""
        for weight, (codes, state) in self._packed.items():
            state.to(device)
            state.dtype = dtype
            self._packed[weight] = (codes.to(device), state)
            layer = self._layers[weight]
            layer.forward = partial(_forward, self._library.matmul_4bit, layer, *self._packed[weight])

    def unpack(self) -> None:
        """Give the layers back their weights, with the rounding that the adapters were trained with."""
        for weight, (codes, state) in self._packed.items():
            matrix = self._library.functional.dequantize_4bit(codes, state).view(state.shape).float()
            weight.data = matrix.T.contiguous() if isinstance(self._layers[weight], Conv1D) else matrix
        self._packed = {}


def _forward(matmul: Any, layer: Any, codes: Tensor, state: Any, hidden: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(state.dtype)
    output: Tensor = matmul(hidden.to(state.dtype), codes.T, quant_state=state, bias=bias)
    return output
