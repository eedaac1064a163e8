"""Turning updates into records, for the display, the metrics file and wandb."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from highball.comm.transport.groups import Groups
from highball.common.logs import set_logging_rank
from highball.common.state_lock import STATE_LOCK
from highball.common.timeline import TIMELINE, span
from highball.data.config import CROSS_ENTROPY
from highball.data_parallel.data_parallel import UpdateResult
from highball.data_parallel.outer.aggregation import SyncResult
from highball.training.config.run_config import Config
from highball.training.metrics.display import Display
from highball.training.metrics.metrics_file import MetricsFile
from highball.training.metrics.profiling import Profiler
from highball.training.metrics.tensorboard_log import TensorBoardLog
from highball.training.metrics.throughput import Throughput
from highball.training.metrics.wandb_run import WandbRun
from highball.training.state import TrainState


class Sink(Protocol):
    def record(self, record: dict[str, Any]) -> None: ...

    def close(self, failed: bool) -> None: ...


class Sample(NamedTuple):
    """What the model has answered to a --sample-prompt."""

    prompt: str
    answer: str


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def valid_fields(means: Mapping[str, float], config: Config, samples: Sequence[Sample] = ()) -> dict[str, Any]:
    """Return the fields of a `valid` record, given the held-out means of the loss and of the objective's metrics."""
    fields: dict[str, Any] = {f"valid.{name}": mean for name, mean in means.items()}
    if config.data.objective in (None, CROSS_ENTROPY):
        fields["valid.perplexity"] = perplexity(means["loss"])
    if samples:
        fields["samples"] = [sample._asdict() for sample in samples]
    return fields


def epoch_field(tokens: int, tokens_per_epoch: int | None) -> dict[str, float]:
    return {"epoch": tokens / tokens_per_epoch} if tokens_per_epoch else {}


def sink_makers(
    config: Config, run_id: str, total_steps: int, accumulation: int, resumed: bool
) -> dict[str, Callable[[], Sink]]:
    """The outputs that the flags ask for, by name. None is opened until its function is called."""
    makers: dict[str, Callable[[], Sink]] = {}
    if path := config.tracking.metrics_file:
        makers["metrics"] = lambda: MetricsFile(path, resumed)
    if folder := config.tracking.tensorboard_dir:
        makers["tensorboard"] = lambda: TensorBoardLog(folder)
    if config.tracking.project_name:
        makers["wandb"] = lambda: WandbRun(config, run_id)
    makers["terminal"] = lambda: Display(total_steps, accumulation)
    return makers


