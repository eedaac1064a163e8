"""Transactions: exchanges between replicas that change no state until they are known to have succeeded."""

from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from highball.comm.transport.group import Group
from highball.common.errors import HighballError

T = TypeVar("T")


class Attempt(NamedTuple, Generic[T]):
    result: T
    accused: Mapping[int, str]  # Members of the group whose data was unusable, and what was wrong with it.


# It is given the group, and the members whose data is to be left out. It changes no state, so it can be run again.
Transaction = Callable[[Group, frozenset[int]], Attempt[T]]


class Committed(NamedTuple, Generic[T]):
    result: T
    commit: Callable[[], None]  # The training thread calls this as it applies the result.


class Transactions:
    """Runs transactions among members that never change. There is nothing to vote on, since any failure ends the job.

    `CommitProtocol` does the same among members that come and go.
    """

    members_change = False

    def __init__(self, group: Group) -> None:
        self.group = group  # The ranks that hold this rank's part of the model, in the replicas that take part.
        self.heterogeneous = False  # Whether the members that have come to take part round differently.

    @property
    def members(self) -> int:
        return self.group.size

    def run(self, transaction: Transaction[T]) -> Committed[T]:
        """Every rank must run the same transactions, one at a time and in the same order."""
        result, accused = transaction(self.group, frozenset())
        for member, fault in accused.items():
            raise HighballError(f"Rank {self.group.ranks[member]} sent {fault}.")
        return Committed(result, lambda: None)

    def run_and_commit(self, transaction: Transaction[T]) -> T:
        result, commit = self.run(transaction)
        commit()
        return result
