"""Carrying activations, or their gradients, between neighbouring stages.

The slices of a stage hold the same activation. Each sends its share of the tokens, and the next stage's slices put
the shares together, so the link between stages carries it once.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from highball.comm.compression.activations import ActivationCodec
from highball.comm.transport.group import Group, Transfer, all_gather
from highball.common.timeline import span


class Boundary:
    """`step` is the direction: 1 forward, and −1 backward."""

    def __init__(
        self, pipeline: Group, tensor: Group, step: int, width: int, device: torch.device, bits: int | None = None
    ) -> None:
        self._pipeline, self._tensor, self._step, self._width, self._device = pipeline, tensor, step, width, device
        self._what = "activations" if step > 0 else "gradients"
        self._codec = ActivationCodec(bits, width, device) if bits and pipeline.size > 1 else None

    def send(self, values: Tensor) -> Transfer:
        rows = self._shares(values.detach().contiguous())[self._tensor.index]
        with span(f"send {self._what}"):
            message = self._codec.encode(rows) if self._codec and len(rows) else rows
            return self._pipeline.send(message, self._pipeline.index + self._step)

    def receive(self, shape: tuple[int, ...]) -> Callable[[], Tensor]:
        """Post the receive now. The result waits for it, and returns the values."""
        values, tensor = torch.empty(shape, device=self._device), self._tensor
        shares = self._shares(values)
        rows = shares[tensor.index]
        codec = self._codec if len(rows) else None
        message = rows.new_empty(codec.size(len(rows)), dtype=torch.uint8) if codec else rows
        transfer = self._pipeline.receive(message, self._pipeline.index - self._step)

        def arrived() -> Tensor:
            with span(f"receive {self._what}"):
                transfer.wait()
                if codec:
                    rows.copy_(codec.decode(message, len(rows)))
            all_gather(shares, tensor).wait()
            return values

        return arrived

    def _shares(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.view(-1, self._width).tensor_split(self._tensor.size)
