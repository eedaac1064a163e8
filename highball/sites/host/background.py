"""Schedules what the host does with the global model while syncs go on: snapshots, checkpoints and evaluations.

Each of them works on a frozen copy of the model, as one entry of the log has left it. One of each kind runs at a time.
If the next is due before that has ended, it begins after a later entry. Only under --lockstep does the entry wait
instead, so that the same steps are saved and evaluated whenever the run is repeated.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from highball.comm.rpc import sites_pb2 as pb
from highball.common.background import JobThread
from highball.common.text import counted
from highball.sites.host.checkpoints import FrozenRun, HostCheckpoints
from highball.sites.host.evaluation import Evaluation
from highball.sites.host.evaluation_runner import EvaluationRunner
from highball.sites.host.folder import HostFolder
from highball.sites.host.global_model import GlobalModel
from highball.sites.host.ledger import Ledger
from highball.sites.host.newest_model import store_model
from highball.sites.host.protocol import HostProtocol
from highball.sites.host.records import HostRecords
from highball.sites.host.scoring import Scoring
from highball.sites.host.service import HostService
from highball.sites.host.setup import OpenRun
from highball.sites.sequence_reader import DataPosition
from highball.training.answers import samples_of
from highball.training.batches import loss_terms
from highball.training.checkpoints.saver import Saver
from highball.training.evaluation import means_of

log = logging.getLogger(__name__)

T = TypeVar("T")


class BackgroundWork:
    """The methods that begin work freeze the model, so they may be called only between two entries."""

    def __init__(
        self,
        run: OpenRun,
        folder: HostFolder,
        saver: Saver,
        protocol: HostProtocol,
        service: HostService,
        records: HostRecords,
    ) -> None:
        self.checkpoints = HostCheckpoints(run, folder, saver)
        self.has_final_loss = False
        self._run = run
        self._folder = folder
        self._protocol = protocol
        self._service = service
        self._records = records
        self._disk_thread = JobThread("saving")
        self._runner = EvaluationRunner(run, protocol.members)
        self._snapshot: asyncio.Future[None] | None = None
        self._checkpoint: asyncio.Future[str | None] | None = None
        self._evaluation: asyncio.Future[None] | None = None
        self._check: asyncio.Future[None] | None = None
        self._unchecked: list[asyncio.Future[Any]] = []  # All work whose outcome nobody has looked at.
        self._evaluated_step = run.log.ledger.step
        self._has_evaluated = False

    @property
    def is_evaluating(self) -> bool:
        return _is_running(self._evaluation)

    def raise_failures(self) -> None:
        for work in [work for work in self._unchecked if work.done()]:
            self._unchecked.remove(work)
            if not work.cancelled():
                work.result()

    async def wait_in_lockstep(self, entry: pb.Entry) -> None:
        """Wait for earlier work of the kinds that are due after this entry."""
        if not self._protocol.rules.lockstep:
            return
        is_checkpoint_due = self.checkpoints.is_due(entry.clock)
        saves_the_best = is_checkpoint_due and self._run.config.checkpoints.keep_best
        if entry.plan.is_end or saves_the_best or self._is_evaluation_due(entry.clock):
            await _ended(self._evaluation)
        if is_checkpoint_due:
            await _ended(self._checkpoint)

    def begin_what_is_due(self) -> None:
        """Call this before sites hear of an entry, so that none of them passes one that is to be evaluated."""
        protocol = self._protocol
        step = protocol.ledger.step
        self.begin_snapshot_if_due()
        if self._run.data.evaluation is not None and (protocol.finished or self._is_evaluation_due(step)):
            if protocol.finished or self._is_overtaken():
                self.abandon_evaluation()
            if not self.is_evaluating:
                self._begin_evaluation()
        if self.checkpoints.is_due(step) and not self._must_wait_to_save:
            self._save(self._freeze())

    def begin_scoring_if_due(self) -> None:
        """Call this before any site can follow the log."""
        if pairs := self._run.unscored:
            ledger = self._protocol.ledger
            self._protocol.is_scoring = True
            scoring = self._protocol.evaluation = Scoring(ledger.entries, ledger.history, pairs, time.monotonic())
            self._evaluation = self._begin(self._score(scoring, self._run.log.model.frozen(with_state=False)))

    def begin_snapshot_if_due(self) -> None:
        sync_log = self._run.log
        if not (_is_running(self._snapshot) or _is_running(self._check)) and sync_log.wants_snapshot:
            model = sync_log.model.frozen(with_state=True)
            position = self._service.data_position()
            self._snapshot = self._begin(self._take_snapshot(model, sync_log.ledger.state(), position))

    def begin_check_of_files(self) -> None:
        """Sites suspect damage. They are turned away until it has been looked for, and a snapshot has mended it."""
        if not (_is_running(self._check) or _is_running(self._snapshot)):
            self._check = self._begin(self._check_files())

    async def wait_for_snapshot(self) -> None:
        await _ended(self._snapshot)

    async def wait_for_disk(self) -> None:
        for work in (self._snapshot, self._checkpoint, self._check):
            await _ended(work)

    async def wait_for_evaluation(self) -> None:
        await _ended(self._evaluation)

    def abandon_evaluation(self) -> None:
        if self._evaluation and self._evaluation.cancel():
            self._evaluation = self._protocol.evaluation = None

    async def save_now(self, is_last: bool) -> str | None:
        """Write a checkpoint after any earlier one, if it adds anything. Returns what went wrong, if anything did."""
        await _ended(self._snapshot)
        await _ended(self._checkpoint)
        if not (is_last or self.checkpoints.has_unsaved_progress):
            return None
        return await self._save(self._freeze(), is_last)

    async def wait_until_it_may_save(self) -> None:
        await _ended(self._checkpoint)
        if self._run.config.checkpoints.keep_best:
            await _ended(self._evaluation)

    def begin_save(self) -> asyncio.Future[str | None] | None:
        """Begin a checkpoint, unless earlier work must end first. The result says what went wrong, if anything did."""
        return None if self._must_wait_to_save else self._save(self._freeze())

    @property
    def _must_wait_to_save(self) -> bool:
        """Checkpoints are written in the order of their steps, and the evaluated model may yet become one."""
        return _is_running(self._checkpoint) or (self._run.config.checkpoints.keep_best and self.is_evaluating)

    def _is_evaluation_due(self, step: int) -> bool:
        ledger = self._protocol.ledger
        if not self._has_evaluated and not any(record.syncs for record in ledger.fragments):
            return True
        every = self._run.config.data.evaluation_steps
        return bool(every) and step // every > self._evaluated_step // every and step < self._run.total_steps

    def _is_overtaken(self) -> bool:
        """Return whether the host is at an evaluation alone, which may take hours, while sites could do a newer one."""
        evaluation = self._protocol.evaluation
        able = [site for site in self._protocol.members.sites.values() if site.has_joined and site.can_evaluate]
        if evaluation is None or not able:
            return False
        return all(site.report.entries > evaluation.entries for site in able)

    def _freeze(self) -> FrozenRun:
        sync_log = self._run.log
        ledger = Ledger(sync_log.ledger.state(), self._protocol.rules.seq_length)
        position = self._service.exact_data_position()
        return FrozenRun(sync_log.model.frozen(with_state=False), ledger, position, self._protocol.finished)

    def _save(self, frozen: FrozenRun, is_last: bool = False) -> asyncio.Future[str | None]:
        self.checkpoints.note_begun(frozen.ledger.step)
        self._checkpoint = self._begin(self._on_disk_thread(lambda: self.checkpoints.save(frozen, is_last)))
        return self._checkpoint

    async def _take_snapshot(self, model: GlobalModel, ledger: pb.LedgerState, position: Future[DataPosition]) -> None:
        checkpoints = self.checkpoints
        stored = await self._on_disk_thread(lambda: checkpoints.write_snapshot(model, ledger, position.result()))
        self._run.log.add_snapshot(stored)
        await self._on_disk_thread(checkpoints.snapshot_added)

    async def _check_files(self) -> None:
        started = time.monotonic()
        await self._on_disk_thread(self.checkpoints.check_files)
        self._service.files_checked(time.monotonic() - started)

    def _begin_evaluation(self) -> None:
        held_out = self._run.data.evaluation
        assert held_out is not None
        ledger = self._protocol.ledger
        if self._protocol.finished:
            log.info("Evaluating on %s.", counted(len(held_out.tokens), "sequence"))
        self._has_evaluated = True
        self._evaluated_step = ledger.step
        prompts = self._run.prompts
        metrics = len(self._run.objective.metrics)
        evaluation = Evaluation(
            ledger.entries, ledger.history, len(held_out.tokens), time.monotonic(), prompts, metrics
        )
        self._protocol.evaluation = evaluation
        self._evaluation = self._begin(self._evaluate(evaluation, self._freeze()))

    async def _evaluate(self, evaluation: Evaluation, frozen: FrozenRun) -> None:
        run = self._run
        assert run.data.evaluation is not None
        await self._runner.evaluate(evaluation, frozen.model)
        self._protocol.evaluation = None
        step = frozen.ledger.step
        loss = evaluation.loss_sum / loss_terms(run.data.evaluation)
        figures = means_of(dict(zip(run.objective.metrics, evaluation.metric_sums, strict=True)), run.data.evaluation)
        samples = samples_of(run.config.data.sample_prompt, evaluation.answers, run.model.tokenizer)
        run.evaluations.add(step, loss, figures, samples)
        self._records.evaluated(step, {"loss": loss, **figures}, samples)
        self.has_final_loss = frozen.finished
        if run.config.checkpoints.keep_best and any(record.syncs for record in frozen.ledger.fragments):
            is_best = run.history.note_validation(step, loss)
            if (is_best or self.checkpoints.is_due(step)) and not frozen.finished:
                self._save(frozen)
        await asyncio.shield(self._on_disk_thread(lambda: self.checkpoints.note_loss(frozen, loss)))

    async def _score(self, scoring: Scoring, model: GlobalModel) -> None:
        await self._runner.score(scoring, model, self._store_reference)
        await self._store_reference()
        self._protocol.evaluation = None
        self._protocol.is_scoring = False

    async def _store_reference(self) -> None:
        self._run.model.store_reference()
        await self.store_for_export()

    async def store_for_export(self) -> None:
        """Write the run's settings and files again, as they are now."""
        run = self._run
        blobs = await self._on_disk_thread(lambda: store_model(self._folder, run.config, run.history, run.model))
        run.fixed_blobs.extend(blob for blob in blobs if blob not in run.fixed_blobs)

    def _begin(self, work: Awaitable[T]) -> asyncio.Future[T]:
        future = asyncio.ensure_future(work)
        self._unchecked.append(future)
        return future

    def _on_disk_thread(self, job: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._disk_thread.submit(job))


def _is_running(work: asyncio.Future[T] | None) -> bool:
    return work is not None and not work.done()


async def _ended(work: asyncio.Future[Any] | None) -> None:
    """Wait for work to end or to be abandoned, and raise its failure."""
    if work:
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()
