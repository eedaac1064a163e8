"""Quantizes activations and their gradients to between 2 and 8 bits. They are matrices with a row for each token.

Pretrained models put values a thousand times the usual size on a few tokens, and lesser outliers in a few channels.
So the rows with the largest norms, the outlier rows, are sent separately in bf16. From the other rows each channel's
mean is subtracted. A Hadamard rotation then spreads any large value over its neighbours, and the codec quantizes the
result in small buckets.

A payload holds the outlier rows' indices (int32), those rows (bf16), the mean (bf16), and the codec's bytes.
"""

import math

import torch
from torch import Tensor

from highball.comm.compression.format import Format
from highball.comm.compression.kernels import kernels_for
from highball.comm.compression.mask import Mask

_ROWS_PER_OUTLIER = 64
_BUCKET = 64


def _outlier_count(rows: int) -> int:
    return -(-rows // _ROWS_PER_OUTLIER)


def field_sizes(bits: int, rows: int, width: int) -> list[int]:
    """Return the bytes of each of a payload's four fields."""
    outliers = _outlier_count(rows)
    return [4 * outliers, 2 * outliers * width, 2 * width, Format(bits, 1, _BUCKET).size(rows * width)]


class ActivationCodec:
    """Converts fp32 matrices of shape (rows, `width`) to uint8 payloads, and back."""

    def __init__(self, bits: int, width: int, device: torch.device) -> None:
        self._format = Format(bits, 1, _BUCKET)
        self._width = width
        self._kernels = kernels_for(device, self._format)
        self._rotation = _hadamard(math.gcd(width, _BUCKET)).to(device)

    def size(self, rows: int) -> int:
        """Return the bytes of the payload for this many rows."""
        return sum(field_sizes(self._format.bits, rows, self._width))

    def encode(self, rows: Tensor) -> Tensor:
        payload = rows.new_empty(self.size(len(rows)), dtype=torch.uint8)
        outlier_indices, outliers, mean, codes = self._fields(payload, len(rows))
        indices = torch.linalg.vector_norm(rows, dim=1).topk(len(outlier_indices)).indices
        outlier_indices.copy_(indices)
        outliers.copy_(rows[indices])
        rest = rows.index_fill(0, indices, 0)
        mean.copy_(rest.sum(dim=0) / max(1, len(rows) - len(outlier_indices)))
        rotated = (rest.sub_(mean).view(-1, len(self._rotation)) @ self._rotation).view(-1)
        self._kernels.encode(rotated, None, Mask(len(rotated), len(rotated)), self._format, 0, codes)
        return payload

    def decode(self, payload: Tensor, count: int) -> Tensor:
        """Return the matrix in a payload of `count` rows."""
        outlier_indices, outliers, mean, codes = self._fields(payload, count)
        rotated = payload.new_zeros(count * self._width, dtype=torch.float32)
        self._kernels.add_decoded(codes, Mask(len(rotated), len(rotated)), self._format, 1.0, rotated)
        rows = (rotated.view(-1, len(self._rotation)) @ self._rotation.T).view(count, -1).add_(mean)
        return rows.index_copy_(0, outlier_indices.long(), outliers.float())

    def _fields(self, payload: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return views of the payload's fields, each in its own type."""
        outlier_indices, outliers, mean, codes = payload.split(field_sizes(self._format.bits, rows, self._width))
        bf16 = torch.bfloat16
        return outlier_indices.view(torch.int32), outliers.view(bf16).view(-1, self._width), mean.view(bf16), codes


def _hadamard(size: int) -> Tensor:
    """Return an orthonormal Hadamard matrix. `size` must be a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
