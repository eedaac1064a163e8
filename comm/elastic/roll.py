"""The rules of membership, as pure functions of what the ranks have posted.

An epoch is a numbered list of replicas. When anything goes wrong, its ranks stop committing and answer a roll call with
how many transactions they have committed. Once each has answered or is gone, anyone may propose the next epoch, and
the store takes the first proposal.
"""

import secrets
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

# A rank's roles, in the order that it may pass through them.
LOADING = "loading"
WAITING = "waiting"  # It could found a run.
JOINING = "joining"  # It is taking a member's state.
READY = "ready"  # It has caught up, and waits to be admitted.
MEMBER = "member"
LEFT = "left"
FINISHED = "finished"


@dataclass
class Status:
    """What a rank posts, a few times a second."""

    id: str  # New for each start of the process.
    door: list[Any]  # An address and port that refuse connections once the process is dead.
    role: str = LOADING
    beat: int = 0
    epoch: int = 0
    calling: bool = False  # It has stopped committing in that epoch.
    begun: int = 0
    committed: int = 0
    wants: list[int] = field(default_factory=list)  # What the last committed vote said.
    overdue: bool = False  # It has waited out --timeout in a transaction.
    unreachable: list[int] = field(default_factory=list)
    home: list[Any] = field(default_factory=list)  # Of a replica's first rank: its own store's URL, and whom it is for.
    about: dict[str, Any] = field(default_factory=dict)  # Its settings' digest, its device, and its duties.
    offer: dict[str, Any] = field(default_factory=dict)  # While waiting: the state that it could found the run with.
    attempt: int = 0  # While joining.
    donor: int | None = None
    serving: list[int] = field(default_factory=list)  # The attempts that it sends its state to.
    ending: bool = False  # It has taken the last update, and serves no newcomer any more.
    notice: Any = None


@dataclass(frozen=True)
class Epoch:
    number: int
    token: str  # Numbers can repeat if the store is lost.
    members: list[int]  # Replicas, the longest serving first.
    ranks: dict[str, list[Any]]  # Each member rank's id and `about`.
    committed: int
    wants: list[int]
    offer: dict[str, Any]
    shape: list[int]  # The most replicas, and the ranks in each.

    def has(self, rank: int, id: str) -> bool:
        return self.ranks.get(str(rank), [None])[0] == id


@dataclass(frozen=True)
class Roll:
    statuses: Mapping[int, Status]
    alive: Collection[int]  # Ranks whose heartbeat has been seen to move, and not stopped since.
    dead: Collection[int]  # Ranks may also be neither, for a while.
    replicas: int
    width: int

    @property
    def shape(self) -> list[int]:
        return [self.replicas, self.width]

    def ranks_of(self, replica: int) -> range:
        return range(replica * self.width, (replica + 1) * self.width)

    def in_role(self, *roles: str) -> list[int]:
        """The replicas whose ranks are all alive, and in one of these."""
        fit = {rank for rank in self.alive if self.statuses[rank].role in roles}
        return [replica for replica in range(self.replicas) if fit.issuperset(self.ranks_of(replica))]

    def first(self, replica: int) -> Status:
        return self.statuses[replica * self.width]

    def gone(self, epoch: Epoch, replica: int) -> bool:
        def lost(rank: int) -> bool:
            status = self.statuses.get(rank)
            return rank in self.dead or bool(
                status and (status.role in (LEFT, FINISHED) or not epoch.has(rank, status.id))
            )

        return any(map(lost, self.ranks_of(replica)))

    def present(self, epoch: Epoch | None) -> list[int]:
        return [replica for replica in epoch.members if not self.gone(epoch, replica)] if epoch else []

    def finished(self, epoch: Epoch) -> bool:
        return any(status.role == FINISHED and epoch.has(rank, status.id) for rank, status in self.statuses.items())

    def ending(self, epoch: Epoch) -> bool:
        return any(status.ending and rank in self.alive for rank, status in self._of(epoch).items())

    def newcomers(self, epoch: Epoch) -> list[int]:
        """Those that have caught up with a member's state."""
        present = self.present(epoch)
        return [r for r in self.in_role(READY) if r not in present and self.first(r).donor in present]

    def needs_call(self, epoch: Epoch) -> bool:
        called = any(status.calling and status.epoch == epoch.number for status in self._of(epoch).values())
        lost = len(self.present(epoch)) < len(epoch.members) and not self.finished(epoch)
        return called or lost or bool(self.newcomers(epoch))

    def successor(self, epoch: Epoch) -> Epoch | None:
        """None until the roll call is complete."""
        members, statuses = self.present(epoch), self._of(epoch)
        for status in (statuses.get(rank) for replica in members for rank in self.ranks_of(replica)):
            if status is None or not (status.calling and status.epoch == epoch.number):
                return None
        # A rank that committed had everyone's vote, so everyone has that transaction's result and can commit it too.
        ahead = max(statuses.values(), key=lambda status: status.committed)
        if any(status.overdue for status in statuses.values()):
            begun = [r for r in members if all(statuses[rank].begun > ahead.committed for rank in self.ranks_of(r))]
            members = begun or members
        members = self._connected(members, statuses)
        members += [replica for replica in self.newcomers(epoch) if self.first(replica).donor in members]
        return self._epoch(epoch.number + 1, members, ahead.committed, ahead.wants, epoch.offer)

    def founding(self, before: Epoch | None) -> Epoch:
        """By the waiting replicas that are furthest on, and that hold the very same state. The others must join."""
        offers = {replica: self.first(replica).offer for replica in self.in_role(WAITING)}
        alike = Counter(offer["state"] for offer in offers.values())
        best = max(offers.values(), key=lambda offer: (offer["step"], alike[offer["state"]]))
        members = [replica for replica, offer in offers.items() if offer["state"] == best["state"]]
        return self._epoch(before.number + 1 if before else 1, members, 0, [], best)

    def _of(self, epoch: Epoch) -> dict[int, Status]:
        return {rank: status for rank, status in self.statuses.items() if epoch.has(rank, status.id)}

    def _connected(self, members: list[int], statuses: Mapping[int, Status]) -> list[int]:
        """Where two cannot reach each other, the one with more such trouble goes, or else the newer."""
        cuts = {
            frozenset((rank // self.width, other // self.width))
            for rank, status in statuses.items()
            for other in status.unreachable
        }
        while cuts := {cut for cut in cuts if cut.issubset(members)}:
            counts = Counter(replica for cut in cuts for replica in cut)
            worst = max(reversed(members), key=counts.__getitem__)
            members = [replica for replica in members if replica != worst]
        return members

    def _epoch(self, number: int, members: list[int], committed: int, wants: list[int], offer: dict[str, Any]) -> Epoch:
        statuses = {rank: self.statuses[rank] for replica in members for rank in self.ranks_of(replica)}
        ranks = {str(rank): [status.id, status.about] for rank, status in statuses.items()}
        return Epoch(number, secrets.token_hex(6), members, ranks, committed, wants, offer, self.shape)
