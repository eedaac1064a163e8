"""Transactions among members that may change.

After its exchange, each rank sends a ballot to every other, and commits when it has them all. That is one message's
delay, on the sync's own thread, and the store has no part in it. If anything fails, the next epoch says whether anyone
had committed: if so everyone does, and if not the new members run the transaction again.
"""

import logging
import threading
import time
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from highball.comm.consensus import Agreed, Attempt, Consensus, Transaction
from highball.comm.elastic.membership import Membership
from highball.comm.elastic.roll import JOINING, READY, Epoch
from highball.comm.gloo import Gloo, StagedGloo
from highball.comm.group import Group
from highball.comm.streams import CPU
from highball.comm.topology import Groups
from highball.errors import HighballError, PeerError
from highball.logs import ANY_RANK
from highball.timeline import span

log = logging.getLogger(__name__)
T = TypeVar("T")


class Verdict(NamedTuple):
    """What every rank knows alike, once it has applied a transaction."""

    epoch: Epoch
    wants: list[int]  # By replica: its attempt to join, or 0.
    heeded: int  # Transactions so far.
    left_out: list[int]


class _Links(NamedTuple):
    epoch: Epoch
    data: Group
    votes: Group


def open_group(membership: Membership, key: str, name: str, ranks: list[int], device: torch.device = CPU) -> Group:
    group = Group(name, ranks, membership.rank, None)
    if len(ranks) > 1:
        patience = membership.config.heartbeat_timeout
        try:
            gloo = Gloo(membership.board.for_group(key), group.index, group.size, membership.address, patience)
        except RuntimeError as error:
            raise group.link_error(None, error) from None
        group.transport = gloo
        membership.secret.challenge(group, CPU)
        gloo.set_timeout(membership.timeout)
        group.transport = gloo if device.type == "cpu" else StagedGloo(gloo, device)
    return group


class Voting(Consensus):
    elastic = True

    def __init__(self, groups: Groups, membership: Membership, device: torch.device) -> None:
        super().__init__(groups)
        self.verdict: Verdict | None = None
        self._membership, self._device = membership, device
        self._links: _Links | None = None
        self._next = 0
        self._named: set[tuple[int, str]] = set()
        membership.on_call = self._drop_links
        membership.on_epoch = lambda epoch: threading.Thread(target=self._link, args=(epoch,), daemon=True).start()

    @property
    def members(self) -> int:
        return len(self.verdict.epoch.members) if self.verdict else 1

    def take_up(self, verdict: Verdict) -> None:
        self._next = verdict.heeded
        self._heed(verdict)

    def pass_round(self) -> None:
        """A transaction with nothing in it, which keeps the members in step while they wait."""
        self.now(lambda data, left_out: Attempt(None, {}))

    def run(self, transaction: Transaction[T]) -> Agreed[T]:
        membership, number, started = self._membership, self._next, time.monotonic()
        membership.status.begun, membership.waiting_since = number + 1, started
        prepared: list[tuple[T, Epoch, list[int]]] = []
        with span("waiting on sync"):
            while not self._committed(number):
                links = membership.wait_for(
                    lambda: self._committed(number) or (membership.in_touch and self._links),
                    "the other replicas",
                    3 * membership.timeout,
                )
                try:
                    if isinstance(links, _Links):
                        self._attempt(transaction, links, number, prepared)
                except PeerError:
                    assert isinstance(links, _Links)
                    if (waited := time.monotonic() - started) > 3 * membership.timeout:
                        raise HighballError(
                            f"A sync has kept failing for {waited:.0f} s. `highball doctor` may say why."
                        ) from None
                    membership.call_roll(links.epoch, overdue=waited > membership.timeout)
        self._next, membership.waiting_since = number + 1, None
        result, epoch, left_out = prepared[-1]
        return Agreed(result, partial(self._heed, Verdict(epoch, membership.status.wants, number + 1, left_out)))

    def _committed(self, number: int) -> bool:
        return self._membership.status.committed > number

    def _heed(self, verdict: Verdict) -> None:
        self.verdict, width = verdict, self._membership.layout.width
        kinds = {(int(rank) % width, about["device"]) for rank, (_, about) in verdict.epoch.ranks.items()}
        self._groups.unlike_replicas = len(kinds) > width

    def _attempt(self, transaction: Transaction[T], links: _Links, number: int, prepared: list[Any]) -> None:
        membership, (epoch, data, votes) = self._membership, links
        replicas, left_out = sorted(epoch.members), frozenset[int]()
        while True:
            ballots = torch.zeros(votes.size, 2, membership.layout.data_group_size, dtype=torch.int32)
            arriving = votes.exchange({}, {peer: ballots[peer] for peer in votes.peers})
            result, accused = transaction(data, left_out)
            prepared[:] = [(result, epoch, [replicas[member] for member in left_out])]
            ballots[votes.index] = torch.tensor([self._accusations(data, accused), self._wants(epoch)])
            votes.exchange(dict.fromkeys(votes.peers, ballots[votes.index]), {}).wait()
            arriving.wait()
            accusations, wants = ballots.amax(dim=0).tolist()
            everyone_accused = left_out | {member for member in range(data.size) if accusations[member]}
            if everyone_accused == left_out or len(everyone_accused) == data.size:
                break
            left_out = everyone_accused
        with membership.changed:
            if membership.epoch is epoch and not membership.status.calling:
                membership.status.committed, membership.status.wants = number + 1, wants

    def _accusations(self, data: Group, accused: Any) -> list[int]:
        for member, fault in accused.items():
            if (key := (data.ranks[member], fault[:6])) not in self._named and data.size > 1:
                self._named.add(key)
                log.warning("Rank %d sent %s, and is left out of that sync.", data.ranks[member], fault, extra=ANY_RANK)
        return [int(member in accused) for member in range(self._membership.layout.data_group_size)]

    def _wants(self, epoch: Epoch) -> list[int]:
        roll = self._membership.roll
        joining = set(roll.in_role(JOINING, READY)) - set(epoch.members)
        return [roll.first(replica).attempt if replica in joining else 0 for replica in range(roll.replicas)]

    def _link(self, epoch: Epoch) -> None:
        membership, width = self._membership, self._membership.layout.width
        ranks, lane = sorted(map(int, epoch.ranks)), membership.rank % width
        try:
            data = open_group(membership, f"{epoch.token}/{lane}", "data", ranks[lane::width], self._device)
            links = _Links(epoch, data, open_group(membership, f"{epoch.token}/votes", "votes", ranks))
        except PeerError:
            membership.call_roll(epoch, suspicious=True)
            return
        with membership.changed:
            if membership.epoch is epoch and not membership.status.calling:
                self._links, self._groups.data = links, data
                membership.changed.notify_all()
            else:
                _abort(links)

    def _drop_links(self) -> None:
        links, self._links = self._links, None
        if links:
            _abort(links)


def _abort(links: _Links) -> None:
    links.data.abort()
    links.votes.abort()
