"""What a forward pass keeps for backward, found by running a model's skeleton on a few tokens."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from highball.modules.probe import FRONT
from highball.modules.skeleton import CheapProducts, is_phantom, probing
from highball.modules.stage import Stage
from highball.modules.tensor_parallel_plan import COLUMN, ROW, TensorParallelPlan

_LENGTH = 8
Site = tuple[int, bool]  # A place, and whether tensor parallelism divides what is kept there.


class Footprint(NamedTuple):
    """Bytes for one sequence, by site."""

    linear: dict[Site, float]
    quadratic: dict[Site, float]  # The scores of an attention that is not fused.
    ends_in_sum: bool  # A block keeps nothing after its last split layer, so recomputing stops short of that sum.

    def at(self, place: int, length: int, tensor_size: int) -> float:
        return sum(
            (self.linear.get(site, 0) * length + self.quadratic.get(site, 0) * length**2)
            / (tensor_size if site[1] else 1)
            for site in ((place, False), (place, True))
        )


def measure_footprint(
    stage: Stage, plan: TensorParallelPlan | None, dtype: torch.dtype, fused_attention: bool
) -> Footprint:
    """`stage` must be the whole model, still as phantoms."""
    (short, _), (long, ends_in_sum) = (_kept(stage, plan, dtype, length) for length in (_LENGTH, 2 * _LENGTH))
    squares = {site: max(0, long[site] - 2 * short[site]) / (2 * _LENGTH**2) for site in long}
    linear = {site: (long[site] - squares[site] * (2 * _LENGTH) ** 2) / (2 * _LENGTH) for site in long}
    return Footprint(linear, {} if fused_attention else squares, ends_in_sum)


class _Product(torch.autograd.Function):
    """Costs nothing, and keeps what a product with a trained weight keeps."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        if weight.requires_grad:
            context.save_for_backward(hidden.to(dtype))
        return torch.randn(*hidden.shape[:-1], width, dtype=dtype)


class _SizedProducts(CheapProducts):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and is_phantom(args[1]):
            return _Product.apply(args[0], args[1], len(args[1]), self._dtype)
        if getattr(function, "__name__", "") == "addmm" and is_phantom(args[2]):
            return _Product.apply(args[1], args[2], args[2].shape[1], self._dtype)
        return super().__torch_function__(function, types, args, kwargs)


def _kept(stage: Stage, plan: TensorParallelPlan | None, dtype: torch.dtype, length: int) -> tuple[Counter[Site], bool]:
    kept = Counter[Site]()
    held = {p.untyped_storage().data_ptr(): p.data for p in stage.model.parameters()}
    now = {"place": FRONT, "split": False, "just summed": False, "ends in sum": False}

    def pack(tensor: Tensor) -> None:
        now["just summed"] = False
        if (storage := tensor.untyped_storage()).data_ptr() not in held:
            held[storage.data_ptr()] = tensor.detach()  # Alive, so that its address is not used again.
            kept[now["place"], bool(now["split"])] += storage.nbytes()

    def mark(split: bool, *_: object) -> None:
        now.update({"split": split, "just summed": not split})

    def reach(place: int) -> None:
        now.update({"place": place, "ends in sum": now["just summed"]})

    layers: list[tuple[nn.Module, str]] = (
        [item for region in plan.regions.values() for item in region.items()] if plan else []
    )
    with ExitStack() as context:
        for layer, style in layers:
            if style in (COLUMN, ROW):
                context.enter_context(layer.register_forward_hook(partial(mark, style == COLUMN)))
            if style == COLUMN:
                context.enter_context(layer.register_forward_pre_hook(partial(mark, False)))
        context.enter_context(probing(stage.model, _SizedProducts(dtype)))
        stage.model.train()
        context.enter_context(torch.enable_grad())
        context.enter_context(torch.autocast("cpu", dtype, enabled=dtype != torch.float32))
        context.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda _: torch.empty(0)))
        stage.runner.listener = reach
        stage.forward(torch.zeros(1, length, dtype=torch.long), None)
        stage.runner.listener = None
    return kept, bool(now["ends in sum"])
