"""What differs between a run in lockstep and an asynchronous one. `HostProtocol` leaves these decisions to a policy."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from highball.comm.rpc import sites_pb2 as pb
from highball.sites.host.leases import Lease, Leases
from highball.sites.host.ledger import Ledger, has_fixed_work
from highball.sites.host.link_choice import LinkChoice
from highball.sites.host.members import Members, Site
from highball.sites.host.names import Names
from highball.sites.host.progress import Progress
from highball.sites.host.rules import Rules


@dataclass
class OpenSync:
    """What has arrived for one turn."""

    shares: dict[str, pb.Share] = field(default_factory=dict)  # By site id.
    arrived_at: dict[str, float] = field(default_factory=dict)
    ids_by_name: dict[str, str] = field(default_factory=dict)
    due_at: float = math.inf
    quorum_at: float | None = None
    is_closed: bool = False


class HostState:
    """All that the host knows of its run. Only the ledger outlives the process."""

    def __init__(self, rules: Rules, ledger: Ledger, choice: LinkChoice, now: float) -> None:
        self.rules = rules
        self.ledger = ledger
        self.choice = choice
        self.members = Members(Names(ledger))
        self.progress = Progress(rules, ledger, self.members)
        self.leases = Leases(rules, ledger, self.members, self.progress)
        self.syncs: dict[int, OpenSync] = {}  # By fragment.
        self.active: list[Site] = []  # The sites that are training, and have just been heard from.
        self.step_seconds = 0.0  # That an update of the fastest site takes.
        self.is_plan_void = False  # The rules have changed since the last plan, even if only back and forth.
        # After a restart, the sites that were in the run hold sequences that this process does not know of.
        self.awaited_names = ledger.recent_names
        self._awaited_until = now + rules.silence_seconds

    @property
    def is_planned(self) -> bool:
        return self.ledger.plan.digest == self.rules.plan_digest and not self.is_plan_void

    @property
    def report_seconds(self) -> float:
        return self.members.report_seconds

    @property
    def ready(self) -> list[Site]:
        """The sites that count toward --min-sites."""
        return [site for site in self.members.sites.values() if site.has_joined and not site.is_leaving]

    def change_rules(self, rules: Rules) -> None:
        """If they call for a new plan, what has arrived for the current turns is sent again for the new ones."""
        is_replanned = rules.plan_digest != self.rules.plan_digest
        self.rules = self.leases.rules = self.progress.rules = rules
        self.choice.shares_batch = has_fixed_work(rules.length)
        if is_replanned:
            self.is_plan_void = True
            self.syncs.clear()
            self.progress.count_anew()

    def is_awaiting(self, now: float) -> bool:
        """Whether the host has just restarted, and sites that were in the run may yet report."""
        return bool(self.awaited_names) and now < self._awaited_until


class Policy(ABC):
    """The entries that a policy returns lack their number and their place in the log's history."""

    has_stale_contributions: bool  # Whether sites train on while their results travel, for as long as that takes.

    def __init__(self, state: HostState) -> None:
        self._state = state

    @property
    @abstractmethod
    def position(self) -> float:
        """How far the run has come, in steps."""

    @abstractmethod
    def steps_of(self, entry: pb.Entry) -> tuple[int, int]:
        """Return the first and the last step of the schedule at which an entry's work can have been trained."""

    @abstractmethod
    def hear(self, site: Site, new_updates: int) -> None:
        """Act on a site's report. It has begun this many updates since its last."""

    @abstractmethod
    def direct(self, directive: pb.Directive, site: Site | None) -> None:
        """Add what to train on, and when to sync. Without a `site`, add only what all are told alike."""

    @abstractmethod
    def lease(self, site: Site, request: pb.LeaseRequest, now: float) -> Lease: ...

    @abstractmethod
    def receive(self, site: Site, turn: pb.Turn, share: pb.Share) -> None:
        """Act on a contribution that has arrived whole."""

    @abstractmethod
    def review(self, is_paused: bool, now: float) -> None:
        """Act on the passing of time."""

    @abstractmethod
    def is_due(self, turn: pb.Turn) -> bool:
        """Whether the sites have reached a turn, so that its sync comes about without any more training."""

    @abstractmethod
    def shortage(self, now: float) -> str:
        """Say which sites the run is waiting for, if it must."""

    @abstractmethod
    def plan(self, now: float) -> pb.Entry | None:
        """Return an entry that sets all turns anew, if one is called for."""

    @abstractmethod
    def close(self, turn: pb.Turn, sync: OpenSync, now: float) -> pb.Entry | None:
        """If a sync may close, weigh its shares, and return an entry with the clock and the fragment's next turn."""
