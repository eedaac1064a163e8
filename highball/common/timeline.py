"""Where a rank's time goes. Like logging, it belongs to the process: any layer marks spans, and a run reads them."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from highball.common.background import on_background_thread

# What the metrics split a step into. Any other span is compute.
KINDS = {
    "waiting on the pipeline": "pipeline_wait_s",
    "waiting on sync": "sync_wait_s",
    "data": "data_s",
    "saving": "saving_s",
    "evaluation": "evaluation_s",
}


class Span(NamedTuple):
    name: str
    thread: str
    start: float  # By time.perf_counter.
    stop: float


class Timeline:
    def __init__(self) -> None:
        self.listener: Callable[[Span], None] | None = None
        self.barrier: Callable[[], None] | None = None  # Makes a span of the training thread end with its GPU work.
        self._seconds: dict[str, float] = defaultdict(float)
        self._counting = False

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Only the outermost span of a kind counts, and only where training waits for it."""
        training = not on_background_thread()
        counts = training and name in KINDS and not self._counting
        start = time.perf_counter()
        self._counting |= counts
        try:
            yield
        finally:
            if self.barrier and training:
                self.barrier()
            stop = time.perf_counter()
            if counts:
                self._counting = False
                self._seconds[name] += stop - start
            if self.listener:
                self.listener(Span(name, "training" if training else threading.current_thread().name, start, stop))

    def take_split(self, total: float) -> dict[str, float]:
        """Of the `total` seconds since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {
            "compute_s": max(0, total - sum(seconds.values())),
            **{key: seconds[name] for name, key in KINDS.items()},
        }


TIMELINE = Timeline()
span = TIMELINE.span
