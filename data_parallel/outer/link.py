"""--link-mbit: choosing the lightest compression whose sync still hides behind compute."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from highball.comm.transport.group import Group, all_gather
from highball.common.errors import UsageError
from highball.data_parallel.outer.peer_aggregator import bytes_per_update

if TYPE_CHECKING:
    from highball.data_parallel.factory import ModeSpec

_USABLE = 0.75  # Of the link's speed and the time: there are headers, and encoding takes a while.
_PROBE_SECONDS = 0.5
_PROBE_BYTES = 64 << 20
BYTES_PER_MBIT = 125e3


class Link(NamedTuple):
    mbit: float
    round_trip: float = 0.0  # Seconds.


class Choice(NamedTuple):
    settings: dict[str, Any]  # Without those that the user gave.
    sync_seconds: float
    window_seconds: float  # Of the compute that it runs behind.

    @property
    def hides(self) -> bool:
        return self.sync_seconds <= _USABLE * self.window_seconds


def choose(
    mode: "ModeSpec",
    given: Mapping[str, Any],
    lengths: Sequence[int],
    workers: int,
    link: Link,
    step_seconds: float,
    candidates: Sequence[dict[str, Any]] = (),
) -> Choice:
    """Choose for segments of these `lengths`. Given flags stay as they are. If nothing hides, take the heaviest.

    By default, all of the mode's `link_candidates` are considered.
    """
    outer = mode.outer_class()
    fixed = {name: value for name, value in given.items() if value is not None}
    for candidate in candidates or outer.link_candidates:
        try:
            trial = mode.sync_settings(**(candidate | fixed | {"sync_delay": 0}))
            chosen = candidate | outer.settings_for_interval(trial)
            chosen = {name: value for name, value in chosen.items() if name in mode.defaults and name not in fixed}
            settings = mode.sync_settings(**chosen, **fixed)
        except UsageError:  # Its interval is too short for the given fragments or delay. Later ones are longer.
            continue
        sync_bytes = bytes_per_update(lengths, settings, workers) * settings.sync_steps / settings.sync_fragments
        sync_seconds = sync_bytes / (link.mbit * BYTES_PER_MBIT) + 1.5 * link.round_trip
        choice = Choice(chosen, sync_seconds, step_seconds * outer.overlap_updates(settings))
        if choice.hides:
            break
    return choice


def measure_link(group: Group, device: torch.device) -> Link:
    """Measure the link as a sync would use it: every member sends to every other at once. All get the same figures."""

    def seconds_to_send(size: int) -> float:
        buffers = torch.zeros(group.size, size, dtype=torch.uint8, device=device)
        seconds = torch.zeros(group.size, dtype=torch.float64, device=device)
        group.all_reduce(seconds).wait()
        started = time.perf_counter()
        all_gather(buffers.unbind(), group).wait()
        buffers[0, 0].item()
        seconds[group.index] = time.perf_counter() - started
        group.all_reduce(seconds).wait()
        return float(seconds.max())

    round_trip = min(seconds_to_send(1) for _ in range(3))
    size = 16 << 10
    while (seconds := seconds_to_send(size)) < _PROBE_SECONDS + round_trip and size * group.size < _PROBE_BYTES:
        size *= 4 if seconds < _PROBE_SECONDS / 4 else 2
    sending_seconds = max(seconds - round_trip, seconds / 2)
    return Link(size * len(group.peers) / sending_seconds / BYTES_PER_MBIT, round_trip)
