"""Summing gradients at their owners. Each replica sends the others their shards, and adds up its own in fp32.

gloo's reduce-scatter would send twice as much.
"""

import torch
from torch import Tensor

from highball.comm.group import Group, Transfer
from highball.optimizer.chunks import Chunk, Shard


class Reducer:
    def __init__(self, data: Group, overlap: bool) -> None:
        self._data, self._overlap = data, overlap
        self.in_flight: Chunk | None = None
        self._transfers: list[tuple[Transfer, Shard, dict[int, Tensor]]] = []

    def start(self, chunk: Chunk) -> None:
        """One chunk is in flight at a time, as it needs room for every peer's gradient of its shard."""
        self.finish()
        data, self.in_flight = self._data, chunk
        for shards in chunk.buckets:
            own = shards[data.index]
            theirs = {peer: torch.empty_like(own.of(chunk.fresh)) for peer in data.peers}
            outgoing = {peer: shards[peer].of(chunk.fresh) for peer in data.peers}
            self._transfers.append((data.exchange(outgoing, theirs), own, theirs))
        if not self._overlap:
            self.finish()

    def finish(self) -> None:
        chunk, transfers, self.in_flight, self._transfers = self.in_flight, self._transfers, None, []
        if chunk is None:
            return
        for transfer, own, theirs in transfers:
            transfer.wait()
            total = own.of(chunk.fresh)
            for gradient in theirs.values():
                total.add_(gradient)
            if chunk.fresh_loan:
                own.grad.add_(total.to(chunk.grad.device))
        if chunk.fresh_loan:
            chunk.fresh_loan.give_back()
