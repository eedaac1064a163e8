"""How tensor parallelism cuts a tensor, as the model, the optimizer and the checkpoints all need to know."""

from typing import NamedTuple

import torch
from torch import Tensor

from highball.comm.transport.group import Group, gathered


class ShardSpec(NamedTuple):
    """The flat tensor is rows of `slices` runs of `run` elements each. Slice `number` takes its run from every row."""

    run: int
    tensor_size: int
    number: int
    dim: int  # The dimension that shrinks.

    def shape(self, whole: torch.Size) -> torch.Size:
        return torch.Size(size // self.tensor_size if dim == self.dim else size for dim, size in enumerate(whole))

    def of(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1, self.tensor_size, self.run)[:, self.number].reshape(self.shape(whole.shape))

    def joined(self, own: Tensor, group: Group) -> Tensor:
        """The whole tensor, flat, from every member's slice."""
        return torch.stack([part.view(-1, self.run) for part in gathered(own, group)], dim=1).flatten()

    def in_whole(self, positions: Tensor) -> Tensor:
        return (positions // self.run * self.tensor_size + self.number) * self.run + positions % self.run

    def in_slice(self, positions: Tensor) -> Tensor:
        """Where elements of the whole tensor lie in this slice, or −1."""
        runs = positions // self.run
        return torch.where(
            runs % self.tensor_size == self.number, runs // self.tensor_size * self.run + positions % self.run, -1
        )
