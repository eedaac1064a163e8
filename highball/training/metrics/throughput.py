"""Each rank's totals of time and work. They reach the rank that logs in the background, so no update waits for them."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from highball.comm.control.topology import Topology

WARM_UP_UPDATES = 2  # They fill caches and allocators, and are left out.
_SECONDS_BETWEEN_REPORTS = 30.0
_FIRST_REPORT_SECONDS = 8.0

Totals = dict[str, Any]


class TotalsExchange(Protocol):
    def share_totals(self, totals: Any) -> None: ...

    def shared_totals(self) -> list[Any]:
        """The latest that is known of each rank."""


class Throughput:
    def __init__(
        self,
        topology: Topology,
        own_tokens: int,
        own_flops: float,
        model_flops: float,
        exchange: TotalsExchange,
        gather: Callable[[Totals], list[Totals]],
    ) -> None:
        """`own_tokens` is for one update. The FLOPs are for one token: of this rank's part, and of the whole model."""
        self._who = {"rank": topology.rank, "replica": topology.replica, "stage": topology.stage}
        self._own_tokens = own_tokens
        self._own_flops = own_flops
        self._model_flops = model_flops
        self._exchange = exchange
        self._gather = gather
        self._seen = 0
        self._report_at = time.monotonic() + _FIRST_REPORT_SECONDS
        self._reset()

    def _reset(self) -> None:
        self._seconds: dict[str, float] = {}
        self._updates = 0
        self._batches = 0.0
        self._job_tokens = 0

    def tflops(self, tokens: int, seconds: float) -> float:
        return self._model_flops * tokens / seconds / 1e12

    def add(self, split: dict[str, float], job_tokens: int, batch_share: float) -> None:
        self._seen += 1
        if self._seen == WARM_UP_UPDATES + 1:  # A run that is no longer than its warm-up reports that.
            self._reset()
        self._seconds = {key: self._seconds.get(key, 0) + seconds for key, seconds in split.items()}
        self._updates += 1
        self._batches += batch_share
        self._job_tokens += job_tokens
        self._exchange.share_totals(self._own())

    def of_job(self) -> Totals:
        if not (seconds := sum(self._seconds.values())):
            return {}
        return {"mean_tokens_per_s": self._job_tokens / seconds, "mean_tflops": self.tflops(self._job_tokens, seconds)}

    def of_ranks_when_due(self) -> list[Totals] | None:
        if time.monotonic() < self._report_at:
            return None
        self._report_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        return self._with_known([self._own()])

    def of_ranks_at_the_end(self) -> list[Totals]:
        return self._with_known(self._gather(self._own()))

    def _with_known(self, fresh: list[Totals]) -> list[Totals]:
        by_rank = {totals["rank"]: totals for totals in (*filter(None, self._exchange.shared_totals()), *fresh)}
        return [by_rank[rank] for rank in sorted(by_rank)]

    def _own(self) -> Totals:
        rate = self._batches * self._own_tokens / (sum(self._seconds.values()) or 1)
        figures = {"tokens_per_s": rate, "tflops": rate * self._own_flops / 1e12, **self._seconds}
        return self._who | {"updates": self._updates} | {key: float(f"{value:.5g}") for key, value in figures.items()}
