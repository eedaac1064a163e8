"""Running a stage's own blocks: compiled or not, recomputed or not, and telling a listener where each pass is."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from highball.modules.probe import FRONT, ModelProbe


class _Milestone(torch.autograd.Function):
    """Autograd runs later operations first, so backward passes this between the two places that it separates."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, on_backward: Callable[[], None]) -> Tensor:
        context.on_backward = on_backward
        return hidden.view_as(hidden)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        context.on_backward()
        return gradient, None


class BlockRunner:
    def __init__(self, probe: ModelProbe, layers: range) -> None:
        self.recompute = False
        self.listener: Callable[[int], None] | None = None
        self._probe, self._first = probe, layers.start == 0
        self._place: int | None = None
        self._numbers: dict[nn.Module, int] = {}  # One module may stand at several places of the list.
        for number in layers:
            self._numbers.setdefault(probe.blocks[number], number)
        self._eager = {block: block.forward for block in self._numbers}
        self._forwards = dict(self._eager)
        for block in self._numbers:
            block.forward = partial(self._run, block)

    def route(self) -> list[int]:
        """The places of a forward pass."""
        probe, places = self._probe, [FRONT] if self._first else []
        for block in (probe.blocks[number] for number in probe.calls):
            if block in self._numbers:
                places += [self._numbers[block], *([probe.back] if block is probe.blocks[-1] else [])]
        return places

    def compile(self, enabled: bool = True) -> None:
        self._forwards = {b: torch.compile(f, dynamic=False) if enabled else f for b, f in self._eager.items()}

    def begin(self) -> None:
        self._place = FRONT if self._first else None
        if self.listener and self._first:
            self.listener(FRONT)

    def move(self, place: int | None, hidden: Tensor) -> Tensor:
        """Forward goes on to `place` with this activation, or with None ends."""
        if self.listener is None:
            return hidden
        if self._place is not None and hidden.requires_grad:
            hidden = _Milestone.apply(hidden, partial(self.listener, self._place))
        self._place = place
        if place is not None:
            self.listener(place)
        return hidden

    def _run(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        inputs: Sequence[Any] = args or [kwargs.pop("hidden_states")]
        inputs = [self.move(self._numbers[block], inputs[0]), *inputs[1:]]
        forward = partial(self._forwards[block], **kwargs)
        if self.recompute and torch.is_grad_enabled():
            output = checkpoint(forward, *inputs, use_reentrant=False)  # It replays the generators' state.
        else:
            output = forward(*inputs)
        if block is not self._probe.blocks[-1]:
            return output
        if isinstance(output, Tensor):
            return self.move(self._probe.back, output)
        return (self.move(self._probe.back, output[0]), *output[1:])
