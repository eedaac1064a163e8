"""Records where a rank's time goes.

Any layer marks a span with `with span(name)`, and the metrics and the profiler read the results. Like logging, the
timeline is global to the process.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from highball.common.background import on_background_thread

# The metrics key for each span name that is reported separately. All other time is reported as compute.
METRIC_KEYS = {
    "waiting on the pipeline": "pipeline_wait_s",
    "waiting on sync": "sync_wait_s",
    "data": "data_s",
    "saving": "saving_s",
    "evaluation": "evaluation_s",
}


class Span(NamedTuple):
    name: str
    thread: str
    start: float  # In seconds, from time.perf_counter.
    stop: float


class Timeline:
    def __init__(self) -> None:
        self.listener: Callable[[Span], None] | None = None
        self.barrier: Callable[[], None] | None = None  # Makes a span of the training thread end with its GPU work.
        self._seconds: dict[str, float] = defaultdict(float)
        self._in_counted_span = False

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Time the enclosed code.

        The time is added to the metrics only on the training thread, and only for the outermost span whose name is in
        `METRIC_KEYS`. The listener receives every span.
        """
        training = not on_background_thread()
        is_counted = training and name in METRIC_KEYS and not self._in_counted_span
        start = time.perf_counter()
        self._in_counted_span |= is_counted
        try:
            yield
        finally:
            if self.barrier and training:
                self.barrier()
            stop = time.perf_counter()
            if is_counted:
                self._in_counted_span = False
                self._seconds[name] += stop - start
            if self.listener:
                self.listener(Span(name, "training" if training else threading.current_thread().name, start, stop))

    def take_split(self, total: float) -> dict[str, float]:
        """Split the `total` seconds since the last call among the metrics keys, and reset the counters."""
        seconds = self._seconds
        self._seconds = defaultdict(float)
        return {
            "compute_s": max(0, total - sum(seconds.values())),
            **{key: seconds[name] for name, key in METRIC_KEYS.items()},
        }


TIMELINE = Timeline()
span = TIMELINE.span
