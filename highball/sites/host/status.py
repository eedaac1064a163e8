"""What the host says of its run: to those who ask for the status, and in a file of its folder."""

import asyncio
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack

from highball.comm.link_probe import BYTES_PER_MBIT
from highball.comm.rpc import sites_pb2 as pb
from highball.common.background import JobThread
from highball.sites.chains.messages import describe_stage
from highball.sites.chains.pipelines import Chains, Machine
from highball.sites.host.folder import HostFolder
from highball.sites.host.members import Site
from highball.sites.host.protocol import HostProtocol
from highball.sites.host.setup import OpenRun
from highball.sites.status_files import REFRESH_SECONDS, marked_as_running, remember_if_finished, write_status

_MAX_GONE_SITES = 1024  # Those with the most tokens are listed.
_MAX_WATCHERS = 1024
_WATCHER_SECONDS = 4 * REFRESH_SECONDS  # One that has not asked for this long has gone.
_OVERDUE_SECONDS = 2.0  # Beyond the time within which every running site reports.
_POLL_SECONDS = 0.05


class StatusBoard:
    """Nothing in a status grows with the length of the run."""

    def __init__(self, run: OpenRun, folder: HostFolder, protocol: HostProtocol, chains: Chains) -> None:
        self.invite_names: Mapping[str, str] = {}  # By hash.
        self._run = run
        self._folder = folder
        self._protocol = protocol
        self._chains = chains
        self._watchers: dict[int, float] = {}  # When each last asked.
        self._is_final = False
        self._mark = ExitStack()
        self._thread = JobThread("status")
        self._writing: Future[None] | None = None
        self._written_at = 0.0

    def open(self) -> None:
        """Show in the folder that its host is running."""
        self._mark.enter_context(marked_as_running(self._folder.status))
        self.write().result()

    def close(self, fingerprint: str) -> None:
        """Leave the last status behind. `fingerprint` is that of the host's certificate."""
        self.write().result()
        remember_if_finished(self._run.config.cache_folder, fingerprint, self.status())
        self._mark.close()

    def tick(self, now: float) -> None:
        if now > self._written_at + REFRESH_SECONDS and (self._writing is None or self._writing.done()):
            self._written_at = now
            if self._writing:
                self._writing.result()
            self._writing = self.write()

    def write(self) -> Future[None]:
        status = self.status()
        return self._thread.submit(lambda: write_status(self._folder.status, status))

    def answer(self, request: pb.StatusRequest) -> pb.Status:
        self._watchers.pop(request.watcher, None)
        if request.watcher and not self._is_final:
            self._watchers[request.watcher] = time.monotonic()
        if len(self._watchers) > _MAX_WATCHERS:
            del self._watchers[next(iter(self._watchers))]
        return self.status()

    async def tell_watchers_of_the_end(self) -> None:
        """Wait until each live page has the run's final figures."""
        self._is_final = True
        while any(time.monotonic() < asked_at + _WATCHER_SECONDS for asked_at in self._watchers.values()):
            await asyncio.sleep(_POLL_SECONDS)

    def status(self) -> pb.Status:
        protocol = self._protocol
        ledger = protocol.ledger
        data = self._run.data
        is_stalled = not any(site.is_training for site in protocol.members.sites.values())
        waiting = [pipeline.waiting for pipeline in self._chains.pipelines.values() if is_stalled]
        return pb.Status(
            step=ledger.step,
            total_steps=protocol.progress.last_step,
            loss=ledger.losses[-1].loss if ledger.losses else None,
            tokens=ledger.tokens,
            epoch=ledger.host_tokens / data.tokens_per_epoch if data.tokens_per_epoch else None,
            seconds_left=protocol.seconds_left,
            pause="" if protocol.finished else " ".join(filter(None, [protocol.pause, *waiting])),
            finished=protocol.finished,
            has_diverged=protocol.has_diverged,
            sync=protocol.state.choice.describe(),
            losses=ledger.losses,
            evaluations=None if data.evaluation is None else self._run.evaluations.latest,
            sites=self._rows(),
        )

    def _rows(self) -> list[pb.SiteStatus]:
        members = self._protocol.members
        chains = self._chains
        credits = self._protocol.ledger.credits
        pipelines = {pipeline.name for pipeline in chains.pipelines.values()}
        sites = {site.name: self._with_origin(_row(site, self._protocol), site) for site in members.sites.values()}
        rows = [row for name, row in sites.items() if name not in pipelines]
        rows += [self._with_origin(_machine_row(each, chains, sites), each) for each in chains.machines.values()]
        invites_of_paused = {paused.name: paused.invite for paused in members.pauses.listed}
        for row in members.pauses.rows({row.name for row in rows}):
            row.invite = self.invite_names.get(invites_of_paused[row.name], "")
            rows.append(row)
        absent = {*credits, *members.gone, *chains.gone} - pipelines - {row.name for row in rows}
        rows += map(self._gone_row, sorted(absent, key=lambda name: -credits.get(name, 0))[:_MAX_GONE_SITES])
        for row in rows:
            row.tokens = credits.get(row.name, 0)
            if self._protocol.finished and not (row.state == "gone" and row.note):
                row.state = "finished"
                row.tokens_per_s = row.silent_seconds = 0
        return sorted(rows, key=lambda row: row.name)

    def _with_origin(self, row: pb.SiteStatus, source: Site | Machine) -> pb.SiteStatus:
        """Add a site's invite, and say so if it has fallen silent, which is long before the host gives it up."""
        row.invite = self.invite_names.get(source.invite, "")
        silence = time.monotonic() - source.heard_at
        if silence > self._protocol.members.quiet_seconds + _OVERDUE_SECONDS + 4 * source.report.round_trip:
            row.silent_seconds = silence
            row.tokens_per_s = 0
        return row

    def _gone_row(self, name: str) -> pb.SiteStatus:
        row = pb.SiteStatus(name=name, state="gone", note=self._chains.gone.get(name, ""))
        if departure := self._protocol.members.gone.get(name):
            row.note = row.note or departure.reason
            row.invite = self.invite_names.get(departure.site.invite, "")
        return row


