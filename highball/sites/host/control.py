"""The host's side of `highball control`. Each command is a task on its event loop, so a long one holds up no other.

A command first changes the `ControlState`, which is on disk before anyone hears of it. It then waits for the effect.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

from highball.comm.rpc import sites_pb2 as pb
from highball.common.errors import HighballError, UsageError
from highball.common.settings import as_flags
from highball.common.text import abbreviated_list, one_line
from highball.sites.chains.pipelines import Chains, Machine
from highball.sites.config import CONTROL_FLAGS
from highball.sites.host import control_mailbox
from highball.sites.host.background import BackgroundWork
from highball.sites.host.control_mailbox import Answer, Request
from highball.sites.host.folder import HostFolder
from highball.sites.host.members import KICKED, NO_INVITE, Kick, Site
from highball.sites.host.names import owner_of
from highball.sites.host.protocol import HostProtocol
from highball.sites.host.records import HostRecords
from highball.sites.host.setup import OpenRun
from highball.sites.host.steering import Steering

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 60.0  # For a site to confirm a command, beyond the time of its updates.
_MOST_NAMES = 20


class Control:
    """The host's loop holds `between_entries` from choosing an entry until that is logged."""

    def __init__(
        self,
        run: OpenRun,
        folder: HostFolder,
        protocol: HostProtocol,
        chains: Chains,
        background: BackgroundWork,
        records: HostRecords,
    ) -> None:
        self.between_entries = asyncio.Lock()
        self.steering = Steering(run, folder, protocol)
        self.is_stopping = False  # Set this once the host has begun to stop.
        self._run = run
        self._folder = folder
        self._protocol = protocol
        self._chains = chains
        self._background = background
        self._records = records
        self._tasks: list[asyncio.Task[None]] = []
        self._awaiting_the_end: list[Answer] = []
        self._has_ended = False
        self._actions = {
            "save": self._save,
            "pause": self._pause,
            "resume": self._resume,
            "kick": self._kick,
            "admit": self._admit,
            "set": self._set,
            "finish": self._finish,
        }
        control_mailbox.clear(folder)

    def poll(self) -> None:
        """Begin the commands that have come, and raise any failure of an earlier one that is not its user's."""
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            task.result()
        for request, answer in control_mailbox.take_requests(self._folder):
            self._tasks.append(asyncio.create_task(self._carry_out(request, answer)))

    async def run_has_ended(self, summary: list[str]) -> None:
        """Call this after the last checkpoint and evaluation."""
        self._has_ended = True
        for answer in self._awaiting_the_end:
            for line in summary:
                answer.say(line)
        await asyncio.gather(*self._tasks)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _carry_out(self, request: Request, answer: Answer) -> None:
        try:
            if request.action not in self._actions or not request.settings.keys() <= CONTROL_FLAGS:
                raise UsageError("The host does not know this command. Use the version of Highball that it runs.")
            self._check_is_live()
            await self._actions[request.action](request, answer)
        except HighballError as error:
            answer.end(error)
        else:
            answer.end()

    # ---- The commands ----

    async def _save(self, request: Request, answer: Answer) -> None:
        background = self._background
        saving = None
        while saving is None:
            await background.wait_until_it_may_save()
            async with self._between_entries():
                step = self._protocol.ledger.step
                saving = background.begin_save()
        if trouble := await asyncio.shield(saving):
            raise HighballError(f"The checkpoint at step {step} was not saved: {trouble}.")
        self._tell(request, answer, f"Step {step} is saved in {self._run.config.checkpoints.folder}.")

    async def _pause(self, request: Request, answer: Answer) -> None:
        protocol = self._protocol
        if self._run.control.stop_at == 0:
            raise UsageError("The run is finishing, so no site trains any more.")
        self.steering.store(replace(self._run.control, is_paused=True))
        self._tell(request, answer, "The run is paused, until `highball control resume`.")
        await self._wait_for_sites(answer, lambda report: report.is_held or not protocol.is_paused_by_owner)
        await self._wait_a_while(lambda: not (protocol.has_sync_under_way and protocol.is_paused_by_owner))

    async def _resume(self, request: Request, answer: Answer) -> None:
        protocol = self._protocol
        self.steering.store(replace(self._run.control, is_paused=False))
        self._tell(request, answer, "The run is no longer paused.")
        await self._wait_for_sites(answer, lambda report: not report.is_held or bool(protocol.pause))
        if protocol.pause:
            answer.say(protocol.pause)

    async def _kick(self, request: Request, answer: Answer) -> None:
        protocol = self._protocol
        name = request.name
        live = self._find(name)
        if protocol.is_in_lockstep and any(member.name == name for member in protocol.ledger.plan.members):
            raise UsageError(
                f"Under --lockstep every sync waits for {name}, so it cannot be removed. "
                "Restart the host with another --min-sites, or end the run with `highball control finish`."
            )
        kick = self._kick_for(name, live)
        self.steering.store(replace(self._run.control, kicks=self._run.control.kicks | {name: kick}))
        if isinstance(live, Machine):
            self._chains.remove(live, KICKED, time.monotonic())
        elif live:
            protocol.remove(live, KICKED)
        elif departure := protocol.members.gone.get(name):
            protocol.members.gone[name] = replace(departure, reason=KICKED, may_return=False)
            protocol.withdraw(departure.site)
        if paused := self._paused_sites().get(name):
            protocol.members.pauses.forget(paused)
        protocol.state.awaited_names.discard(name)
        protocol.review(time.monotonic())
        self._tell(request, answer, f"{one_line(name)} is removed. Its work that is not committed is trained again.")
        if not kick.owner:
            answer.say("Another site has a copy of its cache and its --name, so a new start of it is not refused.")
        if protocol.pause:
            answer.say(protocol.pause)

    async def _admit(self, request: Request, answer: Answer) -> None:
        kicks = dict(self._run.control.kicks)
        if kicks.pop(request.name, None) is None:
            known = abbreviated_list(kicks, _MOST_NAMES) or "none"
            raise UsageError(f"No site named {request.name} has been removed. Those that have are: {known}.")
        self.steering.store(replace(self._run.control, kicks=kicks))
        self._tell(request, answer, f"{one_line(request.name)} may join again.")

    async def _set(self, request: Request, answer: Answer) -> None:
        run = self._run
        async with self._between_entries():
            was_finishing = run.control.stop_at is not None
            schedule = self.steering.change_settings(request.settings)
            self._tell(request, answer, f"Set {as_flags(request.settings)}. {schedule}")
            if was_finishing and run.control.stop_at is None:
                answer.say("The new length calls off `highball control finish`.")
        await self._background.store_for_export()
        await self._wait_for_sites(answer, lambda report: report.live_digest == self._protocol.rules.live.digest)

    async def _finish(self, request: Request, answer: Answer) -> None:
        run = self._run
        protocol = self._protocol
        async with self._between_entries():
            self._tell(request, answer, self.steering.finish(request.decay_steps))
        self._awaiting_the_end.append(answer)
        await self._background.store_for_export()
        pause = ""
        while not self._has_ended:
            if run.control.stop_at is None:
                self._awaiting_the_end.remove(answer)
                raise HighballError("The run goes on, since it has been given a new length.")
            if protocol.pause not in ("", pause):
                answer.say(protocol.pause)
            pause = protocol.pause
            await asyncio.sleep(_POLL_SECONDS)

    # ---- The sites ----

    def _machines(self) -> list[Site | Machine]:
        """Return the whole sites and the machines that offer a stage. A pipeline is made of those."""
        sites = [site for site in self._protocol.members.sites.values() if site.invite != NO_INVITE]
        return [*sites, *self._chains.machines.values()]

    def _paused_sites(self) -> dict[str, pb.SiteReport]:
        return {paused.name: paused.report for paused in self._protocol.members.pauses.listed}

    def _find(self, name: str) -> Site | Machine | None:
        """Return the live site of this name, or None for one that is away."""
        protocol = self._protocol
        found = [each for each in self._machines() if each.name == name]
        if len(found) > 1:
            raise UsageError(
                f"A site and a pipeline's stage are both named {name}. Have one of them join with another --name, "
                "or cancel its invite with `highball invite --revoke`."
            )
        if found:
            return found[0]
        for pipeline in self._chains.pipelines.values():
            if pipeline.name == name:
                machines = abbreviated_list((machine.name for machine in pipeline.machines), _MOST_NAMES)
                raise UsageError(f"{name} is a chained pipeline. Name one of its machines: {machines}.")
        away = {*protocol.members.gone, *self._paused_sites()}
        away |= {other for other, owner in protocol.ledger.owners.items() if owner}
        if name in away:
            return None
        names = away | {each.name for each in self._machines()}
        raise UsageError(
            f"No site is named {name}. The run has: {abbreviated_list(sorted(names), _MOST_NAMES) or 'none'}."
        )

    def _kick_for(self, name: str, live: Site | Machine | None) -> Kick:
        departure = self._protocol.members.gone.get(name)
        known = live or (departure.site if departure else None)
        report = known.report if known else self._paused_sites().get(name)
        owner = owner_of(report) if report else self._protocol.ledger.owners[name]
        has_clone = any(owner_of(other.report) == owner for other in self._machines() if other is not live)
        return Kick(known.id if known else "", "" if has_clone else owner)

    async def _wait_for_sites(self, answer: Answer, has_confirmed: Callable[[pb.SiteReport], bool]) -> None:
        """Wait for the sites that are training. Any other hears of a change before it trains again."""

        def late() -> list[str]:
            training = [each for each in self._machines() if each.report.state == pb.SiteReport.TRAINING]
            return [each.name for each in training if not has_confirmed(each.report)]

        await self._wait_a_while(lambda: not late())
        if late() and not self._protocol.finished:
            answer.say(f"No confirmation has come from {one_line(abbreviated_list(late()))}, which may be stuck.")

    async def _wait_a_while(self, is_done: Callable[[], bool]) -> None:
        """A site whose training hangs goes on reporting, so this has a deadline."""
        reports = [each.report for each in self._machines()]
        slowest = max((report.update_seconds + report.sync_seconds for report in reports), default=0)
        deadline = time.monotonic() + _PATIENCE_SECONDS + 2 * slowest
        while not (is_done() or self._protocol.finished) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    # ---- All commands ----

    def _check_is_live(self) -> None:
        if self._protocol.finished:
            raise UsageError(f"The run has already ended, at step {self._protocol.ledger.step}.")
        if self.is_stopping:
            raise HighballError("The host is stopping. Give the command again once it is back.")

    @asynccontextmanager
    async def _between_entries(self) -> AsyncIterator[None]:
        async with self.between_entries:
            self._check_is_live()
            yield

    def _tell(self, request: Request, answer: Answer, news: str) -> None:
        self._records.steered(request.action, news)
        answer.say(news)
