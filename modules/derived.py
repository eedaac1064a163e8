"""Tensors that depend on the weights alone, such as H3's kernels: built once for an update, not for each micro-batch.

A module takes part by having a method `derive(length)`, and using its attribute `derived` whenever that is set.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


class Derived:
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._modules: list[Any] = [
            module for block in blocks for module in block.modules() if hasattr(module, "derive")
        ]
        self._last_backward = False

    @contextmanager
    def held(self, length: int) -> Iterator[None]:
        self._last_backward = False
        for module in self._modules:
            built = module.derive(length)
            module.derived = built.detach()
            if built.requires_grad:
                module.derived.requires_grad_().register_post_accumulate_grad_hook(partial(self._accumulated, built))
        try:
            yield
        finally:
            for module in self._modules:
                module.derived = None

    def pass_gradients_on(self) -> None:
        """Have the next backward, the update's last, carry what has accumulated on to the weights."""
        self._last_backward = True

    def _accumulated(self, built: Tensor, held: Tensor) -> None:
        if self._last_backward:
            built.backward(held.grad)