class Reporter:
    """An update's record waits for its sync, which brings the mean loss. Training does not wait for either."""

    def __init__(
        self,
        config: Config,
        progress: TrainState,
        run_id: str,
        throughput: Throughput,
        profiler: Profiler,
        start: dict[str, Any],
        tokens_per_epoch: int | None,
    ) -> None:
        self._config = config
        self._progress = progress
        self._throughput = throughput
        self._profiler = profiler
        self._start = start
        self._tokens_per_epoch = tokens_per_epoch
        self._waiting: deque[tuple[dict[str, Any], Future[SyncResult] | None]] = deque()
        self._sent: dict[str, int] = {}
        self._sinks: dict[str, Sink] = {}
        self._run_id = run_id
        self._other_bytes = 0
        self._time = time.perf_counter()
        TIMELINE.take_split(0)

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._emit_known()
        while self._waiting:  # Their sync never finished.
            self._emit(self._waiting.popleft()[0])
        for sink in reversed(self._sinks.values()):
            sink.close(failed=error is not None)

    def write_to(self, outputs: Collection[str]) -> None:
        """From now on, this rank writes these outputs."""
        started = time.perf_counter()
        set_logging_rank("terminal" in outputs)
        progress = self._progress
        resumed = progress.step > 0 or self._config.environment.has_run_before
        makers = sink_makers(self._config, self._run_id, progress.total_steps, progress.accumulation, resumed)
        wanted = {*outputs, "tensorboard"} if "metrics" in outputs else outputs
        for name in (name for name in makers if name in wanted and name not in self._sinks):
            self._sinks[name] = makers[name]()
            self._sinks[name].record({"event": "start", "step": self._progress.step, **self._start})
        self._time += time.perf_counter() - started

    @contextmanager
    def counting(self, groups: Groups) -> Iterator[None]:
        """Count the bytes that the update inside sends within the replica."""
        pipeline_bytes_before = groups.bytes_between_stages
        tensor_bytes_before = groups.tensor.bytes_sent
        yield
        self._sent = {"pp_bytes": groups.bytes_between_stages - pipeline_bytes_before}
        if groups.tensor.size > 1:
            self._sent["tp_bytes"] = groups.tensor.bytes_sent - tensor_bytes_before

    def length_changed(self) -> None:
        """Call this when `progress` has another `total_steps`."""
        if isinstance(display := self._sinks.get("terminal"), Display):
            display.set_total(self._progress.total_steps)

    def restart_clock(self) -> None:
        """The time so far does not belong to the next update."""
        self._time = time.perf_counter()
        TIMELINE.take_split(0)

    def count_bytes(self, size: int) -> None:
        """Add bytes that were sent between updates to the next update's `dp_bytes`."""
        self._other_bytes += size

    def updated(self, result: UpdateResult, tokens: int, replicas: int, batch_share: float, peak_memory: int) -> None:
        """`tokens` are all replicas' in this update. `batch_share` is the part of a batch that this one took."""
        progress = self._progress
        step = result.step
        now = time.perf_counter()
        seconds = now - self._time
        self._time = now
        split = TIMELINE.take_split(seconds)
        self._throughput.add(split, tokens, batch_share=0 if step.left_to_others else batch_share)
        self._profiler.updated()
        record = {
            "event": "train",
            "step": progress.step,
            "loss": step.loss,
            **result.metrics,
            "lr": step.lr,
            "grad_norm": step.grad_norm,
            "tokens": progress.tokens,
            **epoch_field(progress.tokens, self._tokens_per_epoch),
            "step_s": seconds,
            "tokens_per_s": tokens / seconds,
            "tflops": self._throughput.tflops(tokens, seconds),
            "dp_bytes": result.bytes_sent + self._other_bytes,
            **self._sent,
            "replicas": replicas,
            "peak_memory_bytes": peak_memory,
            "skipped": step.skipped,
            **split,
        }
        self._other_bytes = 0
        if step.loss_scale:
            record["loss_scale"] = step.loss_scale
        if step.left_to_others:
            record["sat_out"] = True
        elif batch_share < 1:
            record["batch_share"] = batch_share
        self._waiting.append((record, result.sync))
        if self._sinks and (ranks := self._throughput.of_ranks_when_due()):
            self.note("ranks", {"ranks": ranks})
        self._emit_known()

    def evaluated(self, means: Mapping[str, float], samples: Sequence[Sample] = ()) -> None:
        self.note("valid", valid_fields(means, self._config, samples))
        self.catch_up()

    def ended(self, closing_bytes: int) -> None:
        self.note("ranks", {"ranks": self._throughput.of_ranks_at_the_end()})
        self.note("end", {"closing_bytes": closing_bytes, **self._throughput.of_job()})
        self.catch_up()

    def note(self, name: str, values: dict[str, Any]) -> None:
        """Record an event, after the updates so far."""
        self._waiting.append(({"event": name, "step": self._progress.step, **values}, None))
        self._emit_known()

    def catch_up(self) -> None:
        """Wait for the records so far. A checkpoint must not get ahead of them, or a kill would leave a gap."""
        with span("waiting on sync"), STATE_LOCK.released():
            if self._sinks:
                for _, sync in self._waiting:
                    if sync:
                        sync.result()
        self._emit_known()

    def _emit_known(self) -> None:
        while self._waiting:
            record, sync = self._waiting[0]
            if sync and (not sync.done() or sync.exception()):
                return
            self._waiting.popleft()
            if sync:
                result = sync.result()
                record["dp_bytes"] += result.bytes_sent
                if result.stats.tokens:
                    record["loss"] = result.stats.loss
            self._emit(record)

    def _emit(self, record: dict[str, Any]) -> None:
        for sink in self._sinks.values():
            sink.record(record)
