"""Which ranks a member can connect to.

Heartbeats go through the store, so they do not show a broken path between two members. Liveness probes do. They run
only when there is a reason to, so a healthy job opens no connection.
"""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future

from highball.comm.control.liveness import FailureDetector, Probe, probe
from highball.comm.membership.messages import Status
from highball.common.background import JobThread

_UNREACHABLE_SHARE = 0.75  # Of the heartbeat timeout. A path that is broken for less costs nobody their place.


class Prober:
    """Probes in rounds on a thread of its own, so that a silent rank never holds up the heartbeat."""

    def __init__(self, detector: FailureDetector, heartbeat_timeout: float, on_round: Callable[[], None]) -> None:
        self.last_round_started = 0.0
        self.outcomes: dict[str, Probe] = {}  # Of the last round, by process id.
        self._detector = detector
        self._heartbeat_timeout = heartbeat_timeout
        self._on_round = on_round
        self._worker = JobThread("prober")
        self._round: Future[dict[int, Probe]] | None = None
        self._round_started = 0.0
        self._round_targets: dict[int, str] = {}

    def collect(self, statuses: Mapping[int, Status]) -> None:
        """Hand a finished round's outcomes to the failure detector."""
        if self._round is None or not self._round.done():
            return
        outcomes = {
            rank: outcome
            for rank, outcome in self._round.result().items()
            if statuses[rank].process_id == self._round_targets[rank]
        }
        self._round = None
        self._detector.record_probes(outcomes, self._round_started)
        self.outcomes = {self._round_targets[rank]: outcome for rank, outcome in outcomes.items()}
        self.last_round_started = self._round_started

    def start_round(self, statuses: Mapping[int, Status], ranks: Collection[int], urgent: bool) -> None:
        """Probe these ranks, unless a round is under way."""
        if self._round is not None:
            return
        self._round_started = time.monotonic()
        self._round_targets = {rank: statuses[rank].process_id for rank in ranks}
        endpoints = {rank: statuses[rank].listener for rank in ranks}
        self._round = self._worker.submit(lambda: probe(endpoints, min(1.5, self._heartbeat_timeout / 4)))
        if urgent:
            self._round.add_done_callback(lambda _: self._on_round())

    def failing(self, ranks: Collection[int]) -> list[int]:
        return [rank for rank in ranks if self._detector.seconds_unreachable(rank)]

    def unreachable(self, ranks: Collection[int]) -> list[int]:
        limit = _UNREACHABLE_SHARE * self._heartbeat_timeout
        return [rank for rank in ranks if self._detector.seconds_unreachable(rank) > limit]
