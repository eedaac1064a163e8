"""The product of a linear layer, with a weight gradient that can be put off until the pipeline has time to spare."""

from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# By the weight's address, since a compiled backward can pass on nothing but tensors.
_keepers: "WeakValueDictionary[int, Deferred]" = WeakValueDictionary()


def product(layer: Any, with_bias: bool, hidden: Tensor) -> Tensor:
    transposed = isinstance(layer, Conv1D)
    bias = layer.bias if with_bias else None
    if not (getattr(layer, "defers", False) and hidden.requires_grad):
        return nn.functional.linear(hidden, layer.weight.T if transposed else layer.weight, bias)
    output: Tensor = _Deferring.apply(hidden.to(layer.weight.dtype), layer.weight.detach(), transposed)
    return output if bias is None else output + bias.to(output.dtype)


class _Deferring(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        context.save_for_backward(hidden, weight)
        context.transposed = transposed
        context.compiled = torch.compiler.is_compiling()
        return hidden @ (weight if transposed else weight.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _input_gradient(gradient, *context.saved_tensors, context.transposed, context.compiled), None, None


@torch.library.custom_op("highball::input_gradient", mutates_args=())
def _input_gradient(gradient: Tensor, hidden: Tensor, weight: Tensor, transposed: bool, compiled: bool) -> Tensor:
    """Also keeps the two factors of the weight's gradient: as copies where a compiler would reuse their memory."""
    factors = [(factor.clone() if compiled else factor).flatten(0, -2) for factor in (gradient, hidden)]
    _keepers[weight.data_ptr()].keep(weight.data_ptr(), *(factors[::-1] if transposed else factors))
    return gradient @ (weight.T if transposed else weight)


_input_gradient.register_fake(lambda gradient, hidden, *_: hidden.new_empty(hidden.shape))


class Deferred:
    """From its making on, these blocks' backward leaves out the gradients of the matrices among `gradients`."""

    def __init__(self, blocks: Iterable[nn.Module], gradients: Mapping[Tensor, Tensor], dtype: torch.dtype) -> None:
        self._targets: dict[int, Tensor] = {}
        self._backwards: deque[list[tuple[Tensor, Tensor, Tensor]]] = deque()
        layers: list[Any] = [m for block in blocks for m in block.modules() if type(m) in (nn.Linear, Conv1D)]
        for layer in layers:
            if layer.weight in gradients and layer.weight.dtype == dtype:
                layer.defers = True
                vars(layer).setdefault("forward", partial(product, layer, True))
                self._targets[layer.weight.data_ptr()] = gradients[layer.weight]
                _keepers[layer.weight.data_ptr()] = self

    def begin_backward(self) -> None:
        self._backwards.append([])

    def keep(self, address: int, left: Tensor, right: Tensor) -> None:
        self._backwards[-1].append((self._targets[address], left, right))

    @torch.no_grad()
    def catch_up(self) -> None:
        """Add the weight gradients of the oldest backward that still owes them."""
        for target, left, right in self._backwards.popleft():
            if left.dtype == target.dtype:
                target.addmm_(left.T, right)
            else:
                target.add_(left.T @ right)

    def forget(self) -> None:
        self._backwards.clear()
