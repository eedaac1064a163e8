"""A set of ranks that trade tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from highball.common.errors import PeerError, first_line
from highball.common.state_lock import STATE_LOCK
from highball.common.text import named_ranks
from highball.common.timeline import span


class ConnectionLost(RuntimeError):
    """A transport's failure, with a message that is fit for users."""


class Work(NamedTuple):
    """After `wait`, the calling thread and its stream may use the operation's tensors."""

    wait: Callable[[], object]
    peers: Sequence[int] | None = None  # Whom it depends on; None for all.


class Transport(Protocol):
    """A backend. Tensors are flat, and not empty. Failures are RuntimeErrors."""

    def all_reduce(self, tensor: Tensor) -> list[Work]: ...

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], lone: bool) -> list[Work]:
        """`lone` marks a single send or receive, which the peer matches with another such call."""


class Transfer:
    """Operations in flight. Their tensors must be left alone until `wait` returns, and are kept alive until then."""

    def __init__(self, group: "Group", works: list[Work], tensors: Iterable[Tensor]) -> None:
        self._group, self._works, self._tensors = group, works, list(tensors)

    def wait(self) -> None:
        if not self._works:
            return
        with span(self._group.waiting), STATE_LOCK.released():
            for work in self._works:
                try:
                    work.wait()
                except RuntimeError as error:
                    raise self._group.link_error(work.peers, error) from None
        self._works, self._tensors = [], []


def wait_all(transfers: Iterable[Transfer]) -> None:
    for transfer in transfers:
        transfer.wait()


def link_error(group_name: str, ranks: Sequence[int], error: RuntimeError) -> PeerError:
    detail = first_line(error).rstrip(".")
    if "timed out" in detail.lower():
        detail += ". If the link or the rank is only slow, raise --timeout"
    return PeerError(f"Gave up waiting for {named_ranks(ranks)} in the {group_name} group: {detail}.")


class Group:
    """Peers are addressed by their index in `ranks`. One thread at a time may start operations."""

    def __init__(self, name: str, ranks: Sequence[int], rank: int, transport: Transport | None) -> None:
        self.name, self.ranks, self.transport = name, list(ranks), transport
        self.size, self.index = len(ranks), self.ranks.index(rank)
        self.peers = [index for index in range(self.size) if index != self.index]
        self.bytes_sent = 0
        self.waiting = "waiting on sync" if name in ("data", "votes") else "waiting on the pipeline"

    @property
    def posts_early(self) -> bool:
        """Whether a receive may be started ahead of the sends that its peer is waiting for."""
        return getattr(self.transport, "posts_early", False)

    @classmethod
    def alone(cls, name: str, rank: int = 0) -> "Group":
        return cls(name, [rank], rank, None)

    def all_reduce(self, tensor: Tensor) -> Transfer:
        """Sum in place. Every member ends with the same bits."""
        flat = _flat(tensor)
        self.bytes_sent += 2 * (self.size - 1) * flat.nbytes // self.size  # A ring's traffic.
        return self._start(lambda transport: transport.all_reduce(flat), None, [flat] if len(flat) else [])

    def send(self, tensor: Tensor, peer: int) -> Transfer:
        return self._exchange({peer: tensor}, {}, lone=True)

    def receive(self, tensor: Tensor, peer: int) -> Transfer:
        return self._exchange({}, {peer: tensor}, lone=True)

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> Transfer:
        """Send and receive at once; every member calls this together. Sizes must match."""
        return self._exchange(outgoing, incoming, lone=False)

    def share_parts(self, tensor: Tensor) -> Transfer:
        """Every member ends with the i-th part of member i's tensor."""
        return all_gather(tensor.tensor_split(self.size), self)

    def take_from_first(self, tensor: Tensor) -> None:
        outgoing, incoming = ({}, {0: tensor}) if self.index else (dict.fromkeys(self.peers, tensor), {})
        self.exchange(outgoing, incoming).wait()

    def abort(self) -> None:
        """Any thread may call this. What is in flight fails, here and at the peers."""
        getattr(self.transport, "abort", lambda: None)()

    def link_error(self, peers: Sequence[int] | None, error: RuntimeError) -> PeerError:
        return link_error(self.name, [self.ranks[peer] for peer in peers or self.peers or [self.index]], error)

    def _exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], lone: bool) -> Transfer:
        sent, received = (
            {peer: _flat(tensor).view(torch.uint8) for peer, tensor in tensors.items() if tensor.numel()}
            for tensors in (outgoing, incoming)
        )
        self.bytes_sent += sum(map(len, sent.values()))
        tensors = [*sent.values(), *received.values()]
        return self._start(lambda transport: transport.exchange(sent, received, lone), list(sent | received), tensors)

    def _start(
        self, start: Callable[[Transport], list[Work]], peers: list[int] | None, tensors: list[Tensor]
    ) -> Transfer:
        try:
            return Transfer(self, start(self.transport) if self.transport and tensors else [], tensors)
        except RuntimeError as error:
            raise self.link_error(peers, error) from None


def all_gather(parts: Sequence[Tensor], group: Group) -> Transfer:
    """In place: each member sends the part at its own index, and receives the others."""
    return group.exchange(dict.fromkeys(group.peers, parts[group.index]), {peer: parts[peer] for peer in group.peers})


def gathered(own: Tensor, group: Group) -> list[Tensor]:
    """Every member's tensor, by index."""
    own = own.contiguous()
    parts = [own if index == group.index else torch.empty_like(own) for index in range(group.size)]
    all_gather(parts, group).wait()
    return parts


def _flat(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        raise ValueError("A strided tensor would be sent wrongly; make it contiguous.")
    return tensor.detach().view(-1)
