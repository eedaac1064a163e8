"""What the members of an elastic job do between updates. It all follows from the last vote, so they act alike."""

import logging
import time

from highball.comm.elastic.membership import Membership
from highball.comm.elastic.voting import Verdict, Voting
from highball.comm.rendezvous import Rendezvous
from highball.data_parallel.stepping_alone import Replay, SteppingAlone
from highball.timeline import span
from highball.training.crew import Crew
from highball.training.elastic.handover import bulletin, start_serving
from highball.training.elastic.parcels import Sender
from highball.training.reporter import Reporter
from highball.training.run import Run
from highball.training.stopping import Stopper

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.1


class ElasticCrew(Crew):
    def __init__(
        self,
        run: Run,
        reporter: Reporter,
        stopper: Stopper,
        membership: Membership,
        rendezvous: Rendezvous,
        voting: Voting,
        donors: dict[int, int],
    ) -> None:
        self._duties: set[str] = set()
        super().__init__(run, reporter, stopper)
        self._membership, self._voting, self._replica = membership, voting, membership.layout.replica
        self._rendezvous = rendezvous
        self._donors = donors  # By attempt to join.
        self._senders: dict[int, Sender] = {}
        self._replays: list[Replay] = []
        self._known: Verdict | None = None
        self._saved_at = run.clock.step
        self._short = False
        if isinstance(run.mode, SteppingAlone):
            run.mode.on_applied = self._replays.append

    @property
    def duties(self) -> set[str]:
        return self._duties

    def may_go_on(self) -> bool:
        """In a pause, each turn is one transaction, so that a newcomer can fall in after any of them."""
        while super().may_go_on():
            verdict = self._take_stock()
            self._serve(verdict)
            self._short, was_short = len(verdict.epoch.members) < self._membership.config.least, self._short
            if self._short and not was_short:
                log.warning("Only %d of --min-replicas %d are here, so training waits.", *self._counts(verdict))
            # Exact replicas hold still for a newcomer: to replay an update would cost as much as the update.
            if not self._short and not (self._run.mode.exact and any(verdict.wants)):
                return True
            self._run.saver.release_state()
            self._run.mode.settle()
            if self._voting.verdict is verdict:
                self._pause()
        return False

    def updated(self) -> None:
        """What follows may wait for a sync, and that for a newcomer, who waits for this news."""
        if self._run.clock.done:
            self._membership.post(ending=True)
            for sender in self._senders.values():
                sender.close()
        self._tell(self._take_stock(), list(self._senders.values()))

    def leave(self) -> None:
        self._reporter.catch_up()
        self._rendezvous.gather("leaving", None)  # One rank alone would have the others dropped before they save.
        self._membership.close(finished=False)

    def save_last(self) -> None:
        """If the replica that saves is lost meanwhile, the next one takes over."""
        while True:
            before = self._take_stock().epoch.token
            super().save_last()
            self._voting.pass_round()
            if self._take_stock().epoch.token == before:
                return

    def _counts(self, verdict: Verdict) -> tuple[int, int]:
        return len(verdict.epoch.members), self._membership.config.least

    def _pause(self) -> None:
        if self._short and self._saved_at != self._run.clock.step:
            self._saved_at = self._run.clock.step
            self.save()
        with span("waiting on sync"):
            time.sleep(_PAUSE_SECONDS)
        self._voting.pass_round()

    def _take_stock(self) -> Verdict:
        verdict, known = self._voting.verdict, self._known
        assert verdict is not None
        self._known = verdict
        if known is None or verdict.epoch.token != known.epoch.token:
            self._duties = self._duties_in(verdict)
            self._reporter.assume(self._duties)
            self._report_changes(known.epoch.members if known else verdict.epoch.members, verdict.epoch.members)
        if verdict is not known:
            for replica in verdict.left_out:
                self._reporter.note("left_out", {"replica": replica})
        return verdict

    def _report_changes(self, before: list[int], now: list[int]) -> None:
        changes = [("leave", "left", set(before) - set(now)), ("join", "joined", set(now) - set(before))]
        for event, verb, replicas in changes:
            for replica in sorted(replicas):
                log.info("Replica %d %s at step %d, which makes %d.", replica, verb, self._run.clock.step, len(now))
                self._reporter.note(event, {"replica": replica, "replicas": len(now)})

    def _duties_in(self, verdict: Verdict) -> set[str]:
        epoch, width = verdict.epoch, self._membership.layout.width

        def held(replica: int, name: str) -> set[tuple[int, str]]:
            lanes = range(width if name == "disk" else 1)
            return {(lane, epoch.ranks[str(replica * width + lane)][1]["duties"][name]) for lane in lanes}

        if self._replica not in epoch.members:  # It has only just been admitted.
            return set()
        seniors = epoch.members[: epoch.members.index(self._replica)]
        return {
            name
            for name in self._membership.status.about["duties"]
            if held(self._replica, name).difference(*(held(senior, name) for senior in seniors))
        }

    def _serve(self, verdict: Verdict) -> None:
        members = verdict.epoch.members
        wanted = {attempt: replica for replica, attempt in enumerate(verdict.wants) if attempt}
        self._donors = {
            attempt: donor for attempt, donor in self._donors.items() if attempt in wanted and donor in members
        }
        for attempt in self._senders.keys() - wanted.keys():
            self._senders.pop(attempt).close()
        served = list(self._senders.values())
        for attempt in wanted.keys() - self._donors.keys():
            self._donors[attempt] = members[-1 - wanted[attempt] % len(members)]
            if self._donors[attempt] == self._replica:
                self._senders[attempt] = start_serving(self._run, self._membership, wanted[attempt], attempt)
        self._tell(verdict, served)
        if list(self._senders) != self._membership.status.serving:
            self._membership.post(serving=list(self._senders))

    def _tell(self, verdict: Verdict, served: list[Sender]) -> None:
        """Only those that were `served` before these syncs lack them."""
        for sender in self._senders.values():
            sender.put(bulletin(self._run, verdict, self._donors, self._replays if sender in served else []))
        self._replays.clear()
