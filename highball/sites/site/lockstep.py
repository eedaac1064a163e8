"""A site's side of --lockstep. It counts the run's steps itself, and syncs at fixed ones, so that the run repeats."""

from collections.abc import Sequence

from highball.comm.rpc import sites_pb2 as pb
from highball.sites.site.actions import Train
from highball.sites.site.supply import Supply
from highball.sites.site.syncs import FragmentSync


class Lockstep:
    """`SiteProtocol` asks this for as long as the host's directive says that the run is in lockstep.

    A site's `batch` is the same in every update. `taken` is the number of sequences that it has taken so far.
    """

    def __init__(self, fragments: Sequence[FragmentSync], supply: Supply) -> None:
        self.step = 0  # That it has reached.
        self.first_step = 0  # At which it began.
        self.has_begun = False
        self._fragments = fragments
        self._supply = supply

    def begin_if_due(self, directive: pb.Directive, entries: int | None) -> None:
        """A site begins once the host has planned the turns, and the site has applied all `entries` of the log."""
        if not self.has_begun and directive.turn_ids and entries == directive.entries:
            self.step = self.first_step = max(round(directive.position), directive.assignment.step)
            self.has_begun = True

    def updated(self, update: Train) -> None:
        self.step = max(self.step, update.number + 1)

    def follow_pipeline(self, assignment: pb.Assignment, total_steps: int) -> None:
        """If an update broke off after some stage had finished it, all stages count it as taken."""
        self.step = min(max(self.step, assignment.step), total_steps)

    def is_turn_due(self, turn: pb.Turn) -> bool:
        return self.step >= turn.clock

    def is_change_due(self, fragment: FragmentSync, total_steps: int) -> bool:
        return self.step >= min(fragment.apply_at, total_steps)

    def waits_for_a_sync(self, number: int) -> bool:
        """Return whether a sync must begin or end before the update with this number."""
        for fragment in self._fragments:
            turn = fragment.turn
            due = turn.clock + turn.settings.sync_delay if fragment.pending else turn.clock
            if turn.kind != pb.Turn.NONE and number >= due:
                return True
        return False

    def wanted_in_hand(self, usual: int, batch: int, taken: int, total_steps: int) -> int:
        """Return how many sequences the site should hold. It never asks for any beyond the run's last step."""
        to_come = batch * (total_steps - self.first_step) - self._supply.received
        return min(usual + self.skipped(batch, taken), self._supply.unused.size + to_come)

    def skipped(self, batch: int, taken: int) -> int:
        """Return the sequences of the updates that a pipeline has passed without this, its leading stage."""
        return max(0, (self.step - self.first_step) * batch - taken)

    def may_update(self, batch: int, taken: int, total_steps: int) -> bool:
        if self.step >= total_steps or self.waits_for_a_sync(self.step):
            return False
        # The run's last update may leave this site nothing.
        return self._supply.has(self.skipped(batch, taken) + batch) or self._supply.is_all
