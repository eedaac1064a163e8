"""The commit protocol: transactions among members that may change.

After its exchange, each rank sends a commit vote to every other, and commits when it has them all. That costs one
message's delay, on the sync's own thread, and the store has no part in it. If anything fails, the next quorum says
whether anyone had committed. If so, everyone commits. If not, the new members run the transaction again.

A replica that is cut off may have had all the votes, while its own was lost. It then commits a transaction that the
others run again without it. It cannot commit another, and it takes their state when it rejoins.
"""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from highball.comm.control.addresses import Location
from highball.comm.membership.membership import Membership
from highball.comm.membership.messages import Quorum, Role
from highball.comm.membership.status_store import GroupStore
from highball.comm.membership.transactions import Attempt, Committed, Transaction, Transactions
from highball.comm.transport.group import Group
from highball.comm.transport.groups import connect_over_cpu, cpu_backend
from highball.comm.transport.streams import CPU
from highball.common.background import Task
from highball.common.errors import PeerError
from highball.common.logs import ANY_RANK
from highball.common.state_lock import STATE_LOCK
from highball.common.timeline import span

log = logging.getLogger(__name__)
T = TypeVar("T")

_TIMEOUTS_BEFORE_RESTART = 3


@dataclass(frozen=True)
class CommitResult:
    """What every rank knows alike, once it has applied a transaction."""

    quorum: Quorum
    join_attempts: list[int]  # By replica: its attempt to join, or 0.
    applied: int  # The transactions so far.
    left_out: list[int]  # The replicas whose data was unusable.


class _QuorumGroups(NamedTuple):
    quorum: Quorum
    data: Group  # The ranks at this rank's position.
    votes: Group  # All ranks.


class _Prepared(NamedTuple):
    """A transaction's result on this rank, before it is known to be committed."""

    result: Any
    quorum: Quorum
    left_out: list[int]


def open_group(
    membership: Membership,
    name: str,
    slot: str,
    token: str,
    ranks: list[int],
    cancelled: Callable[[], bool],
    device: torch.device = CPU,
) -> Group:
    """Connect these ranks with gloo or TLS. `slot` and `token` are as for GroupStore, and the same on all of them."""
    group = Group(name, ranks, membership.topology.rank, None)
    if len(ranks) == 1:
        return group
    store = GroupStore(membership.store, slot, token, ranks, membership.topology.rank, cancelled)
    statuses = membership.view.statuses
    locations = [statuses[rank].location if rank in statuses else Location() for rank in ranks]
    backend = membership.requested_backend or cpu_backend(locations)
    timeout = membership.config.heartbeat_timeout
    transport = connect_over_cpu(group, store, backend, membership.address, timeout, membership.secret, device)
    transport.set_timeout(membership.timeout)
    return group


