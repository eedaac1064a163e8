"""A rank's place in an elastic job.

One thread posts the rank's status, reads everyone else's, and takes part in choosing the next quorum, whatever the
training thread is doing. The store is needed only to change the quorum: while it is out of reach, members that can
still reach each other go on training.
"""

import contextlib
import copy
import dataclasses
import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from highball.comm.config import ElasticConfig, NetworkConfig
from highball.comm.control.addresses import Location, Route
from highball.comm.control.liveness import FailureDetector, Listener, Probe
from highball.comm.control.secret import Secret
from highball.comm.control.topology import Topology
from highball.comm.membership.admission import check_admissible
from highball.comm.membership.connectivity import Prober
from highball.comm.membership.messages import Quorum, Refusal, Role, Status
from highball.comm.membership.precedence import Precedence
from highball.comm.membership.status_store import StatusStore
from highball.comm.membership.view import MembershipView
from highball.common.background import Task
from highball.common.errors import NetworkError, PeerError, RunHasEnded
from highball.common.logs import ANY_RANK
from highball.common.retry import WaitNotice, backoff_seconds
from highball.common.state_lock import STATE_LOCK

log = logging.getLogger(__name__)
T = TypeVar("T")

_CALM_SECONDS = 0.4  # Between the heartbeats of a member in a healthy quorum.
_BUSY_SECONDS = 0.03  # Between those of a rank that others may be waiting for.
_RECONNECT_SECONDS = 2.0  # The longest pause between attempts to reach the store.
_GRACE_SECONDS = 3.0  # For replicas that were started together to appear, so that none needs the state sent to it.
_NOTICE_SECONDS = 10.0


