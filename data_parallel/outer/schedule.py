"""Rounds of H local updates: the timing that diloco and sparseloco share.

The blocks are dealt into P fragments, each of which syncs once in a round, one every H / P updates. A sync starts from
a snapshot x₀ of the fragment, travels for `sync_delay` updates, and then puts x₀'s successor in its place, keeping the
progress x − x₀ made meanwhile.
"""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from highball.data_parallel.messages import Tally
from highball.data_parallel.mode import SNAPSHOT, Context, Outcome
from highball.data_parallel.outer.outer_sync import SteppingAlone
from highball.data_parallel.outer.peer_aggregator import Sync, Vector
from highball.data_parallel.pace import Pace
from highball.optimizer.stateful import TensorShard
from highball.optimizer.step import StepResult


class Rounds(SteppingAlone):
    exact_at_home = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.x0: Vector = {}
        self._due_in = 0
        self._pace = Pace(self.groups) if context.uneven else None
        self._tokens: dict[int, int] = {}  # For each fragment, those trained on since its last sync.
        self._latest = (0.0, 0)  # The loss and tokens of the last update.

    @abstractmethod
    def _successor(self, sync: Sync, lost: Vector) -> Vector:
        """Move g, and return what x₀ becomes. `lost` is what compression dropped from this replica's contribution."""

    def begin_update(self, update: int) -> bool:
        super().begin_update(update)
        return self.exact or self._pace is None or self._pace.takes_next()

    def _update_alone(self, update: int, loss: Tensor, tokens: int) -> Outcome:
        step = self._step(update, loss)
        if self._pace:
            self._pace.stepped()
        self._latest = step.loss, tokens
        self._tokens = {f: self._tokens.get(f, 0) + tokens for f in range(self.rule.sync_fragments)}
        return self._advance(step)

    def sit_out(self, update: int) -> Outcome:
        self._latest = (0.0, 0)
        outcome = self._advance(
            StepResult(math.nan, self.updater.rate(update), math.nan, None, False, left_to_others=True)
        )
        self.publish()
        return outcome

    def _advance(self, step: StepResult) -> Outcome:
        steps, fragments = self.rule.sync_steps, self.rule.sync_fragments
        self._due_in -= 1
        position = self._updates_since_sync % steps + 1
        self._updates_since_sync = position % steps
        starting = [f for f in range(fragments) if (f + 1) * steps // fragments == position]
        if starting or self._due_in <= 0:
            self._take_sync()
        if not starting:
            return self._without_sync(step)
        self._fragment, self._due_in = [starting[0], fragments], self.rule.sync_delay
        self._take_snapshot()
        tally, tokens = Tally(*self._latest), self._tokens.pop(starting[0], 0)
        if self._pace:
            tally = tally._replace(weight=tokens, seconds=self._pace.seconds())
        outcome = self._with_sync(step, tally)
        if not self._due_in:
            self._take_sync()
        return outcome

    def _take_snapshot(self) -> None:
        self.x0 = {chunk: self.x[chunk].clone() for chunk in self._chunks_of(*self._fragment)}

    def _difference(self) -> tuple[Vector, Vector]:
        return self.x0, self.g

    def _apply(self, sync: Sync) -> None:
        chunks = self._chunks_of(*self._fragment)
        if sync.left_out:
            self._successor(sync, {chunk: torch.zeros_like(self.g[chunk]) for chunk in chunks})
        else:
            x0, base = self._difference()
            lost = {chunk: x0[chunk] - base[chunk] for chunk in chunks}
            sync.add_sent(-1.0, lost)
            for shard, _ in sync.errors.values():  # Its own shard went in exactly.
                shard.of(lost[shard.chunk]).zero_()
            for chunk, successor in self._successor(sync, lost).items():
                self.x[chunk].sub_(x0[chunk]).add_(successor)
        self.x0 = {}
        if self._pace:
            self._pace.heard(sync.tally)

    @property
    def replicas_at_work(self) -> float:
        return self._pace.total if self._pace and self._pace.total else super().replicas_at_work

    def tensor_shards(self) -> list[TensorShard]:
        return super().tensor_shards() + self._own(SNAPSHOT, self.x0)

    def state(self) -> dict[str, Any] | None:
        state = super().state()
        return state and state | {"due_in": self._due_in, "tokens": list(self._tokens.items())}

    def prepare_resume(self, state: dict[str, Any] | None) -> None:
        super().prepare_resume(state)
        if state is not None:
            self._due_in, self._tokens = state["due_in"], dict(state["tokens"])
        if state is not None and state["pending"]:
            self._take_snapshot()

    def fall_in(self, state: dict[str, Any] | None) -> None:
        super().fall_in(state)
        self._due_in, self._tokens, self.x0 = state["due_in"] if state else 0, {}, {}
        if self._tally is not None:
            self._take_snapshot()
