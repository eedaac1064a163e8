"""The two memories that a rank keeps its model in, each with a budget. On a CPU they differ only in the books."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from highball.comm.transport.streams import CPU
from highball.common.errors import UsageError
from highball.common.text import byte_size


class Pool:
    def __init__(self, device: torch.device, limit: float = math.inf, flag: str = "") -> None:
        self.device, self.limit, self._flag = device, limit, flag
        self.used = self.peak = 0

    def claim(self, size: int) -> None:
        if self.used + size > self.limit:
            raise UsageError(
                f"{self._flag} leaves this rank {byte_size(self.limit)}, but it needs at least "
                f"{byte_size(self.used + size)}. `highball plan` finds a layout that fits."
            )
        self.used += size
        self.peak = max(self.peak, self.used)

    def free(self, size: int) -> None:
        self.used -= size

    def zeros(self, length: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self.claim(length * dtype.itemsize)
        return torch.zeros(length, dtype=dtype, device=self.device)

    def take(self, tensor: Tensor, source: "Pool") -> Tensor:
        self.claim(tensor.nbytes)
        source.free(tensor.nbytes)
        return tensor.to(self.device, copy=True)


class BufferLease:
    """A buffer that has memory only while it is needed. Views of it, those that autograd saved too, stay valid."""

    def __init__(self, pool: Pool, size: int) -> None:
        self._pool, self._size = pool, size
        self.bytes = torch.empty(size, dtype=torch.uint8, device=pool.device)
        self.held = True
        pool.claim(size)

    def acquire(self) -> None:
        self._pool.claim(self._size)
        self.bytes.untyped_storage().resize_(self._size)
        self.held = True

    def release(self) -> None:
        self.bytes.untyped_storage().resize_(0)
        self._pool.free(self._size)
        self.held = False


@dataclass(frozen=True)
class Pools:
    device: Pool
    host: Pool
    placement: str = "cuda"

    @classmethod
    def unbounded(cls, device: torch.device) -> "Pools":
        return cls(Pool(device), Pool(CPU))