class CommitProtocol(Transactions):
    """Runs transactions among the current quorum's members, and reconnects them whenever the quorum changes."""

    members_change = True

    def __init__(self, membership: Membership, device: torch.device) -> None:
        super().__init__(Group.alone("data"))
        self.latest: CommitResult | None = None
        self.unread: list[CommitResult] = []  # All that this rank has applied, until their reader clears the list.
        self._membership = membership
        self._topology = membership.topology
        self._device = device
        self._connected: _QuorumGroups | None = None
        self._prepared: _Prepared | None = None
        self._next_number = 0
        self._reported_faults: set[tuple[int, str]] = set()
        self._join_progress: dict[int, tuple[list[int], float]] = {}  # By replica: its progress, and since when.
        membership.subscribe(lambda quorum: Task("connect", partial(self._connect, quorum)), self._disconnect)

    @property
    def members(self) -> int:
        return len(self.latest.quorum.members) if self.latest else 1

    def continue_from(self, result: CommitResult) -> None:
        self._next_number = result.applied
        self._apply(result)
        self.unread.clear()

    def barrier(self) -> None:
        """Run an empty transaction, which keeps the members in step while they wait."""
        self.run_and_commit(lambda data, left_out: Attempt(None, {}))

    def run(self, transaction: Transaction[T]) -> Committed[T]:
        membership = self._membership
        number = self._next_number
        membership.status.begun = number + 1
        membership.transaction_started = time.monotonic()
        with span("waiting on sync"), STATE_LOCK.released():
            while not self._is_committed(number):
                self._try_to_commit(transaction, number)
        self._next_number = number + 1
        membership.transaction_started = None
        prepared, self._prepared = self._prepared, None
        assert prepared is not None, "Another rank can commit only after this one has voted."
        result = CommitResult(prepared.quorum, membership.status.join_attempts, number + 1, prepared.left_out)
        return Committed(prepared.result, partial(self._apply, result))

    def has_stalled(self, replica: int) -> bool:
        """Whether a joining replica has received nothing for --timeout, although it sends heartbeats."""
        statuses = [self._membership.view.statuses[rank] for rank in self._topology.ranks_of(replica)]
        progress = [statuses[0].join_attempt, min(status.join_progress for status in statuses)]
        known, since = self._join_progress.get(replica, ([], 0.0))
        if progress != known:
            since = time.monotonic()
            self._join_progress[replica] = (progress, since)
        return time.monotonic() - since > self._membership.timeout

    def _is_committed(self, number: int) -> bool:
        return self._membership.status.committed > number

    def _seconds_waited(self) -> float:
        """For the open transaction. Time without the store does not count, since nothing could be mended then."""
        membership = self._membership
        if not membership.store.connected:
            return 0
        return time.monotonic() - max(membership.transaction_started or 0, membership.connected_since)

    def _try_to_commit(self, transaction: Transaction[T], number: int) -> None:
        membership = self._membership

        def groups_or_commit() -> _QuorumGroups | bool | None:
            if self._seconds_waited() > _TIMEOUTS_BEFORE_RESTART * membership.timeout:
                raise PeerError(f"A sync has kept failing for {self._seconds_waited():.0f} s.")
            return self._is_committed(number) or self._connected

        groups = membership.wait_for(groups_or_commit, "the other replicas to regroup")
        if isinstance(groups, _QuorumGroups):
            try:
                self._vote(transaction, groups, number)
            except PeerError:
                membership.request_reconfiguration(groups.quorum, overdue=self._seconds_waited() > membership.timeout)

    def _vote(self, transaction: Transaction[T], groups: _QuorumGroups, number: int) -> None:
        """Run the transaction and vote on it. If a vote accuses a member, run it again without that member's data."""
        membership = self._membership
        quorum, data, voters = groups
        replicas = sorted(quorum.members)
        left_out = frozenset[int]()
        while True:
            # Each vote has two rows: the members whose data was unusable, and the attempts to join.
            votes = torch.zeros(voters.size, 2, self._topology.replicas, dtype=torch.int32)
            arriving = voters.exchange({}, {peer: votes[peer] for peer in voters.peers})
            result, accused = transaction(data, left_out)
            self._prepared = _Prepared(result, quorum, [replicas[member] for member in left_out])
            votes[voters.index] = torch.tensor([self._accusations(data, accused), self._join_attempts(quorum)])
            voters.exchange(dict.fromkeys(voters.peers, votes[voters.index]), {}).wait()
            arriving.wait()
            accusations, join_attempts = votes.amax(dim=0).tolist()
            all_accused = left_out | {member for member in range(data.size) if accusations[member]}
            if all_accused == left_out or len(all_accused) == data.size:
                break
            left_out = all_accused
        with membership.changed:
            if membership.quorum is quorum and not membership.status.reconfiguring:
                membership.status.committed = number + 1
                membership.status.join_attempts = join_attempts

    def _apply(self, result: CommitResult) -> None:
        self.latest = result
        self.unread.append(result)
        devices = {(self._topology.position_of(rank), m.info.device) for rank, m in result.quorum.ranks.items()}
        self.heterogeneous = len(devices) > self._topology.replica_size

    def _accusations(self, data: Group, accused: Mapping[int, str]) -> list[int]:
        for member, fault in accused.items():
            kind = (data.ranks[member], fault[:6])
            if kind not in self._reported_faults and data.size > 1:
                self._reported_faults.add(kind)
                log.warning("Rank %d sent %s, and is left out of that sync.", data.ranks[member], fault, extra=ANY_RANK)
        return [int(member in accused) for member in range(self._topology.replicas)]

    def _join_attempts(self, quorum: Quorum) -> list[int]:
        view = self._membership.view
        attempts = [0] * self._topology.replicas
        for replica in view.in_role(Role.JOINING, Role.READY):
            if replica not in quorum.members and not self.has_stalled(replica):
                attempts[replica] = view.first_status(replica).join_attempt
        return attempts

    def _connect(self, quorum: Quorum) -> None:
        membership = self._membership

        def outdated() -> bool:
            return membership.quorum is not quorum or membership.status.reconfiguring

        ranks = sorted(quorum.ranks)
        opened: list[Group] = []
        try:
            data_ranks = [rank for rank in ranks if rank in self._topology.data_ranks]
            opened.append(open_group(membership, "data", "data", quorum.token, data_ranks, outdated, self._device))
            opened.append(open_group(membership, "votes", "votes", quorum.token, ranks, outdated))
        except PeerError:
            membership.request_reconfiguration(quorum)
        with membership.changed:
            if outdated():
                for group in opened:
                    group.abort()
                return
            self._connected = _QuorumGroups(quorum, *opened)
            self.group = self._connected.data
            membership.changed.notify_all()

    def _disconnect(self) -> None:
        groups, self._connected = self._connected, None
        if groups:
            groups.data.abort()
            groups.votes.abort()
