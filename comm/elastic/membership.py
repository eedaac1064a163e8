"""A rank's place in an elastic job. A thread posts its status and answers roll calls, whatever training is doing."""

import contextlib
import copy
import dataclasses
import logging
import secrets
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

from highball.comm.addresses import own_address
from highball.comm.config import ElasticConfig, LayoutConfig, NetworkConfig
from highball.comm.elastic.board import Board
from highball.comm.elastic.roll import FINISHED, LEFT, LOADING, MEMBER, WAITING, Epoch, Roll, Status
from highball.comm.elastic.watch import Watch, knock
from highball.comm.secret import Secret
from highball.comm.store import NoStore
from highball.errors import HighballError, PeerError, UsageError
from highball.logs import ANY_RANK

log = logging.getLogger(__name__)
T = TypeVar("T")

_CALM_SECONDS, _BUSY_SECONDS = 0.4, 0.03
_KNOCK_SECONDS = 0.3
_GRACE_SECONDS = 3.0  # For replicas that were started together to be seen, so that none needs the state sent to it.


class Supervisor(NamedTuple):
    """What an elastic rank needs of whatever started it. Any thread may call these."""

    start_over: Callable[[str], NoReturn]  # In a new process, for this reason.
    quit: Callable[[], NoReturn]  # With success.
    admitted: Callable[[], None]


