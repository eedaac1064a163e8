"""Activations and their gradients at 2 to 8 bits, a row for each token.

Pretrained models put values a thousand times the usual size on a few tokens, and lesser outliers in a few channels.
So the largest rows travel apart in bf16. From the rest, each channel's mean is taken out, and a Hadamard rotation
spreads what stands out over its neighbours, before the codec rounds them in small buckets.

    payload = the numbers of the large rows (int32), those rows and the mean (bf16), and the codec's bytes
"""

import math

import torch
from torch import Tensor

from highball.comm.compression.format import Format
from highball.comm.compression.kernels import kernels_for
from highball.comm.compression.mask import Mask

_ROWS_FOR_EACH_LARGE = 64
_BUCKET = 64


def large_rows(rows: int) -> int:
    return -(-rows // _ROWS_FOR_EACH_LARGE)


def field_sizes(bits: int, rows: int, width: int) -> list[int]:
    return [4 * large_rows(rows), 2 * large_rows(rows) * width, 2 * width, Format(bits, 1, _BUCKET).size(rows * width)]


class ActivationCodec:
    def __init__(self, bits: int, width: int, device: torch.device) -> None:
        self._format, self._width = Format(bits, 1, _BUCKET), width
        self._kernels = kernels_for(device, self._format)
        self._rotation = _hadamard(math.gcd(width, _BUCKET)).to(device)

    def size(self, rows: int) -> int:
        return sum(field_sizes(self._format.bits, rows, self._width))

    def encode(self, rows: Tensor) -> Tensor:
        payload = rows.new_empty(self.size(len(rows)), dtype=torch.uint8)
        numbers, large, mean, codes = self._fields(payload, len(rows))
        chosen = torch.linalg.vector_norm(rows, dim=1).topk(len(numbers)).indices
        numbers.copy_(chosen)
        large.copy_(rows[chosen])
        rest = rows.index_fill(0, chosen, 0)
        mean.copy_(rest.sum(dim=0) / max(1, len(rows) - len(numbers)))
        rotated = (rest.sub_(mean).view(-1, len(self._rotation)) @ self._rotation).view(-1)
        self._kernels.encode(rotated, None, Mask(len(rotated), len(rotated)), self._format, 0, codes)
        return payload

    def decode(self, payload: Tensor, count: int) -> Tensor:
        numbers, large, mean, codes = self._fields(payload, count)
        rotated = payload.new_zeros(count * self._width, dtype=torch.float32)
        self._kernels.add_decoded(codes, Mask(len(rotated), len(rotated)), self._format, 1.0, rotated)
        rows = (rotated.view(-1, len(self._rotation)) @ self._rotation.T).view(count, -1).add_(mean)
        return rows.index_copy_(0, numbers.long(), large.float())

    def _fields(self, payload: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        numbers, large, mean, codes = payload.split(field_sizes(self._format.bits, rows, self._width))
        bf16 = torch.bfloat16
        return numbers.view(torch.int32), large.view(bf16).view(-1, self._width), mean.view(bf16), codes


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
