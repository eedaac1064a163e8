"""Notices that a host's run has diverged, and takes its log back to the last good global model."""

import math
import shlex

from highball.comm.rpc import sites_pb2 as pb
from highball.sites.host.folder import HostFolder
from highball.sites.host.ledger import used_shares
from highball.sites.host.setup import OpenRun
from highball.training.checkpoints.saver import Saver
from highball.training.divergence import Diverged, LossWatch


class LastGoodEntry:
    """A contribution's loss is that of its site's last update, so it vouches only for the entries before it."""

    def __init__(self, run: OpenRun, watch: LossWatch, folder: HostFolder, saver: Saver) -> None:
        self.watch = watch
        self._run = run
        self._folder = folder
        self._saver = saver
        ledger = run.log.ledger
        self._good = self._before = (ledger.entries, ledger.step)
        self._good_rate = 0.0
        self._last_losses: dict[str, float] = {}  # By a site's name.

    def logged(self, entry: pb.Entry, rate: float) -> None:
        """The lowest loss counts, so that one site with a bad card or odd data does not stop the run."""
        ledger = self._run.log.ledger
        contributions = {share.name: share.contribution for share in used_shares(entry)}
        losses = {name: each.loss for name, each in contributions.items() if each.loss_tokens}
        # When a site pauses or ends, every fragment brings the loss of the same last update, which counts only once.
        is_news = not losses.items() <= self._last_losses.items()
        self._last_losses |= losses
        if is_news and (finite := list(filter(math.isfinite, losses.values()))):
            self.watch.observe(ledger.step, min(finite))
            if self.watch.is_good:
                self._good = self._before
                self._good_rate = max(self._good_rate, rate)
        self._before = (ledger.entries, ledger.step)
        self._run.log.keep_way_back_to(self._good[0])
        self._saver.good_step = None if self.watch.is_good else self._good[1]

    def go_back(self) -> Diverged:
        """Call this once nothing writes to the folder any more. Returns the error to end with."""
        run = self._run
        kept = "With --checkpoint-path none, nothing was saved."
        if path := run.config.checkpoints.folder:
            entries, step = self._good
            oldest = run.log.snapshots[0].ledger
            if oldest.entries > entries:  # The disk was too full to keep the way back.
                entries, step = oldest.entries, oldest.step
            self._saver.set_aside_after(step, run.history.run_id)
            run.log.cut_after(entries)
            kept = f"The last good weights, of step {step}, are in --checkpoint-path {shlex.quote(path)}."
        return self.watch.error(run.config, run.model, run.log.ledger.step, self._good_rate, kept)
