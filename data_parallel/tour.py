"""Following forward and backward through a stage: gathering weights before they are used, sending gradients after.

Every transfer comes from an itinerary that is laid down beforehand. The model only says how far it has come, so the
replicas' transfers match even if one of them skips a block.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from highball.comm.group import Group, Transfer, all_gather, wait_all
from highball.data_parallel.reducing import Reducer
from highball.modules.survey import FRONT
from highball.optimizer.chunks import Chunk
from highball.optimizer.flat import Pass
from highball.optimizer.offload import Cache


class Visit(NamedTuple):
    place: int
    reads: list[Chunk]  # Their weights must be whole.
    writes: list[Chunk]  # They get gradient.
    completes: list[Chunk]  # They get no more in this pass.


def itinerary(chunks: Sequence[Chunk], route: Sequence[int], kind: Pass) -> list[Visit]:
    visits: list[Visit] = []
    seen: set[Chunk] = set()
    for place in route:
        here = [chunk for chunk in chunks if place in chunk.places]
        trained = [chunk for chunk in here if chunk.trainable]
        if kind is not Pass.BACKWARD:
            # The head's gradient is taken in the forward pass.
            heads = [c for c in trained if place == route[-1] and any(w.in_head for w in c.spans)]
            visits.append(Visit(place, here, heads if kind is Pass.FORWARD else [], []))
        elif seen or trained or route[0] != FRONT:  # Backward stops at the model's first trained weight.
            reads = [chunk for chunk in here if not all(weight.table for weight in chunk.spans)]
            visits.insert(0, Visit(place, reads, trained, [chunk for chunk in trained if chunk not in seen]))
            seen.update(trained)
    return visits


def gather(chunk: Chunk, data: Group) -> list[Transfer]:
    """In place: every replica's shards arrive straight in the working copy."""
    ranges = [[chunk.working.bytes(shard.start, shard.stop) for shard in shards] for shards in chunk.buckets]
    return [all_gather(parts, data) for parts in ranges]


class ShardedTour:
    def __init__(self, chunks: Sequence[Chunk], data: Group, reducer: Reducer, cache: Cache, overlap: bool) -> None:
        self._chunks, self._data, self._reducer, self._cache, self._overlap = chunks, data, reducer, cache, overlap
        self._itineraries: dict[Pass, list[Visit]] = {}
        self._visits: list[Visit] = []
        self._pass_ends: list[int] = []
        self._next = 0
        self._rehearsal = False
        self._gathered: dict[Chunk, list[Transfer]] = {}
        self._leaving: list[Chunk] = []

    def begin(self, route: Sequence[int], passes: Sequence[Pass], rehearsal: bool) -> None:
        if self._pass_ends:
            self._abandon()
        self._itineraries = self._itineraries or {kind: itinerary(self._chunks, route, kind) for kind in Pass}
        self._visits = [visit for kind in passes for visit in self._itineraries[kind]]
        self._pass_ends = list(itertools.accumulate(len(self._itineraries[kind]) for kind in passes))[::-1]
        self._next, self._rehearsal = 0, rehearsal

    def reach(self, place: int) -> None:
        while self._next < self._pass_ends[-1]:
            if self._advance().place == place:
                return
        raise RuntimeError(f"The model reached block {place}, which is not where its first pass went.")

    def end_pass(self) -> None:
        while self._next < self._pass_ends[-1]:
            self._advance()
        self._send_gradients()
        self._pass_ends.pop()
        if not self._pass_ends:
            self._release(keep=[])

    def _abandon(self) -> None:
        """A rehearsal ends early if the blocks cannot be compiled."""
        self._release(keep=[])
        self._leaving = [chunk for chunk in self._chunks if chunk.fresh_loan and chunk.fresh_loan.held]
        self._send_gradients()

    def _advance(self) -> Visit:
        visit, self._next = self._visits[self._next], self._next + 1
        ahead = self._visits[self._next].reads if self._overlap and self._next < len(self._visits) else []
        self._release(keep=visit.reads + ahead)
        for chunk in visit.reads + ahead:
            if chunk.working_loan and chunk not in self._gathered:
                self._start_gather(chunk)
        self._send_gradients()
        for chunk in visit.writes:
            if chunk is self._reducer.in_flight:
                self._reducer.finish()
            if chunk.fresh_loan and not chunk.fresh_loan.held:
                chunk.fresh_loan.borrow()
                chunk.fresh.zero_()
        for chunk in visit.reads:
            if chunk.working_loan:
                wait_all(self._gathered[chunk])
                chunk.show()
        self._leaving = visit.completes
        return visit

    def _start_gather(self, chunk: Chunk) -> None:
        assert chunk.working_loan is not None
        chunk.working_loan.borrow()
        if self._rehearsal:
            chunk.working_loan.bytes.zero_()
        kept = self._cache.fetch(chunk, self._upcoming())
        for shard in chunk.own:
            chunk.working.copy(shard.start, kept, shard.at, shard.length)
        self._gathered[chunk] = [] if self._rehearsal else gather(chunk, self._data)

    def _upcoming(self) -> Iterator[Chunk]:
        """The next batch goes the same way."""
        for visit in self._visits[self._next + self._overlap :] + self._visits:
            yield from visit.reads

    def _release(self, keep: list[Chunk]) -> None:
        for chunk in [chunk for chunk in self._gathered if chunk not in keep]:
            assert chunk.working_loan is not None
            wait_all(self._gathered.pop(chunk))
            chunk.hide()
            chunk.working_loan.give_back()

    def _send_gradients(self) -> None:
        for chunk in self._leaving:
            assert chunk.fresh_loan is not None
            if self._rehearsal:
                chunk.fresh_loan.give_back()
            else:
                self._reducer.start(chunk)
        self._leaving = []
