"""Running split layers (Shoeybi et al., "Megatron-LM", 2019), through hooks on the stock model.

The first matrices of an attention or MLP are split by output, and the last by input. That takes one sum over the
slices going forward, after the last, and one going back, before the first.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from highball.comm.compression.mask import key_of
from highball.comm.transport.group import Group, gathered
from highball.comm.transport.streams import generator_of
from highball.common.errors import UsageError, first_line
from highball.modules.products import product
from highball.modules.skeleton import probing
from highball.modules.stage import Stage
from highball.modules.tensor_parallel_plan import (
    COLUMN,
    GATHERED,
    ROW,
    SCATTERED,
    TensorParallelPlan,
    base_layer,
    plan_tensor_parallel,
)

_HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads", "split_size")
Operation = Callable[[Tensor], Tensor]


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: Operation, backward: Operation) -> Tensor:
        context.transposed = backward
        return forward(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.transposed(gradient), None, None


def _same(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


class TensorParallel:
    def __init__(self, stage: Stage, tensor_size: int, number: int) -> None:
        self.group: Group | None = None  # Without one, as in a trial, the other slices count as absent.
        self.tensor_size, self.number = tensor_size, number
        self.plan = TensorParallelPlan({}, {}, set())
        self.has_dropout = False
        if tensor_size == 1:
            return
        self.plan = plan_tensor_parallel(stage.model, stage.probe.blocks, tensor_size, number)
        own = {module for block in stage.blocks for module in block.modules()}
        for module, layers in self.plan.regions.items():
            if module in own:
                _Region(self, module, layers)
        self._try(stage)

    def summed(self, tensor: Tensor) -> Tensor:
        total = tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if self.group:
            self.group.all_reduce(total).wait()
        return total.to(tensor.dtype)

    def joined(self, tensor: Tensor) -> Tensor:
        return torch.cat(gathered(tensor, self.group) if self.group else [tensor] * self.tensor_size, dim=-1)

    def own_columns(self, tensor: Tensor) -> Tensor:
        return tensor.chunk(self.tensor_size, dim=-1)[self.number].contiguous()

    def _try(self, stage: Stage) -> None:
        """A family whose code counts on whole layers fails here, before anything is loaded."""
        wholes = {parameter: parameter.data for parameter in self.plan.shard_specs}
        for parameter, shard_spec in self.plan.shard_specs.items():
            parameter.data = parameter.data.narrow(shard_spec.dim, 0, shard_spec.shape(parameter.shape)[shard_spec.dim])
        received, outputs = None if stage.first else stage.probe.block_inputs[stage.layers.start], []
        try:
            with probing(stage.model):
                stage.model.train()
                for seed in range(2):
                    torch.default_generator.manual_seed(seed)
                    outputs.append(stage.forward(stage.probe.tokens, received)[0])
        except Exception as error:  # Any architecture's own code runs here.
            raise UsageError(
                f"--tensor-group-size is {self.tensor_size}, but {type(stage.model).__name__} does not run with split "
                f"layers ({first_line(error)}). Use stages, or --dp-mode zero3."
            ) from None
        self.has_dropout = not torch.equal(*outputs)
        for parameter, whole in wholes.items():
            parameter.data = whole


class _Region:
    """One attention or MLP. Dropout inside it differs between the slices, and dropout outside agrees."""

    def __init__(self, parallel: TensorParallel, module: nn.Module, layers: dict[nn.Module, str]) -> None:
        self._parallel = parallel
        self._entered: tuple[Tensor, Tensor] | None = None  # Layers that read one input share its sum in backward.
        self._outer_seed: int | None = None
        eager = torch.compiler.disable
        module.register_forward_pre_hook(eager(self._reset))
        if COLUMN in layers.values():
            for name in _HEAD_COUNTS:
                if isinstance(vars(module).get(name), int):
                    setattr(module, name, getattr(module, name) // parallel.tensor_size)
        for layer, style in layers.items():
            base = base_layer(layer)
            base.forward = partial(product, base, style in (COLUMN, GATHERED))  # Other biases follow the sum.
            if style != ROW:
                layer.register_forward_pre_hook(eager(partial(self._before, style)))
            if style != COLUMN:
                layer.register_forward_hook(eager(partial(self._after, style)))

    def _reset(self, *_: object) -> None:
        self._entered = self._outer_seed = None

    def _before(self, style: str, layer: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        parallel, (hidden,) = self._parallel, args
        if style == SCATTERED:
            return (_Pair.apply(hidden, parallel.own_columns, parallel.joined),)
        if self._entered is None or self._entered[0] is not hidden:
            self._entered = hidden, _Pair.apply(hidden, _same, parallel.summed)
        if style == COLUMN and self._outer_seed is None:
            self._outer_seed = generator_of(hidden.device).initial_seed()
            generator_of(hidden.device).manual_seed(key_of(self._outer_seed, parallel.number))
        return (self._entered[1],)

    def _after(self, style: str, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        parallel = self._parallel
        if style == GATHERED:
            return _Pair.apply(output, parallel.joined, parallel.own_columns)
        if self._outer_seed is not None:
            generator_of(output.device).manual_seed(key_of(self._outer_seed, "after"))
        self._reset()
        total = _Pair.apply(output, parallel.summed, _same)
        bias = base_layer(layer).bias
        return total if bias is None else total + bias.to(total.dtype)
