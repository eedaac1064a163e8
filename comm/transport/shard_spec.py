"""Describes how tensor parallelism shards a tensor. The model, the optimizer and the checkpoints all need to know."""

from typing import NamedTuple

import torch
from torch import Tensor

from highball.comm.transport.group import Group, gathered


class ShardSpec(NamedTuple):
    """One tensor-parallel rank's shard of a tensor.

    The flattened tensor is a sequence of runs of `run` elements, which go to the ranks in turn. For example, on two
    ranks, a 4 × 6 matrix that is sharded by rows has runs of 12, and one that is sharded by columns has runs of 3.
    Checkpoints store the fields in this order.
    """

    run: int
    tensor_size: int  # The number of tensor-parallel ranks.
    tensor_rank: int
    dim: int  # The dimension that is sharded.

    def shape(self, whole: torch.Size) -> torch.Size:
        """Return the shard's shape, given the whole tensor's."""
        return torch.Size(size // self.tensor_size if dim == self.dim else size for dim, size in enumerate(whole))

    def of(self, whole: Tensor) -> Tensor:
        """Return this rank's shard of the whole tensor."""
        return whole.reshape(-1, self.tensor_size, self.run)[:, self.tensor_rank].reshape(self.shape(whole.shape))

    def all_gather(self, shard: Tensor, group: Group) -> Tensor:
        """Gather every rank's shard, and return the whole tensor, flattened."""
        return torch.stack([part.view(-1, self.run) for part in gathered(shard, group)], dim=1).flatten()

    def in_whole(self, positions: Tensor) -> Tensor:
        """Convert flat positions in this shard to flat positions in the whole tensor."""
        return (positions // self.run * self.tensor_size + self.tensor_rank) * self.run + positions % self.run

    def in_shard(self, positions: Tensor) -> Tensor:
        """Convert flat positions in the whole tensor to flat positions in this shard, or to −1 in another rank's."""
        runs = positions // self.run
        is_own = runs % self.tensor_size == self.tensor_rank
        return torch.where(is_own, runs // self.tensor_size * self.run + positions % self.run, -1)
