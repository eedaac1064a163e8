"""What the modes share whose replicas step alone: their own weights x, the shared weights g, and syncs behind compute.

An owner keeps an error e for its shard, so the best single model is mean(x) + e. An exchange changes no state, so one
in flight is saved as its inputs, and is simply run again after a resume or a failure.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from highball.comm.membership.transactions import Attempt, Committed
from highball.comm.transport.group import Group, wait_all
from highball.comm.transport.streams import Mark, SideStream
from highball.common.background import Worker, finished
from highball.common.state_lock import STATE_LOCK
from highball.common.timeline import span
from highball.data_parallel.config import SyncRule
from highball.data_parallel.gradient.allreduce import AllReduce
from highball.data_parallel.messages import Tally
from highball.data_parallel.mode import ERROR, FINAL, LOCAL, WEIGHTS, Context, Outcome, Shared, copies
from highball.data_parallel.outer.peer_aggregator import Errors, Offer, Owners, Sync, Vector
from highball.optimizer.chunks import Chunk
from highball.optimizer.stateful import TensorShard
from highball.optimizer.step import StepResult

Replay = tuple[dict[str, Any], list[Tensor]]  # An applied sync, as a replica that is joining needs it.


class SteppingAlone(AllReduce):
    """Runs as allreduce until --train-warmup-steps are done."""

    exact_at_home = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.x: Vector = self.masters
        self.g: Vector = {}
        self.e: Errors = {}
        self.on_applied: Callable[[Replay], None] = lambda replay: None
        self._final: Vector = {}
        self._device = self.chunks[0].master.device
        self._worker, self._stream = Worker("sync"), SideStream(self._device)
        self._owners = functools.lru_cache(64)(self._make_owners)
        self._sync: Future[Committed[Sync]] | None = None
        self._syncs_applied = self._updates_since_sync = 0
        self._tally: Tally | None = None  # Of the sync in flight.
        self._fragment = [0, 1]  # Which of how many fragments that sync is of.
        self._swapped = False
        self._make_owners(0, 1, max(2, self.groups.data.size))  # Loads the kernels, and refuses what is too large.

    @abstractmethod
    def _update_alone(self, update: int, loss: Tensor, tokens: int) -> Outcome: ...

    @abstractmethod
    def _difference(self) -> tuple[Vector, Vector]:
        """The sync in flight carries the first less the second. It is called on the sync's thread."""

    @abstractmethod
    def _apply(self, sync: Sync) -> None:
        """Move x and g."""

    @property
    def rule(self) -> SyncRule:
        return self.context.rule

    @property
    def exact(self) -> bool:
        return not self.g

    def gradient_ready(self, chunk: Chunk) -> None:
        if self.exact:
            super().gradient_ready(chunk)

    def finish_update(self, update: int, loss: Tensor, tokens: int) -> Outcome:
        if self.exact:
            outcome = super().finish_update(update, loss, tokens)
            self.resume(update + 1)
            return outcome
        outcome = self._update_alone(update, loss, tokens)
        self.publish()
        return outcome

    def _step(self, update: int, loss: Tensor) -> StepResult:
        return self.updater.step(update, loss, [chunk.whole() for chunk in self.chunks], replicas=None)

    def _without_sync(self, step: StepResult) -> Outcome:
        return Outcome(step, finished(Shared(step.loss, 0)))

    def _with_sync(self, step: StepResult, tally: Tally) -> Outcome:
        self._tally = tally
        sync = self._start_sync()

        def shared() -> Shared:
            result = sync.result().result
            return Shared(result.tally.loss if result.tally.tokens else step.loss, result.bytes_sent)

        return Outcome(step, self._worker.submit(shared))

    def _chunks_of(self, fragment: int, fragments: int) -> list[Chunk]:
        """By their place in the whole model, so that the stages that share a weight sync it together."""
        return [chunk for chunk in self.chunks if (min(chunk.places) + 1) % fragments == fragment]

    def _make_owners(self, fragment: int, fragments: int, count: int) -> Owners:
        return Owners(self._chunks_of(fragment, fragments), self.rule, self.context.seed, count, self._device)

    def _start_sync(self) -> Future[Committed[Sync]]:
        assert self._tally is not None
        consensus = self.context.consensus
        stepped = Mark(self._device)
        tally = self._tally
        # An optimizer moves a weight by about the learning rate in each update.
        usual = self.context.optimizer.lr * self.rule.sync_steps if consensus.elastic else None

        def exchange(data: Group, left_out: frozenset[int]) -> Attempt[Sync]:
            members = [member for member in range(data.size) if member not in left_out]
            with span("sync"), self._stream.after(stepped):  # It ends by reading headers, so its stream is then idle.
                offer = Offer(self._syncs_applied, *self._difference(), self.e, tally, self.exact_at_home, usual)
                return self._owners(*self._fragment, len(members)).exchange(data, members, offer)

        self._sync = self._worker.submit(lambda: consensus.run(exchange))
        return self._sync

    def _await_sync(self) -> None:
        if self._sync is not None:
            with span("waiting on sync"), STATE_LOCK.released():
                self._sync.result()

    def _take_sync(self) -> None:
        if self._sync is None:
            return
        self._await_sync()
        sync, commit = self._sync.result()
        self._apply(sync)
        self._keep_errors(sync)
        commit()
        self.on_applied(({"number": sync.number, "fragment": self._fragment, "owners": len(sync.merged)}, sync.merged))
        self._sync = self._tally = None
        self._syncs_applied += 1

    def _keep_errors(self, sync: Sync) -> None:
        for chunk in self._chunks_of(*self._fragment):
            shard, error = self.e.pop(chunk, (None, None))
            if sync.left_out:  # Its own weights are past trusting.
                self.x[chunk].copy_(self.g[chunk])
            elif shard is not None and error is not None and shard != sync.errors.get(chunk, (None,))[0]:
                shard.master.add_(error, alpha=len(sync.merged))  # The members have changed; this keeps mean(x) + e.
            if chunk in sync.errors:
                shard, error = sync.errors[chunk]
                self.e[chunk] = shard, error.mul_(self.rule.error_decay) if self.rule.error_decay != 1 else error

    def settle(self) -> None:
        if self._sync is not None:
            self._take_sync()
            self.publish()

    def replay(self, facts: dict[str, Any], merged: Sequence[Tensor]) -> None:
        """Follow another replica's sync, as one that has nothing of its own to add."""
        self._fragment, self._tally = facts["fragment"], Tally(0, 0, 0)
        owners = self._owners(*self._fragment, facts["owners"])
        self._apply(
            Sync(facts["number"], owners, [part.to(self._device) for part in merged], self._tally, left_out=True)
        )

    def _part_ways(self) -> None:
        self.g = {chunk: chunk.master.clone() for chunk in self.chunks}
        data = self.groups.data
        owned = [] if self.context.consensus.elastic else [c.shard(data.index, data.size) for c in self.chunks]
        self.e = {shard.chunk: (shard, torch.zeros_like(shard.master)) for shard in owned if shard.length}

    def finish(self) -> int:
        """Sum mean(x) + e exactly, into a copy: the run can still be resumed as if it had never ended."""
        if self.exact:
            return 0
        if self.context.consensus.elastic:
            self.settle()
        else:
            self._await_sync()

        def average(data: Group, left_out: frozenset[int]) -> Attempt[tuple[Vector, int]]:
            bytes_before = data.bytes_sent
            total = {c: (self.x[c] - g) / data.size for c, g in self.g.items()}
            for chunk, (shard, error) in self.e.items():
                shard.of(total[chunk]).add_(error)
            if self.context.consensus.elastic:
                for difference in total.values():
                    difference.nan_to_num_(0, 0, 0)  # A faulty replica must not spoil the run's result.
            wait_all([data.all_reduce(difference) for difference in total.values()])
            return Attempt(({c: total[c].add_(g) for c, g in self.g.items()}, data.bytes_sent - bytes_before), {})

        self._final, bytes_sent = self.context.consensus.now(average)
        return bytes_sent

    @contextmanager
    def shared_model(self) -> Iterator[None]:
        """Swap contents with x for a while, which takes no second copy of the model."""

        def swap() -> None:
            for chunk, other in (self._final or self.g).items():
                held = chunk.master.clone()
                chunk.master.copy_(other)
                other.copy_(held)
                chunk.publish()
            self._swapped = not self._swapped

        self._await_sync()  # It reads x.
        swap()
        try:
            yield
        finally:
            swap()

    def prepare_emergency_save(self, exiting: bool) -> None:
        sync = self._sync
        if exiting and not self._swapped and sync and sync.done() and not sync.exception():
            self._take_sync()

    def _own(self, kind: str, vector: Vector) -> list[TensorShard]:
        replica = self.context.replica
        return [
            tensor_shard
            for chunk, flat in vector.items()
            for tensor_shard in chunk.whole().tensor_shards(kind, flat, replica)
        ]

    def tensor_shards(self) -> list[TensorShard]:
        if self.exact:
            return super().tensor_shards()
        errors = [
            tensor_shard for shard, error in self.e.values() for tensor_shard in shard.tensor_shards(ERROR, error)
        ]
        x, g, final = self.x, self.g, self._final
        if self._swapped and final:  # An emergency save may come during an evaluation.
            x, final = final, x
        elif self._swapped:
            x, g = g, x
        own = self._own(LOCAL, x) + errors + self.updater.tensor_shards(self.context.replica)
        return copies(WEIGHTS, g) + copies(FINAL, final) + own

    def state(self) -> dict[str, Any] | None:
        if self.exact:
            return None
        return {
            "syncs_applied": self._syncs_applied,
            "updates_since_sync": self._updates_since_sync,
            "pending": self._tally,
            "fragment": self._fragment,
        }

    def prepare_resume(self, state: dict[str, Any] | None) -> None:
        self.g, self.e = {}, {}
        if state is not None:
            self._take_counters(state)
            self._part_ways()

    def _take_counters(self, state: dict[str, Any]) -> None:
        self._syncs_applied, self._updates_since_sync = state["syncs_applied"], state["updates_since_sync"]
        self._tally = state["pending"] and Tally(*state["pending"])
        self._fragment = state.get("fragment", [0, 1])

    def fall_in(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self._take_counters(state)
            self._tally = self._tally and Tally(0, 0, 0)
            for chunk, g in self.g.items():
                self.x[chunk].copy_(g)

    def resume(self, update: int) -> None:
        if self.exact and update >= self.context.exact_updates:
            self._part_ways()
        if self._tally is not None and self._sync is None:
            self._start_sync()

    def close(self) -> None:
        self._worker.close()
