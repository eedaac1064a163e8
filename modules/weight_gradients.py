"""Linear layers whose weight gradients can be deferred, as the zero-bubble pipeline schedule needs.

The backward of a linear layer is two matrix products. The previous stage waits for one of them, the input's gradient.
The other, the weight's gradient, can be computed later, when the stage would otherwise be idle.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# Keyed by the weight's address, because a compiled backward can pass nothing but tensors to an operator.
_queue_by_weight: "WeakValueDictionary[int, DeferredWeightGradients]" = WeakValueDictionary()


def linear_forward(layer: Any, with_bias: bool, hidden: Tensor) -> Tensor:
    """Compute an `nn.Linear` or `Conv1D` layer, and defer its weight's gradient if the layer is set up for that."""
    transposed = isinstance(layer, Conv1D)
    bias = layer.bias if with_bias else None
    if not (getattr(layer, "defers_weight_gradient", False) and hidden.requires_grad):
        return nn.functional.linear(hidden, layer.weight.T if transposed else layer.weight, bias)
    output: Tensor = _DeferredLinear.apply(hidden.to(layer.weight.dtype), layer.weight.detach(), transposed)
    return output if bias is None else output + bias.to(output.dtype)


class _DeferredLinear(torch.autograd.Function):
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
    """Return the input's gradient, and record the two factors of the weight's gradient.

    In compiled code the factors are copied, because the compiler would reuse their memory.
    """
    factors = [(factor.clone() if compiled else factor).flatten(0, -2) for factor in (gradient, hidden)]
    left, right = factors[::-1] if transposed else factors
    _queue_by_weight[weight.data_ptr()].record(weight.data_ptr(), left, right)
    return gradient @ (weight.T if transposed else weight)


_input_gradient.register_fake(lambda gradient, hidden, *_: hidden.new_empty(hidden.shape))


class DeferredWeightGradients:
    """A queue of the weight gradients that backward passes have left out, oldest pass first.

    Constructing it makes the blocks' linear layers defer, if their weight is of type `dtype` and has a buffer in
    `gradients`.
    """

    def __init__(self, blocks: Iterable[nn.Module], gradients: Mapping[Tensor, Tensor], dtype: torch.dtype) -> None:
        self._gradient_buffers: dict[int, Tensor] = {}
        self._pending: deque[list[tuple[Tensor, Tensor, Tensor]]] = deque()
        layers: list[Any] = [m for block in blocks for m in block.modules() if type(m) in (nn.Linear, Conv1D)]
        for layer in layers:
            if layer.weight in gradients and layer.weight.dtype == dtype:
                layer.defers_weight_gradient = True
                vars(layer).setdefault("forward", partial(linear_forward, layer, True))
                self._gradient_buffers[layer.weight.data_ptr()] = gradients[layer.weight]
                _queue_by_weight[layer.weight.data_ptr()] = self

    def begin_backward(self) -> None:
        self._pending.append([])

    def record(self, address: int, left: Tensor, right: Tensor) -> None:
        """Record that left.T @ right is still to be added to the gradient of the weight at `address`."""
        self._pending[-1].append((self._gradient_buffers[address], left, right))

    @torch.no_grad()
    def compute_oldest(self) -> None:
        """Accumulate the weight gradients of the oldest backward pass in the queue."""
        for target, left, right in self._pending.popleft():
            if left.dtype == target.dtype:
                target.addmm_(left.T, right)
            else:
                target.add_(left.T @ right)

    def clear(self) -> None:
        self._pending.clear()