def _row(site: Site, protocol: HostProtocol) -> pb.SiteStatus:
    report = site.report
    is_working = site.is_working and not protocol.pause
    return pb.SiteStatus(
        name=site.name,
        state=site.state,
        tokens_per_s=site.sequences_per_second * protocol.rules.seq_length if is_working else 0,
        waiting_share=min(1.0, report.waiting_share),
        up_mbit=report.up_mbit,
        down_mbit=report.down_mbit,
        round_trip_ms=1e3 * report.round_trip,
        sequences=report.sequences,
        note=_note(site, protocol),
    )


def _machine_row(machine: Machine, chains: Chains, site_rows: dict[str, pb.SiteStatus]) -> pb.SiteStatus:
    """A stage's row has its pipeline's work, and its own link."""
    report = machine.report
    assignment = chains.assignment_of(machine)
    row = pb.SiteStatus(state="joining" if machine.pipeline else "spare", note=assignment.waiting)
    if machine.pipeline:
        if chains.is_training(machine.pipeline) and assignment.name in site_rows:
            row.CopyFrom(site_rows[assignment.name])
        elif report.state == pb.SiteReport.BEHIND:
            row.state = "behind"
        row.note = "; ".join(filter(None, [describe_stage(assignment), row.note]))
    row.name = machine.name
    row.up_mbit = report.up_mbit
    row.down_mbit = report.down_mbit
    row.round_trip_ms = 1e3 * report.round_trip
    return row


def _note(site: Site, protocol: HostProtocol) -> str:
    if not site.is_training and 0 < site.report.down_mbit * BYTES_PER_MBIT < protocol.log_bytes_per_second:
        return "its link is too slow to catch up"
    if site.reason:
        return f"{'rejected' if site.is_rejected else 'clipped'} for {site.reason}"
    return "it trains on its own data" if site.has_own_data else ""
