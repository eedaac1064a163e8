"""What the members of an elastic job do between updates. It all follows from the last vote, so they act alike."""

import logging
import time

from highball.comm.control.rendezvous import Rendezvous
from highball.comm.membership.commit import CommitProtocol, CommitResult
from highball.comm.membership.membership import Membership
from highball.comm.membership.messages import Quorum
from highball.common.text import some_of
from highball.common.timeline import span
from highball.data_parallel.outer.outer_sync import Replay, SteppingAlone
from highball.training.coordinator import Crew
from highball.training.elastic.channel import Sender
from highball.training.elastic.state_transfer import bulletin, start_serving
from highball.training.metrics.reporter import Reporter
from highball.training.requests import Requests
from highball.training.run import Run

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.1


class ElasticCrew(Crew):
    def __init__(
        self,
        run: Run,
        reporter: Reporter,
        requests: Requests,
        membership: Membership,
        rendezvous: Rendezvous,
        commits: CommitProtocol,
        sources: dict[int, int],
    ) -> None:
        self._duties: set[str] = set()
        super().__init__(run, reporter, requests)
        self._membership, self._voting, self._replica = membership, commits, membership.topology.replica
        self._rendezvous = rendezvous
        self._donors = sources  # By attempt to join.
        self._senders: dict[int, Sender] = {}
        self._replays: list[Replay] = []
        self._known: CommitResult | None = None
        self._saved_at = run.progress.step
        self._short = False
        self._ever_members: set[int] = set()
        membership.post(step=run.progress.step)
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
            self._short, was_short = len(verdict.quorum.members) < self._membership.config.least, self._short
            if self._short and not was_short:
                log.warning("Only %d of --min-replicas %d are here, so training waits.", *self._counts(verdict))
            # Exact replicas hold still for a newcomer: to replay an update would cost as much as the update.
            if not self._short and not (self._run.mode.exact and any(verdict.join_attempts)):
                return True
            self._run.saver.release_state()
            self._run.mode.settle()
            if self._voting.latest is verdict:
                self._pause()
        return False

    def updated(self) -> None:
        """What follows may wait for a sync, and that for a newcomer, who waits for this news."""
        self._membership.status.step = self._run.progress.step
        if self._run.progress.done:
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
            before = self._take_stock().quorum.token
            super().save_last()
            self._voting.barrier()
            if self._take_stock().quorum.token == before:
                break
        if absent := [str(r) for r in range(self._membership.topology.replicas) if r not in self._ever_members]:
            log.warning("These replicas never trained with this one: %s.", some_of(absent, 8))

    def _counts(self, verdict: CommitResult) -> tuple[int, int]:
        return len(verdict.quorum.members), self._membership.config.least

    def _pause(self) -> None:
        if self._short and self._saved_at != self._run.progress.step:
            self._saved_at = self._run.progress.step
            self.save()
        with span("waiting on sync"):
            time.sleep(_PAUSE_SECONDS)
        self._voting.barrier()

    def _take_stock(self) -> CommitResult:
        verdict, known = self._voting.latest, self._known
        assert verdict is not None
        self._known = verdict
        if known is None or verdict.quorum.token != known.quorum.token:
            self._duties = self._duties_in(verdict)
            self._reporter.assume(self._duties)
            self._report_changes(known.quorum if known else None, verdict.quorum)
        if verdict is not known:
            for replica in verdict.left_out:
                self._reporter.note("left_out", {"replica": replica})
        return verdict

    def _report_changes(self, before: Quorum | None, now: Quorum) -> None:
        step = self._run.progress.step
        self._ever_members.update(now.members)
        if before and set(before.members) == set(now.members):
            return
        for replica in sorted(set(before.members) - set(now.members)) if before else ():
            log.info("Replica %d left at step %d, because %s.", replica, step, now.dropped.get(replica, "it was lost"))
            self._reporter.note("leave", {"replica": replica, "replicas": len(now.members)})
        for replica in sorted(set(now.members) - set(before.members)) if before else ():
            log.info("Replica %d joined at step %d.", replica, step)
            self._reporter.note("join", {"replica": replica, "replicas": len(now.members)})
        members = {*now.members, self._replica}
        missing = [str(replica) for replica in range(self._membership.topology.replicas) if replica not in members]
        absence = f" Missing: {some_of(missing, 8)}, which can join at any time." if missing else ""
        log.info("Replicas in the run: %s.%s", ", ".join(map(str, sorted(members))), absence)

    def _duties_in(self, verdict: CommitResult) -> set[str]:
        """Of the ranks that share an output, the longest serving writes it. A disk is written by whole replicas."""
        quorum, topology = verdict.quorum, self._membership.topology
        if self._replica not in quorum.members:  # It has only just been admitted.
            return set()
        by_seniority = [rank for replica in quorum.members for rank in topology.ranks_of(replica)]
        seniors = [quorum.ranks[rank].info.outputs for rank in by_seniority[: by_seniority.index(topology.rank)]]
        own = self._membership.status.info.outputs
        duties = {kind for kind in own.keys() - {"disk"} if all(other.get(kind) != own[kind] for other in seniors)}

        def disks(replica: int) -> set[tuple[int, str | None]]:
            return set(enumerate(quorum.ranks[rank].info.outputs.get("disk") for rank in topology.ranks_of(replica)))

        if disks(self._replica).difference(*map(disks, quorum.members[: quorum.members.index(self._replica)])):
            duties.add("disk")
        return duties

    def _serve(self, verdict: CommitResult) -> None:
        members = verdict.quorum.members
        wanted = {attempt: replica for replica, attempt in enumerate(verdict.join_attempts) if attempt}
        self._donors = {
            attempt: donor for attempt, donor in self._donors.items() if attempt in wanted and donor in members
        }
        for attempt in self._senders.keys() - wanted.keys():
            self._senders.pop(attempt).close()
        served = list(self._senders.values())
        for attempt in wanted.keys() - self._donors.keys():
            self._donors[attempt] = members[-1 - wanted[attempt] % len(members)]
            if self._donors[attempt] == self._replica:
                self._senders[attempt] = start_serving(
                    self._run, self._membership, wanted[attempt], attempt, self._voting.has_stalled
                )
        self._tell(verdict, served)
        if list(self._senders) != self._membership.status.serving:
            self._membership.post(serving=list(self._senders))

    def _tell(self, verdict: CommitResult, served: list[Sender]) -> None:
        """Only those that were `served` before these syncs lack them."""
        for sender in self._senders.values():
            sender.put(bulletin(self._run, verdict, self._donors, self._replays if sender in served else []))
        self._replays.clear()
