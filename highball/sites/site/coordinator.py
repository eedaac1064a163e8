"""Between updates, each rank of a site follows its leader's orders."""

import dataclasses
import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from highball.comm.rpc import sites_pb2 as pb
from highball.common.timeline import span
from highball.data.packing import Packed
from highball.data_parallel.data_parallel import UpdateResult
from highball.optimizer.schedule import Transition
from highball.sites.site.actions import Ending
from highball.sites.site.description import live_config
from highball.sites.site.leader import Leader
from highball.sites.site.pausing import Paused
from highball.sites.site.ranks import Order, OrderKind, SiteRanks
from highball.sites.site.saved_state import SavedState
from highball.sites.site.session import SettingsChanged
from highball.training.answers import Answers, Prompts
from highball.training.batches import loss_terms, replica_share, rows_of, without_filler
from highball.training.checkpoints.checkpointer import Checkpointer
from highball.training.coordinator import Coordinator, Update
from highball.training.memory_guard import PassesDoNotFit
from highball.training.metrics.reporter import Reporter, Sample, valid_fields
from highball.training.requests import Requests
from highball.training.state import RunState

log = logging.getLogger(__name__)


T = TypeVar("T")


class Evaluators(NamedTuple):
    """What the host may ask a site to compute with the global weights. All ranks call these together."""

    sums: Callable[[Packed], dict[str, float]]  # Of the loss, and then of the objective's metrics.
    log_probs: Callable[[Packed], NDArray[np.float32]]
    answers: Callable[[Prompts], Answers]


