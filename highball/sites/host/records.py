"""The host's records, for its terminal, its metrics file and the one wandb run of all sites."""

import logging
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from highball.comm.rpc import sites_pb2 as pb
from highball.common.text import counted
from highball.sites.host.ledger import loss_of, metrics_of, used_shares
from highball.sites.host.protocol import HostProtocol
from highball.sites.host.setup import OpenRun
from highball.training.metrics.display import Display
from highball.training.metrics.reporter import Sample, Sink, epoch_field, sink_makers, valid_fields

log = logging.getLogger(__name__)


class HostRecords:
    def __init__(self, run: OpenRun, protocol: HostProtocol) -> None:
        self._run = run
        self._protocol = protocol
        self._metrics = run.objective.metrics
        self._tokens_per_epoch = run.data.tokens_per_epoch
        self._outcomes: dict[str, int] = {}  # By name, where the last contribution was clipped or rejected.
        self._timed_at: float | None = None  # The clock starts when the first site has joined.
        makers = sink_makers(
            run.config, run.history.tracking_id, run.total_steps, 1, resumed=protocol.ledger.entries > 0
        )
        self._sinks: list[Sink] = [make() for make in makers.values()]
        settings = {name: value for name, value in run.config.public_values().items() if value is not None}
        self._record("start", protocol.ledger.step, run=run.history.run_id, config=settings, is_host=True)

    def close(self, failed: bool) -> None:
        ledger = self._protocol.ledger
        if self._protocol.finished and not failed:
            self._record("end", ledger.step, wall_s=self._take_seconds(), tokens=ledger.tokens, sites=ledger.credits)
        for sink in reversed(self._sinks):
            sink.close(failed)

    def note_changes_of_members(self) -> None:
        changes = self._protocol.members.changes
        for change in changes:
            if change.event == "join":
                self._timed_at = self._timed_at or time.monotonic()
                log.info("%s has joined. The run has %s.", change.name, counted(change.sites, "site"))
            elif change.reason:
                log.info("%s has left: %s. The run has %s.", change.name, change.reason, counted(change.sites, "site"))
            self._record(
                change.event, self._protocol.ledger.step, site=change.name, reason=change.reason, replicas=change.sites
            )
        changes.clear()

    def steered(self, action: str, news: str) -> None:
        """Record a command of `highball control`."""
        log.info("highball control %s: %s", action, news)
        self._record("control", self._protocol.ledger.step, action=action, news=news)
        for display in (sink for sink in self._sinks if isinstance(sink, Display)):
            display.set_total(self._run.total_steps)

    def synced(self, entry: pb.Entry) -> None:
        protocol = self._protocol
        self._warn_of_screening(entry)
        step = protocol.ledger.step
        speed = protocol.pace.steps_per_second or protocol.progress.steps_per_second
        loss = loss_of(entry)
        training = [site for site in protocol.members.sites.values() if site.is_training]
        self._record(
            "train",
            step,
            loss=math.nan if loss is None else loss,
            **metrics_of(entry, self._metrics),
            lr=self._run.rate(max(0, step - 1)),
            tokens=protocol.ledger.tokens,
            replicas=len(used_shares(entry)),
            sites=protocol.ledger.tokens_by_site,
            step_s=1 / speed if speed else 0.0,
            wall_s=self._take_seconds(),
            waiting_share=statistics.fmean([min(1.0, site.report.waiting_share) for site in training] or [0]),
            tokens_per_s=sum(site.sequences_per_second for site in training) * protocol.rules.seq_length,
            **epoch_field(protocol.ledger.host_tokens, self._tokens_per_epoch),
            sync_bytes=entry.sync.payload_bytes,
            sync_steps=entry.sync.turn.settings.sync_steps,
            outer_lr=entry.sync.lr,
        )

    def evaluated(self, step: int, means: Mapping[str, float], samples: Sequence[Sample]) -> None:
        self._record("valid", step, **valid_fields(means, self._run.config, samples))

    def _take_seconds(self) -> float:
        """Return the time since the last call."""
        now = time.monotonic()
        before, self._timed_at = self._timed_at or now, now
        return now - before

    def _record(self, event: str, step: int, **values: Any) -> None:
        for sink in self._sinks:
            sink.record({"event": event, "step": step, **values})

    def _warn_of_screening(self, entry: pb.Entry) -> None:
        for share in entry.shares:
            before = self._outcomes.pop(share.name, pb.Share.ACCEPTED)
            if share.outcome != pb.Share.ACCEPTED:
                self._outcomes[share.name] = max(before, share.outcome)
            if share.outcome > before:
                verb = "rejected" if share.outcome == pb.Share.REJECTED else "clipped"
                log.warning("The contribution of %s is %s, for %s.", share.name, verb, share.reason)
            elif before == pb.Share.REJECTED and share.outcome == pb.Share.ACCEPTED:
                log.info("The contributions of %s are accepted again.", share.name)
