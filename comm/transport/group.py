"""`Group`, a set of ranks that exchange tensors, and `Transport`, the interface of the backends that carry them.

A `Group` plays the part of a torch process group. Its operations are asynchronous, and return a `Transfer` to wait on.
"""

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
    """One operation that a transport has started. After `wait`, the calling thread and stream may use its tensors."""

    wait: Callable[[], object]
    peers: Sequence[int] | None = None  # The members that it depends on, for error messages. None means all.


class Transport(Protocol):
    """A communication backend. It is given flat tensors that are not empty, and raises `RuntimeError` on failure.

    It may also have a method `abort` and an attribute `posts_early`, which `Group` describes.
    """

    def all_reduce(self, tensor: Tensor) -> list[Work]:
        """Start summing `tensor` over the members, in place."""

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], lone: bool) -> list[Work]:
        """Start sending and receiving uint8 tensors, which are keyed by the peer's index.

        `lone` marks a single point-to-point send or receive, which the peer matches with another such call. Otherwise
        every member makes this call together.
        """


class Transfer:
    """Operations in flight. It keeps their tensors alive, and the caller must not touch them until `wait` returns."""

    def __init__(self, group: "Group", works: list[Work], tensors: Iterable[Tensor]) -> None:
        self._group = group
        self._works = works
        self._tensors = list(tensors)

    def wait(self) -> None:
        """Wait for the operations, or raise a `PeerError` that names the ranks. A second call does nothing."""
        if not self._works:
            return
        with span(self._group.wait_label), STATE_LOCK.released():
            for work in self._works:
                try:
                    work.wait()
                except RuntimeError as error:
                    raise self._group.link_error(work.peers, error) from None
        self._works = []
        self._tensors = []


def wait_all(transfers: Iterable[Transfer]) -> None:
    for transfer in transfers:
        transfer.wait()


def link_error(group_name: str, ranks: Sequence[int], error: RuntimeError) -> PeerError:
    """Turn a transport's error into one that names the ranks that were waited for."""
    detail = first_line(error).rstrip(".")
    if "timed out" in detail.lower():
        detail += ". If the link or the rank is only slow, raise --timeout"
    return PeerError(f"Gave up waiting for {named_ranks(ranks)} in the {group_name} group: {detail}.")


class Group:
    """One member's view of a set of ranks. Members are addressed by their index in `ranks`.

    Tensors must be contiguous. Only one thread at a time may start operations. A group of one needs no transport.
    """

    def __init__(self, name: str, ranks: Sequence[int], rank: int, transport: Transport | None) -> None:
        self.name = name
        self.ranks = list(ranks)
        self.transport = transport
        self.size = len(ranks)
        self.index = self.ranks.index(rank)
        self.peers = [index for index in range(self.size) if index != self.index]
        self.bytes_sent = 0
        # The name under which the timeline records the time spent in `Transfer.wait`.
        self.wait_label = "waiting on sync" if name in ("data", "votes") else "waiting on the pipeline"

    @property
    def posts_early(self) -> bool:
        """Whether a receive may be started ahead of the sends that its peer is waiting for."""
        return getattr(self.transport, "posts_early", False)

    @classmethod
    def alone(cls, name: str, rank: int = 0) -> "Group":
        """Return a group with one member, whose operations do nothing."""
        return cls(name, [rank], rank, None)

    def all_reduce(self, tensor: Tensor) -> Transfer:
        """Sum `tensor` over the members, in place. Every member ends with the same bits."""
        flat = _flat(tensor)
        self.bytes_sent += 2 * (self.size - 1) * flat.nbytes // self.size  # The traffic of a ring all-reduce.
        return self._start(lambda transport: transport.all_reduce(flat), None, [flat] if len(flat) else [])

    def send(self, tensor: Tensor, peer: int) -> Transfer:
        return self._exchange({peer: tensor}, {}, lone=True)

    def receive(self, tensor: Tensor, peer: int) -> Transfer:
        return self._exchange({}, {peer: tensor}, lone=True)

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> Transfer:
        """Send and receive tensors, keyed by peer, as in an all-to-all. Every member must call this together."""
        return self._exchange(outgoing, incoming, lone=False)

    def all_gather_parts(self, tensor: Tensor) -> Transfer:
        """All-gather in place: `tensor` is split evenly, and every member ends with part i of member i's tensor."""
        return all_gather(tensor.tensor_split(self.size), self)

    def broadcast_from_first(self, tensor: Tensor) -> None:
        """Broadcast member 0's tensor to the others, in place, and wait for it."""
        if self.index == 0:
            self.exchange(dict.fromkeys(self.peers, tensor), {}).wait()
        else:
            self.exchange({}, {0: tensor}).wait()

    def abort(self) -> None:
        """Make the operations in flight fail, here and at the peers, if the transport can. Any thread may call this."""
        getattr(self.transport, "abort", lambda: None)()

    def link_error(self, peers: Sequence[int] | None, error: RuntimeError) -> PeerError:
        """Return an error that names these members by their ranks, or all the peers if `peers` is None."""
        members = peers or self.peers or [self.index]
        return link_error(self.name, [self.ranks[member] for member in members], error)

    def _exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], lone: bool) -> Transfer:
        sent = _as_bytes(outgoing)
        received = _as_bytes(incoming)
        self.bytes_sent += sum(map(len, sent.values()))
        tensors = [*sent.values(), *received.values()]
        return self._start(lambda transport: transport.exchange(sent, received, lone), list(sent | received), tensors)

    def _start(
        self, start: Callable[[Transport], list[Work]], peers: list[int] | None, tensors: list[Tensor]
    ) -> Transfer:
        try:
            works = start(self.transport) if self.transport and tensors else []
        except RuntimeError as error:
            raise self.link_error(peers, error) from None
        return Transfer(self, works, tensors)


def all_gather(parts: Sequence[Tensor], group: Group) -> Transfer:
    """All-gather in place. Each member sends the part at its own index, and receives the others. Sizes may differ."""
    outgoing = dict.fromkeys(group.peers, parts[group.index])
    incoming = {peer: parts[peer] for peer in group.peers}
    return group.exchange(outgoing, incoming)


def gathered(own: Tensor, group: Group) -> list[Tensor]:
    """All-gather into new tensors and wait. Return every member's tensor, by index. They must have one shape."""
    own = own.contiguous()
    parts = [own if index == group.index else torch.empty_like(own) for index in range(group.size)]
    all_gather(parts, group).wait()
    return parts


def _as_bytes(tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Return flat uint8 views of the tensors that are not empty."""
    return {peer: _flat(tensor).view(torch.uint8) for peer, tensor in tensors.items() if tensor.numel()}


def _flat(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        raise ValueError("A strided tensor would be sent wrongly; make it contiguous.")
    return tensor.detach().view(-1)