class SiteCoordinator(Coordinator):
    """Only the first rank has a `leader`. A stage of a chained pipeline has no `evaluators`."""

    _HOW_TO_EXPORT = "`highball export INVITE --output DIR` writes its model on this machine."

    def __init__(
        self,
        state: RunState,
        checkpointer: Checkpointer,
        reporter: Reporter,
        requests: Requests,
        outputs: set[str],
        ranks: SiteRanks,
        saved: SavedState,
        leader: Leader | None,
        retries_overflow: bool,
        evaluators: Evaluators | None = None,
    ) -> None:
        super().__init__(state, checkpointer, reporter, requests, outputs)
        self._ranks = ranks
        self._saved = saved
        self._leader = leader
        self._retries_overflow = retries_overflow
        self._evaluators = evaluators
        self._optimizer = state.data_parallel.optimizer
        self._micro_batch_size = state.config.batch.micro_batch_size
        self._order = Order(OrderKind.WAIT)
        self._metrics: list[float] = []  # The objective's, in the latest update.
        self._has_trained = False
        self._shortage: PassesDoNotFit | None = None  # Set if the site is leaving in order to start again smaller.
        self._is_signalled = False
        self._is_pausing = False
        requests.on_stop = self._hear_signal
        requests.on_pause = self._hear_of_pause

    @property
    def is_done(self) -> bool:
        """Only the host knows when the run has all its work."""
        return self._order.kind == OrderKind.EXIT and self._order.number == Ending.FINISHED

    def before_update(self) -> bool:
        while (order := self._next_order()).kind != OrderKind.TRAIN:
            if order.kind == OrderKind.EXIT:
                return False
            if order.kind == OrderKind.CONFIGURE:
                self._configure(*json.loads(order.text))
            elif order.kind == OrderKind.EVALUATE:
                self._evaluate(order.sequences)
            elif order.kind == OrderKind.SCORE:
                self._score(order.sequences)
            elif order.kind == OrderKind.ANSWER:
                self._answer(Prompts(**json.loads(order.text)))
        if not self._has_trained:
            self._has_trained = True
            self._reporter.restart_clock()
        return True

    def next_update(self) -> Update:
        assert self._order.sequences is not None
        sequences = without_filler(self._order.sequences)
        share = replica_share(self._order.sequences, self._state.config.topology)
        if not len(sequences.tokens):
            share = rows_of(share, 0, 0)
        return Update(self._order.number, sequences, share, self._micro_batch_size, 1.0, self._retries_overflow)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except PassesDoNotFit as error:
            if not error.is_agreed:
                raise
            if self._leader:
                self._leader.update_failed()
            self._leave_for_lack_of_memory(error)

    def count_update(self, update: Update, result: UpdateResult) -> None:
        super().count_update(update, result)
        self._metrics = list(result.metrics.values())

    def after_update(self) -> None:
        if self._leader:
            terms = loss_terms(self.next_update().sequences)
            self._leader.updated(self._optimizer.last_loss, terms, self._metrics)

    def finish(self) -> None:
        if self._leader:
            self._leader.save(Ending.FINISHED)
        self._ranks.sync_thread.close()
        self._saved.remove_optimizer()
        log.info("The run has finished. %s", self._HOW_TO_EXPORT)

    def stop_early(self) -> str:
        ending = Ending(self._order.number)
        if self._leader:
            self._leader.leave()
            self._leader.save(ending)
        self._ranks.sync_thread.close()
        if self._has_trained:
            self._saved.write_optimizer(self._optimizer, is_sound=not (self._leader and self._leader.was_rejected))
        if self._shortage and not self._is_signalled:
            raise self._shortage
        if ending == Ending.SETTINGS_CHANGED:
            raise SettingsChanged
        unsent = "This site's last work could not be sent, so the run trains it again."
        if self._is_pausing and not self._is_signalled:
            raise Paused(unsent if ending == Ending.STOPPED_WITH_WORK else "The host has all of this site's work.")
        if ending == Ending.STOPPED_WITH_WORK:
            return f"Stopped by a signal. {unsent}"
        return "Stopped by a signal. The host has all of this site's work, and the same command joins again."

    def _hear_signal(self) -> None:
        self._is_signalled = True
        if self._leader:
            self._leader.stop()

    def _hear_of_pause(self) -> None:
        self._is_pausing = True
        if self._leader and not self._is_signalled:
            self._leader.stop(is_pause=True)

    def _leave_for_lack_of_memory(self, error: PassesDoNotFit) -> None:
        """Leave as after a signal: the host gets the last work, and the next start gets the optimizer's state."""
        self._state.model.weights.free_gradients()  # The last sync needs room on the device.
        self._shortage = error
        if self._leader:
            self._leader.stop()

    def _configure(self, flags: dict[str, str], transition: list[Any] | None) -> None:
        config = live_config(flags)
        total_steps = config.batch.total_steps or 0
        settings = dataclasses.replace(config.optimizer, optimizer=self._state.config.optimizer.optimizer)
        self._optimizer.configure(settings, total_steps, Transition(*transition) if transition else None)
        self._progress.total_steps = total_steps
        self._reporter.length_changed()

    def _evaluate(self, sequences: Packed | None) -> None:
        assert self._evaluators is not None
        sums = self._with_global_weights(self._evaluators.sums, sequences) or {"loss": math.nan}
        if self._leader:
            loss_sum, *metric_sums = sums.values()
            self._leader.evaluated(loss_sum, metric_sums=metric_sums)

    def _score(self, pairs: Packed | None) -> None:
        assert self._evaluators is not None
        log_probs = self._with_global_weights(self._evaluators.log_probs, pairs)
        if self._leader:
            self._leader.evaluated(0.0, log_probs=[] if log_probs is None else log_probs.ravel().tolist())

    def _answer(self, prompts: Prompts) -> None:
        assert self._evaluators is not None
        answers = self._with_global_weights(self._evaluators.answers, prompts)
        if self._leader:
            self._leader.answered(answers or [])

    def _with_global_weights(self, compute: Callable[[Any], T], argument: object) -> T | None:
        """Returns None if memory has run out. The host then leases the work to another site."""
        try:
            with span("evaluation"), self._ranks.global_model():
                return compute(argument)
        except PassesDoNotFit as error:
            if not error.is_agreed:
                raise
            self._leave_for_lack_of_memory(error)
            return None

    def _show(self, evaluation: pb.Evaluations) -> None:
        latest = evaluation.losses[-1]
        means = {"loss": latest.loss, **evaluation.figures}
        samples = [Sample(sample.prompt, sample.answer) for sample in evaluation.samples]
        self._reporter.note("valid", {"step": latest.step, **valid_fields(means, self._state.config, samples)})

    def _next_order(self) -> Order:
        if self._leader:
            self._order = self._ranks.tell(self._leader.next_order())
            self._reporter.count_bytes(self._leader.take_bytes_sent())
            if evaluation := self._leader.news.take():
                self._show(evaluation)
        else:
            self._order = self._ranks.listen()
        return self._order
