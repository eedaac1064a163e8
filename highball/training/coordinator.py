"""What a rank agrees with the others between updates: whether to go on, and who writes what."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from highball.common.timeline import span
from highball.data.packing import Packed
from highball.data_parallel.data_parallel import UpdateResult
from highball.training.batches import in_whole_micro_batches, padded, rows_of, shortened
from highball.training.checkpoints.checkpointer import Checkpointer
from highball.training.checkpoints.run_folders import how_to_resume
from highball.training.metrics.reporter import Reporter
from highball.training.requests import Request, Requests
from highball.training.state import RunState
from highball.training.unsynced import Deal, Outcome


class Update(NamedTuple):
    """What the training loop is to do next."""

    number: int  # From 0. It sets the learning rate and the dropout.
    sequences: Packed  # Of all replicas.
    share: Packed  # This replica's part of them, with any filler. It is empty if the replica sits the update out.
    micro_batch_size: int
    batch_share: float  # The part of a full batch that this replica takes.
    retries_overflow: bool  # Whether every sequence must be trained, so that an fp16 overflow may not skip them.


class Coordinator:
    """The coordinator of a job whose ranks never change. `ElasticCoordinator` extends it.

    `outputs` are those that this rank writes, among "disk", "metrics", "wandb" and "terminal".
    """

    def __init__(
        self, state: RunState, checkpointer: Checkpointer, reporter: Reporter, requests: Requests, outputs: set[str]
    ) -> None:
        self._state = state
        self._progress = state.progress
        self._checkpointer = checkpointer
        self._reporter = reporter
        self._requests = requests
        self._first_step = state.progress.step
        self._take_over(outputs)

    @property
    def is_done(self) -> bool:
        """Whether the run has no update left for this rank."""
        return self._progress.done

    def before_update(self) -> bool:
        """Act on any signal or timer. Returns False if the run is to stop."""
        request = self._requests.before_update()
        if request == Request.SAVE and self._progress.step > self._first_step:
            self.save()
        return request != Request.STOP

    def next_update(self) -> Update:
        """Every rank takes all of the update's sequences, and the replicas have consecutive parts of them."""
        config = self._state.config
        batch = config.batch
        full = config.sequences_per_replica
        replica = config.topology.replica
        sizes = self._batch_sizes()
        usual = sizes.get(replica, 0)
        if self._progress.sequences_left is not None:
            sizes = shortened(sizes, self._progress.sequences_left)
        sequences = self._take(sizes)
        own = sizes.get(replica, 0)
        share = rows_of(sequences, sum(size for other, size in sizes.items() if other < replica), own)
        # Filler keeps the usual shapes. Replicas that step together must also run the same passes, as under ZeRO.
        if self._state.data_parallel.scheduler:
            size = min(usual, in_whole_micro_batches(own, batch.batch_size, batch.micro_batch_size))
        else:
            size = in_whole_micro_batches(max(sizes.values()), batch.batch_size, batch.micro_batch_size)
        counts_epochs = batch.length_in_epochs is not None
        number = self._progress.update
        return Update(number, sequences, padded(share, size), batch.micro_batch_size, own / full, counts_epochs)

    def count_update(self, update: Update, result: UpdateResult) -> None:
        """Count an update that has been taken. Only a site has a use for its `result`."""
        self._progress.count_update(update.number)
        self._count_sequences(len(update.sequences.tokens), updates=1)
        self._settle()

    def attempt(self) -> AbstractContextManager[None]:
        """Wrap an update. Only a chained pipeline goes on after one that fails."""
        return nullcontext()

    def after_update(self) -> None:
        """A fixed job has nothing to do here."""

    def after_closing_average(self) -> None:
        """A fixed job has nothing to do here. An elastic one may find that it is not done."""

    def save(self) -> None:
        self._requests.note_save()
        if "disk" in self._outputs:
            self._reporter.catch_up()
            with span("saving"):
                self._checkpointer.save()

    def finish(self) -> None:
        """Write the last checkpoint of a run that has reached its end."""
        if "disk" in self._outputs:
            self._checkpointer.save_and_wait()

    def stop_early(self) -> str:
        """Save a run that a signal has stopped. Returns what to tell the user."""
        self._reporter.catch_up()
        self._leave()
        saved = self._checkpointer.save_and_wait()
        how = how_to_resume(self._state.config) if saved else "With --checkpoint-path none, nothing was saved."
        return f"The run was stopped by a signal at step {self._progress.step} of {self._progress.total_steps}. {how}"

    def _members(self) -> list[int]:
        """Return the replicas that get sequences in the next update, in rising order."""
        return list(range(self._state.config.topology.replicas))

    def _paces(self) -> dict[int, float]:
        """Return each member's sequences in an update, on average."""
        config = self._state.config
        topology = config.topology
        paces = self._state.data_parallel.paces
        ranks = {replica: topology.rank_at(replica, topology.position) for replica in self._members()}
        return {replica: paces.get(rank, config.sequences_per_replica) for replica, rank in ranks.items()}

    def _batch_sizes(self) -> dict[int, int]:
        """Return each member's sequences in the next update, if the run has enough left."""
        update = self._progress.update
        sizes = {}
        for replica, pace in self._paces().items():
            sizes[replica] = math.floor((update + 1) * pace) - math.floor(update * pace)
        if not any(sizes.values()):  # The replica that set the pace is gone.
            return dict.fromkeys(sizes, 1)
        return sizes

    def _take(self, sizes: dict[int, int]) -> Packed:
        scheduler = self._state.data_parallel.scheduler
        if scheduler is None:
            return self._state.data.take(sum(sizes.values()))
        return self._state.unsynced.take(Deal(list(sizes), list(sizes.values()), scheduler.syncs_with_next_update))

    def _settle(self) -> None:
        """Record the update's work as unsynced. In a fixed job only an emergency checkpoint can lose it."""
        if scheduler := self._state.data_parallel.scheduler:
            self._state.unsynced.settle(Outcome(self._members(), [], scheduler.syncs_applied))

    def _count_sequences(self, count: int, updates: int) -> None:
        """Count what so many updates have trained on. The count is negative for work that was lost."""
        config = self._state.config
        progress = self._progress
        progress.tokens += count * config.data.seq_length
        if progress.sequences_left is None:
            return
        if config.elastic.elastic or config.replicas.uneven_steps:
            progress.lag += updates - count / config.sequences_per_update
        before = progress.total_steps
        progress.plan(progress.sequences_left - count, sum(self._paces().values()))
        if progress.total_steps != before:
            self._reporter.length_changed()

    def _leave(self) -> None:
        """Tell any replicas that go on. In a fixed job, all stop together."""

    def _take_over(self, outputs: set[str]) -> None:
        self._outputs = outputs
        self._reporter.write_to(outputs)
