"""How replicas make sure that a sync has happened, before it changes any state."""

from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from highball.comm.transport.group import Group
from highball.comm.transport.groups import Groups
from highball.common.errors import HighballError

T = TypeVar("T")


class Attempt(NamedTuple, Generic[T]):
    result: T
    accused: Mapping[int, str]  # Members of the group whose data was unusable, and what was wrong with it.


# Given the data group, and those of its members whose data is to be left out. It changes no state, so it can be redone.
Transaction = Callable[[Group, frozenset[int]], Attempt[T]]


class Committed(NamedTuple, Generic[T]):
    result: T
    commit: Callable[[], None]  # To be called by the training thread as it applies the result.


class Transactions:
    """Where the members never change there is nothing to vote on: any failure ends the job."""

    elastic = False

    def __init__(self, groups: Groups) -> None:
        self._groups = groups

    @property
    def members(self) -> int:
        return self._groups.data.size

    def run(self, transaction: Transaction[T]) -> Committed[T]:
        """One at a time, and in the same order on every rank."""
        data = self._groups.data
        result, accused = transaction(data, frozenset())
        for member, fault in accused.items():
            raise HighballError(f"Rank {data.ranks[member]} sent {fault}.")
        return Committed(result, lambda: None)

    def now(self, transaction: Transaction[T]) -> T:
        result, commit = self.run(transaction)
        commit()
        return result