class Membership:
    """Keeps `view` and `quorum` up to date. `changed` guards them and `status`, and is notified after each heartbeat.

    If the rank must start again, as when it is dropped, the thread raises PeerError to the failure handler.
    """

    def __init__(
        self, topology: Topology, route: Route, network: NetworkConfig, config: ElasticConfig, secret: Secret
    ) -> None:
        self.topology = topology
        self.address = route.own_address
        self.config = config
        self.timeout = network.timeout
        self.requested_backend = network.dp_backend
        self.secret = secret
        self.store = StatusStore(
            route.host, route.port, network.job_id, secret, topology.world_size, config.heartbeat_timeout
        )
        self.changed = threading.Condition()
        self.status = Status(secrets.token_hex(4), Listener(self.address).endpoint, location=Location.of(self.address))
        self.view = MembershipView(topology, {}, (), ())
        self.quorum: Quorum | None = None  # The last one that this rank is a member of.
        self.first_quorum: Quorum | None = None  # Set if this rank started the run, and did not join it.
        self.posted: Quorum | None = None  # The store's.
        self.run_has_ended = False  # It stays true, since the store may end with the run.
        self.transaction_started: float | None = None  # Of the transaction that this rank is waiting for.
        self.connected_since = time.monotonic()
        self._route = route
        self._detector = FailureDetector(topology.world_size, config.heartbeat_timeout)
        self._wake = threading.Event()
        self._prober = Prober(self._detector, config.heartbeat_timeout, self._wake.set)
        self._on_quorum: Callable[[Quorum], object] = lambda quorum: None
        self._on_reconfiguration: Callable[[], None] = lambda: None
        self._siblings: dict[int, str] = {}
        self.settings: dict[str, Any] = {}
        self._lead_allowed = 0
        self._may_have_survivors = False
        self._last_heard = time.monotonic()
        self._trouble_since: float | None = None
        self._last_refusal: Refusal | None = None
        self._closed = False

    def start(self) -> None:
        Task("membership", self._run)

    def subscribe(self, on_quorum: Callable[[Quorum], object], on_reconfiguration: Callable[[], None]) -> None:
        """Have these called, under `changed`, when this rank enters a quorum and when it stops committing in one."""
        self._on_quorum = on_quorum
        self._on_reconfiguration = on_reconfiguration

    def watch_siblings(self, process_ids: dict[int, str]) -> None:
        """From now on, start again if one of these ranks of the same replica is gone."""
        self._siblings = process_ids

    def describe_run(self, settings: dict[str, Any], lead_allowed: int, may_have_survivors: bool) -> None:
        """Give what is known once the model and the data are loaded.

        `lead_allowed` is the number of steps by which one replica can be ahead of another in a healthy run.
        `may_have_survivors` says that the run has trained before, so others may still be looking for the store.
        """
        self.settings = settings
        self._lead_allowed = lead_allowed
        self._may_have_survivors = may_have_survivors
        with contextlib.suppress(NetworkError):  # They are posted again with each new connection.
            self._post_settings()

    def settings_of(self, replica: int) -> dict[str, Any] | None:
        with contextlib.suppress(NetworkError):
            return self.store.get(dict, f"settings/{self.view.first_status(replica).info.settings}")
        return None

    def post(self, **fields: Any) -> None:
        """Change fields of this rank's status, and send it at once."""
        with self.changed:
            vars(self.status).update(fields)
        self._wake.set()

    def share_totals(self, totals: dict[str, float]) -> None:
        self.status.throughput = totals

    def shared_totals(self) -> list[Any]:
        return [status.throughput for status in self.view.statuses.values()]

    @property
    def precedence(self) -> Precedence:
        return Precedence(self.status, self.view, self._lead_allowed)

    @property
    def seconds_without_store(self) -> float:
        return time.monotonic() - self._last_heard

    def wait_for(self, found: Callable[[], T | None], what: str | None) -> T:
        """Wait, for as long as it takes, until `found` returns something. A long wait is announced as for `what`."""
        notice = WaitNotice(_NOTICE_SECONDS)
        with STATE_LOCK.released(), self.changed:
            while not (result := found()):
                if what and self.store.connected:  # Otherwise the membership thread says what is wrong.
                    notice.show(f"Waiting for {what}.")
                self.changed.wait(_CALM_SECONDS)
            return result

    def wait_for_heartbeat(self) -> None:
        beat = self.status.beat
        self.wait_for(lambda: self.status.beat > beat, None)

    def request_reconfiguration(self, quorum: Quorum, overdue: bool = False) -> None:
        """Stop committing in this quorum, and ask for the next."""
        with self.changed:
            if quorum is self.quorum and not self.status.reconfiguring:
                self._trouble_since = self._trouble_since or time.monotonic()
                self.post(reconfiguring=True, overdue=overdue, probing=True)
                self._on_reconfiguration()

    def has_ended_before(self) -> bool:
        """Whether a run with this rank's settings has finished at this store."""
        with contextlib.suppress(NetworkError):
            return bool(self.store.get(bool, f"ended/{self.status.info.settings}"))
        return False

    def close(self, finished: bool = False, refusal: str | None = None) -> None:
        """Leave the job. This process may serve the store, so it lets the others hear the news first."""
        with contextlib.suppress(NetworkError):
            if finished:
                self.store.put(f"ended/{self.status.info.settings}", True)
            if refusal:
                self.store.post_refusal(Refusal(self.status.process_id, self.topology.rank, refusal[:2000]))
        self.post(role=Role.FINISHED if finished else Role.LEFT)
        beat = self.status.beat

        def others_have_heard() -> bool:
            roles = {self.view.statuses[rank].role for rank in self.view.alive}
            others_remain = finished and not roles <= {Role.FINISHED, Role.LEFT}
            return self._closed or not self.store.connected or (self.status.beat > beat + 1 and not others_remain)

        with self.changed:
            self.changed.wait_for(others_have_heard, _GRACE_SECONDS)
        self._closed = True

    def _run(self) -> None:
        failures = 0
        notice = WaitNotice(0)
        try:
            while not self._closed:
                try:
                    self._beat()
                    if failures and self.quorum:
                        log.info("The store on %s answers again.", self.store.where, extra=ANY_RANK)
                    failures = 0
                except NetworkError as error:
                    self.store.disconnect()
                    if not failures:
                        notice = WaitNotice(0 if self.status.beat else _GRACE_SECONDS)
                    notice.show(f"{error} Waiting for it: no replica can join or be dropped until it is back.")
                    failures += 1
                with self.changed:
                    self.changed.notify_all()
                if failures:
                    time.sleep(backoff_seconds(failures, _RECONNECT_SECONDS))
                else:
                    self._wake.wait(self._seconds_to_next_beat())
                    self._wake.clear()
        finally:
            self._closed = True

    def _seconds_to_next_beat(self) -> float:
        if self.status.role == Role.MEMBER and not self.status.reconfiguring:
            return _CALM_SECONDS
        return 3 * _BUSY_SECONDS if self.status.role in (Role.LOADING, Role.PROBING) else _BUSY_SECONDS

    def _beat(self) -> None:
        if not self.store.connected:
            self._connect()
        with self.changed:
            self.status.beat += 1
            status = copy.deepcopy(self.status)
        statuses, posted, refusal = self.store.exchange(self.topology.rank, status)
        self._last_heard = time.monotonic()
        if posted and posted.shape != self.view.shape:  # A job of another layout, which has ended, left it there.
            posted = dataclasses.replace(posted, members=[], ranks={}, dropped={})
        self._update_view(statuses, posted)
        self._report(refusal)
        if status.role in (Role.LEFT, Role.FINISHED):
            return
        self._check_siblings()
        if posted and posted.has(self.topology.rank, status.process_id) and self._is_current(posted):
            self._act_as_member(posted)
        elif self.quorum:
            self._act_as_outsider(self.quorum, posted)
        elif status.role == Role.WAITING:
            self.store.check_secret()
            if self._may_start_run(posted):
                self.store.propose(self.view.first_quorum(posted))

    def _connect(self) -> None:
        if self._route.has_changed():
            raise PeerError(f"This machine's address is no longer {self.address}.")
        self.store.connect(is_member=self.quorum is not None)
        self.connected_since = time.monotonic()
        self._detector.restart_clocks()
        if not self.status.beat:
            check_admissible(self.store, self.topology)
        self._post_settings()

    def _post_settings(self) -> None:
        if self.settings:
            self.store.put(f"settings/{self.status.info.settings}", self.settings)

    def _update_view(self, fresh: dict[int, Status], posted: Quorum | None) -> None:
        known = self.view.statuses
        statuses = {**known, **fresh}  # A new store has not heard from the dead.
        self._detector.observe({rank: (status.process_id, status.beat) for rank, status in statuses.items()})
        for rank in known:
            if known[rank].process_id != statuses[rank].process_id:
                self._detector.forget_probes(rank)
        self._prober.collect(statuses)
        dead = self._detector.dead() | self._crashed_members()
        view = MembershipView(self.topology, statuses, self._detector.alive() - dead, dead)
        with self.changed:
            was_present = self.view.live(self.posted) or self.quorum
            self.view = view
            self.posted = posted
            if posted and was_present and self.precedence.has_same_settings(posted):
                self.run_has_ended |= view.has_finished(posted) or view.is_ending(posted)
            self._update_connectivity()

    def _crashed_members(self) -> set[int]:
        """Ranks that count as dead before their silence confirms it, which makes recovery from a crash quick.

        That is so only while a single replica refuses connections. If several do, the fault may be this rank's own.
        """
        if not (self.quorum and self.status.reconfiguring):
            return set()
        refusing = {rank for rank in self.quorum.ranks if self._detector.refuses(rank)}
        if len({self.topology.replica_of(rank) for rank in refusing}) != 1:
            return set()
        return {rank for rank in refusing if self._detector.silence(rank) > 4 * _BUSY_SECONDS}

    def _update_connectivity(self) -> None:
        """Start the next round of probes if there is a reason for one, and post what the last one found."""
        view, status, now = self.view, self.status, time.monotonic()
        others = {rank for rank in view.statuses if rank != self.topology.rank and rank not in view.dead}
        members = others & self.quorum.ranks.keys() if self.quorum else set()
        joining = {rank for rank in others if self.quorum and view.statuses[rank].role == Role.PROBING}
        quiet = {rank for rank in others if self._detector.silence(rank) > 2 * _CALM_SECONDS}
        quiet = {rank for rank in quiet if view.statuses[rank].role not in (Role.LEFT, Role.FINISHED)}
        waited = now - (self.transaction_started or now)
        failing = self._prober.failing(members)
        if status.reconfiguring or failing or waited > self.config.heartbeat_timeout / 4:
            self._trouble_since = self._trouble_since or now
        else:
            self._trouble_since = None
        probed = self._trouble_since is not None and self._prober.last_round_started >= self._trouble_since
        if self._trouble_since or quiet or joining:
            # Members are always probed together, so that one refusal can be told from many.
            targets = quiet | joining | (members if self._trouble_since or quiet & members else set())
            self._prober.start_round(view.statuses, targets, urgent=status.reconfiguring and not probed)
        beating = [rank for rank in failing if self._detector.silence(rank) < 3 * _CALM_SECONDS]
        status.unreachable = self._prober.unreachable(beating)
        status.probing = status.reconfiguring and (not probed or len(status.unreachable) < len(failing))
        joining_ids = {view.statuses[rank].process_id for rank in joining}
        status.reached = {
            process_id: outcome is Probe.ACCEPTED
            for process_id, outcome in self._prober.outcomes.items()
            if process_id in joining_ids
        }

    def _report(self, refusal: Refusal | None) -> None:
        is_news = refusal != self._last_refusal and self.status.beat > 1
        self._last_refusal = refusal
        if refusal and is_news and refusal.process_id != self.status.process_id:
            log.warning("Rank %d was refused: %s", refusal.rank, refusal.reason)

    def _check_siblings(self) -> None:
        for rank, process_id in self._siblings.items():
            status = self.view.statuses.get(rank)
            if status is None or status.role in (Role.LEFT, Role.FINISHED):
                continue
            if status.process_id != process_id:
                raise PeerError(f"Rank {rank}, of the same replica, was started again.")

    def _is_current(self, posted: Quorum) -> bool:
        return self.quorum is None or posted.number >= self.quorum.number

    def _act_as_member(self, posted: Quorum) -> None:
        if self.quorum is None or posted.token != self.quorum.token:
            self._enter(posted)
            return
        if self.view.needs_reconfiguration(self.quorum) or self.status.unreachable:
            self.request_reconfiguration(self.quorum)
        if self.status.reconfiguring and (successor := self.view.next_quorum(self.quorum)):
            self.store.propose(successor)
            self._wake.set()

    def _enter(self, quorum: Quorum) -> None:
        with self.changed:
            self._on_reconfiguration()
            if self.status.role == Role.WAITING:
                self.first_quorum = quorum
            self.quorum = quorum
            self._trouble_since = None
            self.post(
                role=Role.MEMBER,
                quorum=quorum.token,
                committed=quorum.committed,
                join_attempts=quorum.join_attempts,
                reconfiguring=False,
                overdue=False,
                probing=False,
                unreachable=[],
                starting_point=None,
            )
            self._on_quorum(quorum)

    def _act_as_outsider(self, own: Quorum, posted: Quorum | None) -> None:
        """The store does not hold this member's quorum. Either the store is new, or this replica was dropped."""
        if self.run_has_ended or self.has_ended_before():
            raise RunHasEnded
        if self.view.present(posted) and not self.view.live(posted):
            return  # It is not known yet whether they are alive.
        if posted is None or not self.view.present(posted) or self.precedence.prefers(own, posted):
            self.store.propose(own)
            return
        reason = posted.dropped.get(self.topology.replica, "the others have gone on without it")
        raise PeerError(f"This replica was dropped, because {reason}.")

    def _may_start_run(self, posted: Quorum | None) -> bool:
        if self.run_has_ended:
            return False
        waited = time.monotonic() - self.connected_since
        least_wait = 0.0
        if posted is None and self._may_have_survivors:  # They may be waiting for an answer from the lost store.
            least_wait = self.config.heartbeat_timeout + 3 * _RECONNECT_SECONDS
        grace = max(least_wait, _GRACE_SECONDS)
        timeout = max(least_wait, self.timeout)
        return self.precedence.may_start_run(posted, self.config.least, waited, grace, timeout)
