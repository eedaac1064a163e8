"""The sites that a host has heard from, and the sequences that each of them holds. None of this is stored."""

import itertools
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import MAX_NAME_LENGTH, Refused, TryAgain, is_measurement, is_name, require
from highball.sites.config import MAX_SITES
from highball.sites.ranges import ENDLESS, RangeSet
from highball.training.config.run_config import MAX_SEQUENCES_PER_UPDATE

NO_INVITE = ""  # Of a chained pipeline, whose machines each have their own.
_MAX_ID_LENGTH = 32
_REMEMBERED = 4 * MAX_SITES  # Departed sites whose ids or reasons are kept.
_MEASUREMENTS = [field.name for field in pb.SiteReport.DESCRIPTOR.fields if field.type == field.TYPE_FLOAT]


@dataclass(eq=False)
class Site:
    id: str
    name: str
    invite: str  # The hash of the token that it came with.
    report: pb.SiteReport
    heard_at: float
    held: RangeSet = field(default_factory=RangeSet)  # No two sites hold the same sequence.
    revoked: RangeSet = field(default_factory=RangeSet)
    lease_number: int = 0
    lease: RangeSet = field(default_factory=RangeSet)
    outcome: int = pb.Share.ACCEPTED  # Of its latest contribution,
    reason: str = ""  # and why.
    rejections: int = 0  # In a row.
    counted: int | None = None  # Of the sequences that it has trained on, those that the run's step includes.
    has_joined: bool = False  # It has been ready to train.

    @property
    def is_training(self) -> bool:
        return self.report.state == pb.SiteReport.TRAINING

    @property
    def is_rejected(self) -> bool:
        return self.outcome == pb.Share.REJECTED

    @property
    def sequences_per_second(self) -> float:
        """Zero until it has finished an update."""
        report = self.report
        return report.sequences / report.update_seconds if report.update_seconds else 0.0

    @property
    def state(self) -> str:
        if self.is_training:
            return "rejected" if self.is_rejected else "training"
        return "behind" if self.report.state == pb.SiteReport.BEHIND else "joining"


@dataclass(frozen=True)
class MembershipChange:
    event: str  # "join" or "leave".
    name: str
    reason: str
    sites: int  # That are in the run afterwards.


@dataclass(frozen=True)
class Departure:
    reason: str
    may_return: bool  # Its process may still be running.


def check_report(report: pb.SiteReport) -> None:
    require(0 < len(report.site) <= _MAX_ID_LENGTH and len(report.machine) <= _MAX_ID_LENGTH, "site id")
    require(is_name(report.name), "name")
    require(report.state in pb.SiteReport.State.values(), "state")
    require(report.sequences <= report.full_sequences <= MAX_SEQUENCES_PER_UPDATE, "batch size")
    require(is_measurement(*(getattr(report, name) for name in _MEASUREMENTS)), "measurement")
    require(not 0 < report.update_seconds < 1e-6, "time for an update")


def unused_name(wanted: str, taken: Container[str]) -> str:
    numbered = (f"{wanted[: MAX_NAME_LENGTH - 5]}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken)


class Members:
    def __init__(self) -> None:
        self.sites: dict[str, Site] = {}  # By id.
        self.gone: dict[str, Departure] = {}  # By name.
        self.changes: list[MembershipChange] = []  # Whoever reports them empties this.
        self._leased = RangeSet()  # All that the sites hold.
        self._ended_ids: deque[str] = deque(maxlen=_REMEMBERED)

    def hear(self, report: pb.SiteReport, invite: str, committed: RangeSet, now: float) -> Site:
        """Take in a checked report, which may be a site's first."""
        held = RangeSet.from_message(report.held)
        site = self.find(report.site, invite) if report.site in self.sites else self._admit(report, invite, now)
        if report.serial < site.report.serial:
            return site
        changed = site.report is report or (report.held, report.leases) != (site.report.held, site.report.leases)
        site.report = report
        site.heard_at = now
        if changed:
            self._hold(site, held | site.lease if report.leases < site.lease_number else held, committed)
        if site.is_training and not site.has_joined:
            site.has_joined = True
            self._note("join", site, "")
        return site

    def find(self, site_id: str, invite: str) -> Site:
        site = self.sites.get(site_id)
        if site is None:
            raise TryAgain("The host has not yet heard this site's report.")
        if site.invite != invite:
            raise Refused("that site joined with another invite.")
        return site

    def remove(self, site: Site, reason: str, may_return: bool = False) -> None:
        """Its sequences that are not committed become free."""
        del self.sites[site.id]
        self._leased -= site.held
        if not may_return:
            self._ended_ids.append(site.id)
        self.gone[site.name] = Departure(reason, may_return)
        if len(self.gone) > _REMEMBERED:
            del self.gone[next(iter(self.gone))]
        if site.has_joined:
            self._note("leave", site, reason)

    def lease(self, site: Site, number: int, count: int, committed: RangeSet) -> RangeSet:
        """Give a site the lowest free sequences. A repeated request gets the same answer."""
        if number < site.lease_number:
            raise TryAgain("A later lease has been granted.")
        if number > site.lease_number:
            site.lease_number = number
            site.lease = (RangeSet.of(0, ENDLESS) - committed - self._leased).first(count)
            self.add_held(site, site.lease)
        return site.lease

    def add_held(self, site: Site, ranges: RangeSet) -> None:
        site.held |= ranges
        self._leased |= ranges

    def _admit(self, report: pb.SiteReport, invite: str, now: float) -> Site:
        if report.site in self._ended_ids:
            raise Refused("this site has left, or another process has taken its place.")
        for old in list(self.sites.values()):
            if (old.name, old.report.machine, old.invite) == (report.name, report.machine, invite):
                self.remove(old, "it was started again")
        if len(self.sites) >= MAX_SITES:
            raise Refused(f"the run already has {MAX_SITES} sites, which is the limit.")
        name = unused_name(report.name, {site.name for site in self.sites.values()})
        self.gone.pop(name, None)
        self.sites[report.site] = Site(report.site, name, invite, report, now)
        return self.sites[report.site]

    def _hold(self, site: Site, claimed: RangeSet, committed: RangeSet) -> None:
        """A site that was away may claim sequences that have since gone to another, which keeps them."""
        others = self._leased - site.held
        site.held = claimed - others
        site.revoked = claimed & (others | committed)
        self._leased = others | site.held

    def _note(self, event: str, site: Site, reason: str) -> None:
        joined = sum(other.has_joined for other in self.sites.values())
        self.changes.append(MembershipChange(event, site.name, reason, joined))
