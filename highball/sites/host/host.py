"""The host's loop: it serves the sites, writes each sync to the log, and ends the run."""

import asyncio
import logging
import math
import os
import secrets
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.server import Server
from highball.common.background import JobThread
from highball.common.errors import HighballError, Stopped
from highball.common.text import byte_size, counted
from highball.sites.chains.pipelines import Chains
from highball.sites.chains.planner import planner_for
from highball.sites.config import HostConfig
from highball.sites.host.background import BackgroundWork
from highball.sites.host.bucket import Bucket
from highball.sites.host.bucket_relay import BucketRelay
from highball.sites.host.contributions import compile_kernels
from highball.sites.host.control import Control
from highball.sites.host.earlier_rates import ROUNDS_AT_THE_EARLIER_RATE
from highball.sites.host.folder import FINISHED, HostFolder
from highball.sites.host.handout import InviteHandout
from highball.sites.host.last_good import LastGoodEntry
from highball.sites.host.link_choice import LinkChoice
from highball.sites.host.new_run import disk_bytes_needed
from highball.sites.host.protocol import HostProtocol
from highball.sites.host.reachability import Reachability
from highball.sites.host.records import HostRecords
from highball.sites.host.service import HostService
from highball.sites.host.setup import OpenRun
from highball.sites.host.sharing import seconds_for_last_syncs
from highball.sites.host.site_limit import SiteLimit
from highball.sites.host.summary import TrainingTime, how_to_export, resuming_command, shortfalls, summary
from highball.training.announce import announce_speedup
from highball.training.checkpoints.saver import Saver
from highball.training.divergence import LossWatch
from highball.training.requests import ECHO_SECONDS, stop_signals

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_SECONDS = 0.1
_INVITE_POLL_SECONDS = 0.5
_INVITE_RETRY_SECONDS = 0.05  # After a call with an unknown token. A flood of those makes it no more often.
_TELLING_SECONDS = 1.2  # Every site reports within this, beyond the interval that the host asks for.
_TYPICAL_SITES = 4  # For the speed-up to expect, if --min-sites says nothing.
_STAYING = "The host stays until Ctrl-C, so that `highball export INVITE` can get the model (--stay)."


