"""What every implementation of the codec offers, and the choice between them."""

from typing import Protocol

import torch
from torch import Tensor

from highball.comm.codec.format import Format
from highball.comm.codec.mask import Mask


class Kernels(Protocol):
    """Vectors are flat and fp32; payloads are uint8, of `format.size(mask.count)` bytes."""

    def encode(
        self, x: Tensor, base: Tensor | None, mask: Mask, format: Format, noise_key: int, payload: Tensor
    ) -> None:
        """payload = quantize(top_k(mask(x − base)))"""

    def add_decoded(self, payload: Tensor, mask: Mask, format: Format, weight: float, target: Tensor) -> None:
        """target += weight × decode(payload)"""


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cpu":
        from highball.comm.codec import fused

        return fused
    from highball.comm.codec import reference

    return reference
