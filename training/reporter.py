"""Turning updates into records, for the display, the metrics file and wandb."""

import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Protocol

from highball.comm.topology import Groups
from highball.data_parallel.mode import Outcome, Shared
from highball.training.clock import Clock
from highball.training.config import Config
from highball.training.display import Display
from highball.training.metrics_file import MetricsFile
from highball.training.wandb_run import WandbRun


class Sink(Protocol):
    def record(self, record: dict[str, Any]) -> None: ...

    def close(self, failed: bool) -> None: ...


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


class Reporter:
    """An update's record waits for its sync, which brings the mean loss. Training does not wait for either."""

    def __init__(self, config: Config, clock: Clock, run_id: str, flops_per_token: float) -> None:
        self._clock, self._flops_per_token, self._replicas = clock, flops_per_token, config.layout.data_group_size
        self._waiting: deque[tuple[dict[str, Any], Future[Shared]]] = deque()
        self._sent: dict[str, int] = {}
        self._sinks: list[Sink] = []
        if not config.layout.rank:
            if config.tracking.metrics_file:
                self._sinks.append(MetricsFile(config.tracking.metrics_file, resumed=clock.step > 0))
            if config.tracking.project_name or config.environment.wandb_wanted:
                self._sinks.append(WandbRun(config, run_id))
            self._sinks.append(Display(clock.total_steps, clock.accumulation))
        self._time, self._tokens = time.perf_counter(), clock.tokens

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._emit_known()
        for sink in reversed(self._sinks):
            sink.close(failed=error is not None)

    @contextmanager
    def counting(self, groups: Groups) -> Iterator[None]:
        """Around an update: what it sends within the replica."""
        stages, slices = groups.bytes_between_stages, groups.tensor.bytes_sent
        yield
        self._sent = {"pp_bytes": groups.bytes_between_stages - stages}
        if groups.tensor.size > 1:
            self._sent["tp_bytes"] = groups.tensor.bytes_sent - slices

    def updated(self, outcome: Outcome, peak_memory: int) -> None:
        now, clock, step = time.perf_counter(), self._clock, outcome.step
        seconds, tokens = now - self._time, clock.tokens - self._tokens
        self._time, self._tokens = now, clock.tokens
        record = {
            "event": "train",
            "step": clock.step,
            "loss": None,
            "lr": step.lr,
            "grad_norm": step.grad_norm,
            "tokens": clock.tokens,
            "step_s": seconds,
            "tokens_per_s": tokens / seconds,
            "tflops": self._flops_per_token * tokens / seconds / 1e12,
            "dp_bytes": None,
            **self._sent,
            "replicas": self._replicas,
            "peak_memory_bytes": peak_memory,
            "skipped": step.skipped,
        }
        self._waiting.append((record | ({"loss_scale": step.loss_scale} if step.loss_scale else {}), outcome.shared))
        self._emit_known()

    def evaluated(self, loss: float) -> None:
        self.event("valid", {"valid.loss": loss, "valid.perplexity": perplexity(loss)})

    def event(self, name: str, values: dict[str, Any]) -> None:
        self.catch_up()
        self._emit({"event": name, "step": self._clock.step, **values})

    def catch_up(self) -> None:
        """Wait for the records so far. A checkpoint must not get ahead of them, or a kill would leave a gap."""
        for _, shared in self._waiting if self._sinks else ():
            shared.result()
        self._emit_known()

    def _emit_known(self) -> None:
        while self._waiting and self._waiting[0][1].done() and not self._waiting[0][1].exception():
            record, shared = self._waiting.popleft()
            self._emit(record | {"loss": shared.result().loss, "dp_bytes": shared.result().bytes_sent})

    def _emit(self, record: dict[str, Any]) -> None:
        for sink in self._sinks:
            sink.record(record)
