"""Which site trains on which of the host's sequences. Leases are not stored: the sites' reports say what they hold.

The lowest free sequences go first, so lost work is trained again at once, and an epoch is leased out whole before the
next begins. A site holds at most its share of what is left of the epoch. If it has more, as when it was alone before a
friend came, the rest is *revoked*, and becomes free once the site reports that it has given that up.

A site claims a sequence until every fragment has synced it. When the site goes, those sequences are leased again, so
the fragments that had them see them twice. Their tokens count once. The work of a site that may yet bring it is leased
last: for six times --heartbeat-timeout if it is silent, and for as long as it is rejected, keeps missing syncs or makes
no progress. A site's own sequences are numbered too, in a block of their own, and the host learns only those numbers.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import TryAgain
from highball.sites.host.ledger import Ledger
from highball.sites.host.members import Members, Site
from highball.sites.host.progress import Progress
from highball.sites.host.rules import Rules
from highball.sites.ranges import HOST_DATA, RangeSet


class Lease(NamedTuple):
    sequences: RangeSet
    is_all: bool = False  # The site has no more to wait for, so it may take a short batch.


@dataclass
class _Pool:
    """What is left of the needed sequences. Working that out takes a look at every site, so it is kept up to date."""

    needed: RangeSet
    removals: int  # Of sites from the run, when it was made.
    free: RangeSet  # No site holds these. A doubtful site's work may never arrive, so others may train on that too.
    untrained: RangeSet  # No sound site has begun to train on these.


class Leases:
    def __init__(self, rules: Rules, ledger: Ledger, members: Members, progress: Progress) -> None:
        self.rules = rules
        self._ledger = ledger
        self._members = members
        self._progress = progress
        self._pool: _Pool | None = None
        self._doubtful: set[Site] = set()
        self._ever_held = RangeSet()  # By any site, since this host started.
        self._recalled_at = -math.inf
        self._is_recall_coming = False

    def review(self) -> None:
        """Take over which sites are doubtful."""
        doubtful = {site for site in self._members.sites.values() if site.is_doubtful}
        if doubtful != self._doubtful:
            self._doubtful = doubtful
            self._pool = None

    def hear(self, site: Site) -> None:
        """Take over what the site's latest report says that it holds."""
        report = site.report
        known = site.held
        claimed = _claimed_by(site)
        trained = site.trained
        site.on_the_way = {number: lease for number, lease in site.on_the_way.items() if number > report.leases}
        site.unused = RangeSet(list(report.unused))
        site.trained = RangeSet(list(report.trained))
        site.revoked &= site.in_hand
        if (site.held - known) & self._ever_held:
            self._settle_claims(site)
        if self._pool and ((claimed - _claimed_by(site)) | (trained - site.trained)) & self._pool.needed:
            self._pool = None  # The site has given these up, but another may hold them too.
        self._take_from_pool(site)

    def revoked_from(self, site: Site) -> RangeSet:
        kept = site.unused & self._progress.wanted()
        if self.rules.stop_at is not None:  # It may have leased more than the run now has left.
            kept = kept.first(int(self._progress.most_to_lease(site)))
        return site.revoked | (site.unused - kept)

    def grant(self, site: Site, request: pb.LeaseRequest, now: float) -> Lease:
        """A repeated request gets the same sequences."""
        if request.number in site.on_the_way:
            return Lease(site.on_the_way[request.number])
        if request.number <= site.lease_number:
            raise TryAgain("A later lease has been granted.")
        lease = self._choose(site, request, now)
        site.lease_number = request.number
        site.on_the_way[request.number] = lease.sequences
        self._take_from_pool(site)
        return lease

    def has_any_for(self, site: Site) -> bool:
        return self._progress.most_to_lease(site) > site.in_hand.size and bool(self._free_for(site))

    def _choose(self, site: Site, request: pb.LeaseRequest, now: float) -> Lease:
        room = self._progress.most_to_lease(site) - site.in_hand.size
        if room <= 0:
            return Lease(RangeSet(), is_all=True)
        free = self._free_for(site)
        untrained = self._wanted_among(self._current_pool().untrained)
        if not untrained:
            return Lease(RangeSet(), is_all=not self._progress.held_back)
        epoch = untrained & RangeSet.of(0, self.rules.epochs.end_of(untrained.start))
        if not free & epoch and self._recall_for(site, epoch, now):
            return Lease(RangeSet())
        shared = epoch if free & epoch else untrained
        fair = self._fair_share(site, shared) - (site.in_hand & shared).size
        count = int(min(request.count, room, max(request.needed, fair)))
        candidates = free & shared
        sequences = ((candidates - self._reserved(now)) or candidates).first(count)
        return Lease(sequences, is_all=sequences.size >= min(room, free.size + self._progress.held_back))

    def _recall_for(self, site: Site, epoch: RangeSet, now: float) -> bool:
        """Revoke what others hold beyond their shares, if this site is short. Returns whether any is to come."""
        if 2 * (site.in_hand & epoch).size >= self._fair_share(site, epoch):
            return False
        if now < self._recalled_at + self._members.seconds_between_looks:
            return self._is_recall_coming
        self._recalled_at = now
        self._is_recall_coming = False
        for other in self._members.sites.values():
            held = other.unused & epoch
            kept = self._fair_share(other, epoch)
            least = 1 if other.is_doubtful else max(1, other.report.sequences)
            if other is not site and held.size >= kept + least:
                other.revoked |= held - held.first(kept)
                self._is_recall_coming = True
        return self._is_recall_coming

    def _fair_share(self, site: Site, sequences: RangeSet) -> int:
        return math.ceil(self._progress.share_of(site) * sequences.size)

    def _free_for(self, site: Site) -> RangeSet:
        return self._wanted_among(self._current_pool().free) - site.held

    def _wanted_among(self, needed: RangeSet) -> RangeSet:
        if not self._progress.held_back:
            return needed
        return needed & RangeSet.of(0, self._progress.wanted().stop)

    def _current_pool(self) -> _Pool:
        needed = self._progress.needed()
        pool = self._pool
        if pool is None or pool.needed is not needed or pool.removals != self._members.removals:
            sites = self._members.sites.values()
            free = needed - RangeSet.union(map(_claimed_by, sites))
            untrained = needed - RangeSet.union(site.trained for site in sites if not site.is_doubtful)
            pool = self._pool = _Pool(needed, self._members.removals, free, untrained)
        return pool

    def _take_from_pool(self, site: Site) -> None:
        self._ever_held |= (site.held & HOST_DATA) - self._ever_held
        if pool := self._pool:
            pool.free -= pool.free & _claimed_by(site)
            if not site.is_doubtful:
                pool.untrained -= pool.untrained & site.trained

    def _reserved(self, now: float) -> RangeSet:
        """Work that may yet arrive. It is leased only when nothing else of the epoch is free."""
        gone = self._members.recently_gone(now - self.rules.return_seconds)
        silent = [departure.site.trained for departure in gone if departure.may_return]
        return RangeSet.union([*silent, *(site.trained for site in self._doubtful)])

    def _settle_claims(self, site: Site) -> None:
        """A site that was away may hold sequences that have since gone to another. Whoever has trained on them wins."""
        others = [other for other in self._members.sites.values() if other is not site]
        site.revoked |= site.unused & RangeSet.union(other.held for other in others)
        for other in others if site.trained else ():
            other.revoked |= other.in_hand & site.trained


def _claimed_by(site: Site) -> RangeSet:
    """Return the sequences that no other site is given."""
    return site.in_hand if site.is_doubtful else site.held
