"""CocktailSGD (Wang et al., ICML 2023): replicas step alone, and trade compressed differences while they compute.

Each replica has its own weights x and a copy of the shared weights g, and keeps an error e for the shard it owns.
A sync starts when a step ends, and runs behind the next forward and backward:

    1. c = compress(x − g); shard j of c goes to owner j.
    2. The owner forms s = mean(c) + e, and sends ŝ = compress(s) to all.

When backward is done:

    3. x += ŝ − c,  g += ŝ,  e = s − ŝ.
    4. Clip, and step x with the replica's own gradient.

A sync leaves mean(x) + e unchanged, and g is bit-identical on all replicas. Steps 1 and 2 change no state, so a sync
in flight is saved as its number alone, and is simply run again after a resume.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from highball.background import Worker, finished
from highball.comm.group import Group, wait_all
from highball.comm.streams import Mark, SideStream
from highball.data_parallel.allreduce import AllReduce
from highball.data_parallel.mode import ERROR, FINAL, LOCAL, WEIGHTS, Context, Outcome, Shared, copies
from highball.data_parallel.owners import Owners, Sync, Vector
from highball.optimizer.chunks import Chunk, Piece


class CocktailSGD(AllReduce):
    """Runs as allreduce until --train-warmup-steps are done."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        data = self.groups.data
        self._owners = Owners(self.chunks, context.compression, context.seed, data.index, data.size)
        self.x: Vector = self.masters
        self.g: Vector = {}
        self.e: Vector = {}
        self._final: Vector = {}
        self._device = self.chunks[0].master.device
        self._worker, self._stream = Worker("sync"), SideStream(self._device)
        self._sync: Future[Sync] | None = None
        self._syncs_applied = self._updates_since_sync = 0
        self._tally: tuple[float, int] | None = None  # The loss and tokens that the sync in flight carries.
        self._known_loss: float | None = None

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
        if self._sync is not None:
            self._apply(self._sync.result())
        step = self.updater.step(update, loss, [chunk.whole() for chunk in self.chunks], replicas=None)
        self.publish()
        self._updates_since_sync += 1
        if self._updates_since_sync < self.context.sync_updates:
            return Outcome(step, finished(Shared(step.loss if self._known_loss is None else self._known_loss, 0)))
        self._updates_since_sync, self._tally = 0, (step.loss, tokens)
        sync = self._start_sync()
        return Outcome(step, self._worker.submit(lambda: Shared(sync.result().loss, sync.result().bytes_sent)))

    def _apply(self, sync: Sync) -> None:
        self._owners.add(sync.number, sync.sent, -1.0, self.x)
        self._owners.add(sync.number, sync.merged, 1.0, self.x, self.g)
        self._owners.keep_remainder(self.e, sync)
        self._sync, self._tally, self._known_loss = None, None, sync.loss
        self._syncs_applied += 1

    def _start_sync(self) -> Future[Sync]:
        assert self._tally is not None
        arguments = (self.groups.data, self._syncs_applied, self.x, self.g, self.e, *self._tally)
        stepped = Mark(self._device)

        def exchange() -> Sync:
            with self._stream.after(stepped):  # It ends by reading headers, so its stream is then idle.
                return self._owners.exchange(*arguments)

        self._sync = self._worker.submit(exchange)
        return self._sync

    def _part_ways(self) -> None:
        self.g = {chunk: chunk.master.clone() for chunk in self.chunks}
        self.e = {shard.chunk: torch.zeros_like(shard.master) for shard in self._owners.owned}

    def finish(self) -> int:
        """Sum mean(x) + e exactly, into a copy: the run can still be resumed as if it had never ended."""
        if self._sync is not None:
            self._sync.result()
        data, bytes_before = self.groups.data, self.groups.data.bytes_sent
        average = {chunk: (self.x[chunk] - g) / data.size for chunk, g in self.g.items()}
        for shard in self._owners.owned if self.g else ():
            average[shard.chunk][shard.start : shard.stop] += self.e[shard.chunk]
        wait_all([data.all_reduce(difference) for difference in average.values()])
        for chunk, g in self.g.items():
            average[chunk] += g
        self._final = average
        return data.bytes_sent - bytes_before

    @contextmanager
    def shared_model(self) -> Iterator[None]:
        """Swap contents with x for a while, which takes no second copy of the model."""

        def swap() -> None:
            for chunk, other in (self._final or self.g).items():
                held = chunk.master.clone()
                chunk.master.copy_(other)
                other.copy_(held)
                chunk.publish()

        if self._sync is not None:
            self._sync.result()  # It reads x.
        swap()
        try:
            yield
        finally:
            swap()

    def pieces(self) -> list[Piece]:
        if self.exact:
            return super().pieces()
        replica = self.groups.data.index
        own = [piece for chunk, x in self.x.items() for piece in chunk.whole().pieces(LOCAL, x, replica)]
        own += [piece for shard in self._owners.owned for piece in shard.pieces(ERROR, self.e[shard.chunk])]
        return copies(WEIGHTS, self.g) + copies(FINAL, self._final) + own + self.updater.pieces(replica)

    def state(self) -> dict[str, Any] | None:
        if self.exact:
            return None
        return {
            "syncs_applied": self._syncs_applied,
            "updates_since_sync": self._updates_since_sync,
            "pending": self._tally,
            "known_loss": self._known_loss,
        }

    def prepare_resume(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self._part_ways()
            self._syncs_applied, self._updates_since_sync = state["syncs_applied"], state["updates_since_sync"]
            self._tally, self._known_loss = state["pending"], state["known_loss"]

    def resume(self, update: int) -> None:
        if self.exact and update >= self.context.exact_updates:
            self._part_ways()
        if self._tally is not None:
            self._start_sync()

    def regroup(self, data: Group) -> None:
        super().regroup(data)
        if self._tally is not None:
            self._start_sync()

    def close(self) -> None:
        self._worker.close()
