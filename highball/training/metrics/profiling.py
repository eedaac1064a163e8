"""--profiling: Chrome traces, which chrome://tracing and Perfetto open."""

import json
import logging
from pathlib import Path
from typing import Any

import torch

from highball.comm.control.rendezvous import Rendezvous
from highball.common.errors import UsageError
from highball.common.timeline import TIMELINE, Span
from highball.training.config.run_config import Config
from highball.training.metrics.throughput import WARM_UP_UPDATES

log = logging.getLogger(__name__)

MAX_SPANS = 100_000  # For each rank.
_TORCH_UPDATES = 3


class Profiler:
    def updated(self) -> None: ...

    def close(self) -> None:
        """Every rank calls this, when the run has ended or has been stopped."""


class TidyProfiler(Profiler):
    """Spans of forward, backward, transfers and sync, from all ranks, on the first one's clock."""

    def __init__(self, config: Config, rendezvous: Rendezvous, device: torch.device) -> None:
        self._layout, self._rendezvous = config.layout, rendezvous
        self._path = _trace_path(config, rendezvous.first if config.elastic.elastic else None, not rendezvous.rank)
        self._zero = rendezvous.first_ranks_zero()
        self._spans: list[Span] = []
        TIMELINE.listener = self._record
        TIMELINE.barrier = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else None

    def _record(self, span: Span) -> None:
        self._spans.append(span)
        if len(self._spans) >= MAX_SPANS:
            TIMELINE.listener = TIMELINE.barrier = None

    def close(self) -> None:
        TIMELINE.listener = TIMELINE.barrier = None
        layout = self._layout
        spans = [
            [s.name, s.thread, round((s.start - self._zero) * 1e6), round((s.stop - s.start) * 1e6)]
            for s in self._spans
        ]
        ranks = self._rendezvous.collect(
            "trace", [layout.rank or 0, layout.topology.replica, layout.topology.stage, spans]
        )
        events: list[dict[str, Any]] = []
        for rank, replica, stage, own in ranks:
            threads = {
                name: number for number, name in enumerate(dict.fromkeys(["training", *(span[1] for span in own)]))
            }
            names = [("process_name", 0, f"rank {rank} (replica {replica}, stage {stage})")]
            names += [("thread_name", number, name) for name, number in threads.items()]
            events += [
                {"ph": "M", "name": kind, "pid": rank, "tid": tid, "args": {"name": name}} for kind, tid, name in names
            ]
            events += [
                {"ph": "X", "name": n, "pid": rank, "tid": threads[t], "ts": ts, "dur": dur} for n, t, ts, dur in own
            ]
        if ranks:
            self._path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
            log.info("Wrote the trace to %s.", self._path)
        if any(len(own) >= MAX_SPANS for *_, own in ranks):
            log.info("It holds each rank's first %s spans.", f"{MAX_SPANS:,}")


class TorchProfiler(Profiler):
    """Every operator, for a few updates after the warm-up, in a file for each rank."""

    def __init__(self, config: Config, updates: int) -> None:
        self._path = _trace_path(config, config.layout.rank or 0, True)
        self._first = max(0, min(WARM_UP_UPDATES, updates - _TORCH_UPDATES))
        self._updates = -1
        self._profile: Any = None
        self.updated()

    def updated(self) -> None:
        self._updates += 1
        if self._updates == self._first:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
        elif self._updates == self._first + _TORCH_UPDATES:
            self.close()

    def close(self) -> None:
        if self._profile:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self._path))
            log.info("Wrote torch's profile to %s, and one like it for each other rank.", self._path)
        self._profile = None


def start_profiler(config: Config, rendezvous: Rendezvous, device: torch.device, updates: int) -> Profiler:
    if config.tracking.profiling == "tidy_profiling":
        return TidyProfiler(config, rendezvous, device)
    return TorchProfiler(config, updates) if config.tracking.profiling == "pytorch_profiling" else Profiler()


def _trace_path(config: Config, rank: int | None, writes: bool) -> Path:
    tracking, stamp = config.tracking, "" if rank is None else f"-rank-{rank}"
    path = Path(tracking.trace_dir).expanduser() / f"{tracking.profiling}-{tracking.trace_postfix}{stamp}.json"
    try:
        if writes:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
    except OSError as error:
        raise UsageError(f"Cannot write the trace {path} (--trace-dir, --trace-postfix): {error.strerror}.") from None
    return path