class Host:
    """One task writes the log, another keeps the time, and the service answers calls in between.

    All that changes the global model runs on one other thread, so that no call waits for the disk or for arithmetic.
    """

    def __init__(
        self,
        run: OpenRun,
        settings: HostConfig,
        folder: HostFolder,
        saver: Saver,
        reachability: Reachability,
        bucket: Bucket | None,
    ) -> None:
        config = run.config
        self._run = run
        self._settings = settings
        self._folder = folder
        self._handout = InviteHandout(folder, settings)
        run.layout.load_kernels()
        compile_kernels()
        mode = run.history.mode(config)
        shares_batch = run.rules.length.HasField("sequences")
        choice = LinkChoice(
            run.layout, mode, config.given_sync_flags, config.replicas.mbit, settings.lockstep, shares_batch
        )
        host_id = secrets.token_hex(8)
        self._protocol = HostProtocol(run.rules, run.log.ledger, choice, host_id, time.monotonic())
        self._protocol.members.limit = SiteLimit.of_this_process()
        planner = planner_for(run.model.stage, run.model.summary, run.layout, config, settings)
        self._chains = Chains(self._protocol, planner, settings.pipeline_group_size, host_id)
        self._service = HostService(run, folder, self._protocol, self._chains, self._handout.valid_hashes)
        self._service.watching_invites = self._handout.watching_hashes
        self._service.note_unknown_invite = partial(self._read_invites, _INVITE_RETRY_SECONDS)
        self._invites_read_at = math.inf  # Not before the handout knows the address.
        self._training_time = TrainingTime(folder)
        self._saver = saver
        self._reachability = reachability
        if bucket:
            self._service.bucket = BucketRelay(bucket)
        self._model_thread = JobThread("model")
        watch = LossWatch.of(config, run.model)
        self._last_good = watch and LastGoodEntry(run, watch, folder, saver)
        self._signalled_at: float | None = None
        self._first_entry = run.log.ledger.entries

    async def serve(self) -> None:
        protocol = self._protocol
        if protocol.finished and self._folder.read_number(FINISHED) == protocol.ledger.entries:
            log.info(
                "This run has already finished, at step %d. %s --total-steps, --epochs or --total-tokens to go on.",
                protocol.ledger.step,
                "Raise" if protocol.rules.stop_at is None else "Give another",
            )
            self._service.board.write().result()  # An earlier release wrote none.
            if self._settings.stay:
                await self._serve_finished_run()
            return
        invites = self._handout.invites
        connections = protocol.members.limit.connections
        server = Server(self._service, *self._settings.listening, invites.key, invites.certificate, connections)
        self._records = HostRecords(self._run, protocol)
        self._background = BackgroundWork(self._run, self._folder, self._saver, protocol, self._service, self._records)
        self._control = Control(self._run, self._folder, protocol, self._chains, self._background, self._records)
        tasks: list[asyncio.Task[None]] = []
        failed = True
        try:
            self._background.begin_snapshot_if_due()
            await self._background.wait_for_snapshot()
            self._background.begin_scoring_if_due()
            if protocol.finished:  # The last start was cut short of its checkpoint or its evaluation.
                self._background.begin_what_is_due()
            for number in stop_signals():
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
            self._service.board.open()
            await server.start()
            protocol.note_listening(time.monotonic())
            self._announce()
            self._reachability.advise(server.port)
            self._handout.follow(partial(self._reachability.address, server.port))
            self._service.valid_invites = self._handout.valid_hashes
            self._handout.show()
            self._invites_read_at = -math.inf
            tasks = [asyncio.create_task(self._train()), asyncio.create_task(self._keep_time())]
            if self._service.bucket:
                tasks.append(asyncio.create_task(self._service.bucket.maintain()))
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
            failed = False
        finally:
            for task in tasks:
                task.cancel()
            self._control.close()
            self._training_time.store()
            await server.stop()
            self._service.board.close(self._handout.invites.fingerprint)
            self._records.note_changes_of_members()
            self._records.close(failed)

    def _announce(self) -> None:
        run = self._run
        settings = self._settings
        summary = run.model.summary
        log.info(
            "%s: %s, %s of them trained, for %s under %s. The host's files take up to %s.",
            type(run.model.stage.model).__name__,
            counted(summary.parameters, "parameter"),
            f"{summary.trainable:,}" if summary.trainable < summary.parameters else "all",
            counted(run.total_steps, "step"),
            run.config.replicas.dp_mode,
            byte_size(disk_bytes_needed(run.model)),
        )
        choice = self._protocol.state.choice
        if described := choice.describe():
            log.info("Syncing with %s.", described)
        if "sync_delay" in run.config.given_sync_flags and not settings.lockstep:
            log.warning("--sync-delay applies only under --lockstep. Here, a site applies each result as it arrives.")
        sites = settings.min_sites if settings.min_sites > 1 else _TYPICAL_SITES
        if not choice.current:
            log.info("The host will sync as often as the sites' links allow. This estimate is for slow links:")
        announce_speedup(run.config, choice.current or choice.default, sites)

    async def _train(self) -> None:
        protocol = self._protocol
        changed = self._service.changed
        while not (protocol.finished or self._signalled_at or self._service.failure):
            changed.clear()
            if self._service.suspects_damage:
                self._background.begin_check_of_files()
            self._background.begin_snapshot_if_due()
            if self._folder.wants_room:
                await self._on_model_thread(self._background.checkpoints.make_room)
            elif not await self._log_next_entry():
                await asyncio.sleep(protocol.members.seconds_between_looks)
                await changed.wait()
        await (self._finish() if protocol.finished else self._stop())

    async def _keep_time(self) -> None:
        protocol = self._protocol
        pause = ""
        while True:
            now = time.monotonic()
            self._read_invites(_INVITE_POLL_SECONDS)
            is_stopping = self._signalled_at or self._service.failure
            self._control.is_stopping = bool(is_stopping)
            self._control.poll()
            protocol.trouble = (
                "The host has stopped. Waiting for it to return." if is_stopping else self._folder.trouble
            )
            self._chains.review(now, self._service.valid_invites)
            protocol.review(now)
            self._service.board.tick(now)
            self._training_time.note(protocol.is_advancing, now)
            self._records.note_changes_of_members()
            if protocol.pause not in (pause, protocol.trouble):
                log.info("%s", protocol.pause)
            pause = protocol.pause
            self._background.raise_failures()
            self._service.changed.set()
            await asyncio.sleep(_TICK_SECONDS)

    def _read_invites(self, if_older_than: float) -> None:
        if time.monotonic() < self._invites_read_at + if_older_than:
            return
        self._invites_read_at = time.monotonic()
        self._handout.refresh()
        self._service.valid_invites = self._handout.valid_hashes
        self._service.watching_invites = self._handout.watching_hashes
        self._service.board.invite_names = self._handout.names
        self._protocol.expel(self._service.valid_invites)

    async def _log_next_entry(self) -> bool:
        """Returns whether one was due."""
        async with self._control.between_entries:
            entry = self._protocol.next_entry(time.monotonic())
            if entry:
                await self._log(entry)
        return entry is not None

    async def _log(self, entry: pb.Entry) -> None:
        sync_log = self._run.log
        await self._background.wait_in_lockstep(entry)
        uploads = self._service.uploads.payloads(entry.sync.turn.fragment)
        highest_rate = self._highest_rate(entry)
        earlier_rate = self._control.steering.earlier_rates.take(entry, highest_rate)
        inner_lr = max(highest_rate, earlier_rate)
        is_stale = self._protocol.policy.has_stale_contributions
        await self._on_model_thread(lambda: sync_log.model.log(entry, uploads, inner_lr, is_stale, earlier_rate > 0))
        self._protocol.logged(entry, time.monotonic())
        sync_log.note(entry)
        if self._last_good:
            self._last_good.logged(entry, highest_rate)
            if self._last_good.watch.has_diverged:
                await self._stop_diverged(self._last_good)
        self._background.begin_what_is_due()
        self._service.announce(entry)
        if entry.HasField("sync"):
            self._records.synced(entry)

    def _highest_rate(self, entry: pb.Entry) -> float:
        """The most that the sites' learning rate can have been, in the work that this entry brings."""
        run = self._run
        ledger = run.log.ledger
        first, last = self._protocol.policy.steps_of(entry)
        first = min(first, run.total_steps - 1)
        peak = min(max(first, run.config.optimizer.warmup_steps), last)
        is_early = entry.number - self._first_entry <= ROUNDS_AT_THE_EARLIER_RATE * len(ledger.fragments)
        return max(run.earlier_rate * is_early, *(run.rate(step) for step in (first, peak, last)))

    async def _finish(self) -> None:
        protocol = self._protocol
        background = self._background
        if self._signalled_at:
            background.abandon_evaluation()
        if self._run.config.checkpoints.keep_best:  # The last checkpoint must know its loss.
            await background.wait_for_evaluation()
        if trouble := await background.save_now(is_last=True):
            raise HighballError(
                f"The run has ended, but {trouble}. The same command writes its checkpoint. {how_to_export(self._run)}"
            )
        await background.wait_for_evaluation()
        if self._run.data.evaluation is not None and not background.has_final_loss:
            raise Stopped("The run has ended and is saved, but a signal has stopped its last evaluation.")
        self._folder.note_number(FINISHED, protocol.ledger.entries)
        warnings = shortfalls(protocol.state)
        lines = summary(self._run, self._training_time.seconds)
        for warning in warnings:
            log.warning("%s", warning)
        log.info("%s", "\n".join(lines))
        await self._control.run_has_ended([*warnings, *lines])
        await self._service.board.tell_watchers_of_the_end()
        await self._linger()

    async def _linger(self) -> None:
        """Stay to tell absent sites of the end, and for present ones to download the last syncs."""
        protocol = self._protocol
        deadline = time.monotonic() + self._settings.linger
        last_deadline = deadline + seconds_for_last_syncs(protocol, self._chains, self._run.log)
        if self._settings.stay:
            log.info(_STAYING)
        while not self._signalled_at:
            now = time.monotonic()
            has_listeners = (protocol.has_listeners(now) or self._chains.machines) and now < deadline
            is_sending = now < last_deadline and seconds_for_last_syncs(protocol, self._chains, self._run.log)
            if not (has_listeners or is_sending or self._settings.stay):
                return
            await asyncio.sleep(_TICK_SECONDS)

    async def _serve_finished_run(self) -> None:
        """Only answer calls, until a signal. The run's files stay as they are."""
        invites = self._handout.invites
        connections = self._protocol.members.limit.connections
        server = Server(self._service, *self._settings.listening, invites.key, invites.certificate, connections)
        signalled = asyncio.Event()
        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        self._service.bucket = None  # A few exports are not worth putting the run into the store again.
        try:
            await server.start()
            self._handout.follow(partial(self._reachability.address, server.port))
            self._invites_read_at = -math.inf
            self._read_invites(0)
            log.info(_STAYING)
            while not signalled.is_set():
                await asyncio.sleep(_INVITE_POLL_SECONDS)
                self._read_invites(0)
        finally:
            await server.stop()

    async def _stop(self) -> None:
        protocol = self._protocol
        told_at = time.monotonic() + protocol.state.report_seconds + _TELLING_SECONDS
        self._background.abandon_evaluation()
        await self._background.save_now(is_last=False)
        if protocol.members.sites or self._chains.machines:
            await asyncio.sleep(told_at - time.monotonic())
        if self._service.failure:
            raise self._service.failure
        how = "Nothing was saved."
        if self._run.config.checkpoints.folder:
            how = f"The sites wait, and {resuming_command(self._run.config)} resumes it."
        raise Stopped(
            f"The run was stopped by a signal at step {protocol.ledger.step} of {self._run.total_steps}. {how}"
        )

    async def _stop_diverged(self, last_good: LastGoodEntry) -> NoReturn:
        protocol = self._protocol
        protocol.has_diverged = True
        self._control.steering.forget_raised_rate()
        told_at = time.monotonic() + protocol.state.report_seconds + _TELLING_SECONDS
        self._background.abandon_evaluation()
        await self._background.wait_for_disk()
        await asyncio.sleep(told_at - time.monotonic())
        raise last_good.go_back()

    def _on_signal(self, number: int) -> None:
        now = time.monotonic()
        if self._signalled_at is None:
            self._signalled_at = now
            self._background.abandon_evaluation()
            log.info("Stopping. A second signal stops at once, and loses no sync.")
        elif number in (signal.SIGINT, signal.SIGTERM) and now - self._signalled_at > ECHO_SECONDS:
            os.write(2, b"Stopped at once by a second signal.\n")
            os._exit(1)

    async def _on_model_thread(self, job: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._model_thread.submit(job))
