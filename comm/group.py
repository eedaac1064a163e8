"""A set of ranks that trade tensors."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from highball.errors import PeerError, first_line
from highball.text import named_ranks

# gloo's timeout covers a whole operation, so a slow link gets a fresh deadline for each piece.
PIECE_BYTES = 4 << 20


@dataclass
class Transfer:
    """Operations in flight. Their tensors must be left alone until `wait` returns."""

    group_name: str
    works: list[tuple[Any, Sequence[int]]] = field(default_factory=list)  # Each with the ranks it depends on.
    unstage: list[Callable[[], object]] = field(default_factory=list)

    def wait(self) -> None:
        for work, ranks in self.works:
            try:
                work.wait()
            except RuntimeError as error:
                raise link_error(self.group_name, ranks, error) from None
        for copy_back in self.unstage:
            copy_back()
        self.works, self.unstage = [], []


def link_error(group_name: str, ranks: Sequence[int], error: RuntimeError) -> PeerError:
    detail = re.sub(r"^\[[^]]*\] *", "", first_line(error)).split(". ")[0]
    hint = " If the link or the rank is only slow, raise --timeout." if "timed out" in detail.lower() else ""
    return PeerError(f"Gave up waiting for {named_ranks(ranks)} in the {group_name} group: {detail}.{hint}")


def wait_all(transfers: Iterable[Transfer]) -> None:
    for transfer in transfers:
        transfer.wait()


class Group:
    """Peers are addressed by their index in `ranks`. One thread at a time may start operations.

    `wire` is the device that the backend reads: the host for gloo, the GPU for NCCL. Tensors elsewhere are staged.
    """

    def __init__(self, name: str, ranks: Sequence[int], rank: int, backend: Any, wire: torch.device) -> None:
        self.name, self.ranks = name, list(ranks)
        self.size, self.index = len(ranks), self.ranks.index(rank)
        self.peers = [index for index in range(self.size) if index != self.index]
        self.bytes_sent = 0
        self._backend, self._wire = backend, wire

    @classmethod
    def alone(cls, name: str, rank: int = 0) -> "Group":
        return cls(name, [rank], rank, None, torch.device("cpu"))

    def all_reduce(self, tensor: Tensor) -> Transfer:
        """Sum in place. Every member ends with the same bits."""
        transfer = Transfer(self.name)
        if self.peers:
            others = [self.ranks[peer] for peer in self.peers]
            for piece in self._pieces(self._staged(tensor, transfer, read=True, write=True)):
                self._start(transfer, others, self._backend.allreduce, [piece])
            self.bytes_sent += 2 * (self.size - 1) * tensor.nbytes // self.size  # A ring's traffic.
        return transfer

    def send(self, tensor: Tensor, peer: int) -> Transfer:
        return self.exchange({peer: tensor}, {})

    def receive(self, tensor: Tensor, peer: int) -> Transfer:
        return self.exchange({}, {peer: tensor})

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> Transfer:
        """Send and receive at once. Between two members, messages arrive in order, and sizes must match."""
        transfer = Transfer(self.name)
        # NCCL runs a pair's operations in order, so two members that both send would block unless they are fused.
        fused = self._wire.type == "cuda" and len(outgoing) + len(incoming) > 1
        received = {peer: self._staged(tensor, transfer, write=True) for peer, tensor in incoming.items()}
        sent = {peer: self._staged(tensor, transfer, read=True) for peer, tensor in outgoing.items()}
        if fused:
            self._backend._start_coalescing()
        for operation, tensors in (("recv", received), ("send", sent)):
            for peer, tensor in tensors.items():
                for piece in self._pieces(tensor.view(torch.uint8) if tensor.numel() else tensor):
                    self._start(transfer, [self.ranks[peer]], getattr(self._backend, operation), [piece], peer, 0)
        if fused:
            transfer.works = [(self._backend._end_coalescing(), [self.ranks[peer] for peer in {*outgoing, *incoming}])]
        self.bytes_sent += sum(tensor.nbytes for tensor in outgoing.values())
        return transfer

    def _start(self, transfer: Transfer, ranks: Sequence[int], operation: Any, *arguments: Any) -> None:
        try:
            transfer.works.append((operation(*arguments), ranks))
        except RuntimeError as error:
            raise link_error(self.name, ranks, error) from None

    def _staged(self, tensor: Tensor, transfer: Transfer, read: bool = False, write: bool = False) -> Tensor:
        if not tensor.is_contiguous():
            raise ValueError("A strided tensor would be sent wrongly; make it contiguous.")
        flat = tensor.detach().view(-1)
        if flat.device == self._wire:
            return flat
        staged = torch.empty(flat.shape, dtype=flat.dtype, device=self._wire, pin_memory=flat.is_cuda)
        if read:
            staged.copy_(flat)
        if write:
            transfer.unstage.append(lambda: flat.copy_(staged))
        return staged

    def _pieces(self, flat: Tensor) -> Sequence[Tensor]:
        if not flat.numel():
            return []
        return [flat] if self._wire.type == "cuda" else flat.split(PIECE_BYTES // flat.element_size())