class Membership:
    """`changed` guards `status` and `epoch`, and is notified after every look at the store."""

    def __init__(
        self,
        layout: LayoutConfig,
        network: NetworkConfig,
        config: ElasticConfig,
        secret: Secret,
        supervisor: Supervisor,
    ) -> None:
        self.layout = layout
        self.rank = layout.rank or 0
        self.config = config
        self.secret = secret
        self.timeout, self.start_over, self._quit = network.timeout, supervisor.start_over, supervisor.quit
        host, port, self.address, _ = own_address(network)
        self._watch = Watch(self.address, layout.ranks, config.heartbeat_timeout)
        self.board = Board(host, port, network.job_id, secret, layout.ranks, config.heartbeat_timeout)
        self.status = Status(secrets.token_hex(4), self._watch.door)
        self.changed = threading.Condition()
        self.epoch: Epoch | None = None  # The last one that this rank is a member of.
        self.founding: Epoch | None = None  # Its first, if it did not have to join.
        self.posted: Epoch | None = None  # The store's.
        self.roll = Roll({}, (), (), layout.data_group_size, layout.width)
        self.run_has_ended = False  # It stays true, since the store may end with the run.
        self.siblings: dict[int, str] = {}  # The other ranks of this replica, once they have found each other.
        self.settings: dict[str, Any] = {}
        self.on_epoch: Callable[[Epoch], None] = lambda epoch: None
        self.on_call: Callable[[], None] = lambda: None
        self.waiting_since: float | None = None  # For a transaction.
        self._failure: HighballError | None = None
        self._wake, self._closed = threading.Event(), False
        self._started = self._heard = time.monotonic()
        self._known_live: set[str] = set()
        self._outlived: str | None = None  # The epoch that a job of another layout left in the store.
        self._suspicious = self._slept = False
        self._thread = threading.Thread(target=self._run, name="membership", daemon=True)
        self._thread.start()

    def post(self, **fields: Any) -> None:
        with self.changed:
            vars(self.status).update(fields)
        self._wake.set()

    def pin(self, notice: Any) -> None:
        self.status.notice = notice

    def notices(self) -> list[Any]:
        return [status.notice for status in self.roll.statuses.values()]

    def wait_for(self, found: Callable[[], T | None], what: str, seconds: float | None = None) -> T:
        deadline = time.monotonic() + (seconds or float("inf"))
        with self.changed:
            while not (result := found()):
                if self._failure:
                    raise self._failure
                if time.monotonic() > deadline:
                    raise HighballError(f"Waited {seconds:g} s (--timeout) for {what}.")
                self.changed.wait(_CALM_SECONDS)
            return result

    @property
    def in_touch(self) -> bool:
        """A rank that is cut off from the store must hold, since the others may have gone on without it."""
        return self.board.refused or time.monotonic() - self._heard < self.config.heartbeat_timeout

    def call_roll(self, epoch: Epoch, overdue: bool = False, suspicious: bool = False) -> None:
        with self.changed:
            if epoch is self.epoch and not self.status.calling:
                self._suspicious |= suspicious
                self.post(calling=True, overdue=overdue)
                self.on_call()

    def close(self, finished: bool) -> None:
        """This process may serve the store, so it lets the others hear the news first."""
        self.post(role=FINISHED if finished else LEFT)
        beat = self.status.beat

        def heard() -> bool:
            stay = finished and any(self.roll.statuses[rank].role not in (FINISHED, LEFT) for rank in self.roll.alive)
            return self.status.beat > beat + 1 and not stay

        with contextlib.suppress(HighballError):
            self.wait_for(lambda: self._closed or not self.board.client or heard(), "", _GRACE_SECONDS)
        self._closed = True

    def _run(self) -> None:
        while not self._closed:
            try:
                self._look()
            except (PeerError, NoStore) as error:
                self._without_store(error)
            except UsageError as error:
                self._failure = error
                self.board.disconnect()
                self._closed = not self.epoch
            except Exception as error:  # Without this thread, the rank would hang.
                self.start_over(f"The membership thread failed:\n{''.join(traceback.format_exception(error))}")
            with self.changed:
                self.changed.notify_all()
            calm = self.status.role == MEMBER and not self.status.calling and self.board.client
            before = time.monotonic()
            self._wake.wait(_CALM_SECONDS if calm else _BUSY_SECONDS * (1 if self.status.role != LOADING else 3))
            self._wake.clear()
            self._slept |= time.monotonic() - before > self.config.heartbeat_timeout

    def _without_store(self, error: HighballError) -> None:
        if self.board.client:
            log.info("Lost the store on %s. Looking for it again.", self.board.where)
        self.board.disconnect()
        if time.monotonic() - self._heard > self.timeout:
            self._failure = HighballError(
                f"{error}. Waited {self.timeout:g} s (--timeout). Start `highball store`, or a rank, on that machine."
            )

    def _look(self) -> None:
        if self.board.client is None:
            self.board.connect()
            self._watch.restart_clocks()
            if not self.status.beat:
                self._refuse_twin()
            if self.settings:
                self.board.put(f"settings/{self.status.about['settings']}", self.settings)
        with self.changed:
            self.status.beat += 1
            status = copy.deepcopy(self.status)
        statuses, posted = self.board.exchange(self.rank, status)
        if posted and posted.shape != self.roll.shape:
            self._refuse_other_layout(posted)
            posted = dataclasses.replace(posted, members=[], ranks={})  # That job is over, and its number counts on.
        statuses = {**self.roll.statuses, **statuses}  # A new store has not heard from the dead.
        self._heard, self._failure = time.monotonic(), None
        self._watch.observe(statuses)
        self._knock(statuses)
        roll = Roll(statuses, *self._watch.verdicts(statuses), self.layout.data_group_size, self.layout.width)
        if posted and roll.present(posted) and roll.alive:
            self._known_live |= {posted.offer["run"] for rank in roll.alive if posted.has(rank, statuses[rank].id)}
        with self.changed:
            self.roll, self.posted = roll, posted
            if posted and posted.offer["run"] in self._known_live:
                self.run_has_ended |= roll.finished(posted) or roll.ending(posted)
        if status.role in (LEFT, FINISHED):
            return
        for rank, id in self.siblings.items():
            if rank in statuses and (
                statuses[rank].id != id or (rank in roll.dead and statuses[rank].role not in (LEFT, FINISHED))
            ):
                self.start_over(f"Rank {rank}, of the same replica, is gone.")
        if self.epoch and not self._slept and (posted is None or posted.number < self.epoch.number):
            self.board.propose(self.epoch)  # The store is new. A rank that was frozen may be out of date, and must not.
        elif posted and posted.has(self.rank, status.id) and posted.number >= status.epoch:
            self._slept = False
            self._as_member(posted, roll)
        elif self.epoch and self.run_has_ended:
            log.info("The other replicas have finished the run.", extra=ANY_RANK)
            self._quit()
        elif self.epoch:
            self.start_over("This replica was dropped, as the others did not hear from it in time.")
        elif self.board.client and status.role == WAITING:
            self.board.client.check_secret()
            if self._may_found(posted, roll):
                self.board.propose(roll.founding(posted))

    def _refuse_twin(self) -> None:
        """A frozen process gives up its rank: if it wakes, it finds that taken, and ends."""
        if twin := self._beating([self.rank]).get(self.rank):
            raise UsageError(
                f"The job on {self.board.where} already has a rank {self.rank}, on {twin['door'][0]}. "
                "Give each process its own --rank, and each job its own --job-id or port."
            )

    def _refuse_other_layout(self, posted: Epoch) -> None:
        """Its ranks would be read as other replicas' than they are, and all count as gone."""
        if posted.token == self._outlived:
            return
        beating = self._beating([int(rank) for rank in posted.ranks])
        if any(posted.has(rank, status["id"]) for rank, status in beating.items()):
            theirs, own = (f"{replicas} × {width}" for replicas, width in (posted.shape, self.roll.shape))
            raise UsageError(
                f"The job on {self.board.where} has {theirs} ranks, but rank {self.rank} expects {own}. Give it that "
                "job's --data-group-size, --pipeline-group-size and --tensor-group-size, or its own --job-id."
            )
        self._outlived = posted.token

    def _beating(self, ranks: list[int]) -> dict[int, Any]:
        """The statuses of those that post again within a few beats."""
        before = {rank: self.board.get(f"rank/{rank}") for rank in ranks}
        before = {rank: status for rank, status in before.items() if status and status["role"] not in (LEFT, FINISHED)}
        answers = knock({rank: status["door"] for rank, status in before.items()}, 1)
        before = {rank: status for rank, status in before.items() if answers[rank] is not False}
        if before:
            time.sleep(3 * _CALM_SECONDS)
        return {rank: status for rank, status in before.items() if self.board.get(f"rank/{rank}") != status}

    def _as_member(self, posted: Epoch, roll: Roll) -> None:
        with self.changed:
            if self.epoch is None or posted.token != self.epoch.token:
                self.on_call()
                self.founding = posted if self.status.role == WAITING else self.founding
                self.epoch, self._suspicious = posted, False
                self.post(role=MEMBER, epoch=posted.number, calling=False, overdue=False, unreachable=[], offer={})
                self.post(committed=posted.committed, wants=posted.wants)
                self._watch.forget_misses()
                self.on_epoch(posted)
                return
        if roll.needs_call(self.epoch) or self.status.unreachable:
            self.call_roll(self.epoch)
        if self.status.calling and (successor := roll.successor(self.epoch)):
            self.board.propose(successor)
            self._wake.set()

    def _knock(self, statuses: dict[int, Status]) -> None:
        """Only where there is cause: a calm job opens no connection."""
        status = self.status
        waited = time.monotonic() - (self.waiting_since or float("inf"))
        doubted = set(self._watch.quiet(statuses, 0.05 if status.calling else 2 * _CALM_SECONDS))
        members = [int(rank) for rank in self.epoch.ranks] if self.epoch else []
        timeout = self.config.heartbeat_timeout
        # A member whose heart beats at the store may still be out of this rank's reach.
        beating = statuses.keys() - self._watch.quiet(statuses, 3 * _CALM_SECONDS)
        tried = beating.intersection(members if waited > timeout / 4 or self._suspicious else ())
        doors = {rank: statuses[rank].door for rank in (doubted | tried) - {self.rank}}
        self._watch.check_doors({rank: door for rank, door in doors.items() if rank not in tried}, _KNOCK_SECONDS)
        self._watch.check_doors({rank: door for rank, door in doors.items() if rank in tried}, min(1.5, timeout / 4))
        if (waited > timeout or self._suspicious) and (unreachable := self._watch.unreachable(tried)):
            if not status.unreachable:
                log.warning("Rank %d cannot reach rank %d.", self.rank, unreachable[0], extra=ANY_RANK)
            self.post(unreachable=unreachable)

    def _may_found(self, posted: Epoch | None, roll: Roll) -> bool:
        waiting, waited = roll.in_role(WAITING), time.monotonic() - self._started
        if roll.present(posted) or self.run_has_ended or self.layout.replica not in waiting:
            return False
        if len({roll.first(replica).about["settings"] for replica in waiting}) > 1:
            return False  # Those that differ will say so, and go.
        undecided = [rank for rank in roll.statuses if rank not in roll.dead and rank // roll.width not in waiting]
        expected = [rank for rank in undecided if roll.statuses[rank].role not in (LEFT, FINISHED)]
        patient = waited < _GRACE_SECONDS or (expected and waited < self.timeout)
        return len(waiting) == roll.replicas or (len(waiting) >= self.config.least and not patient)
