"""--link-mbit: choosing the lightest compression whose sync still hides behind compute."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from highball.comm.transport.group import Group, all_gather
from highball.common.errors import UsageError
from highball.data_parallel.config import SyncRule
from highball.data_parallel.outer.peer_aggregator import bytes_an_update

_USABLE = 0.75  # Of the link's speed and the time: there are headers, and encoding takes a while.
_PROBE_SECONDS, _PROBE_BYTES = 0.5, 64 << 20

_STEPS_WITHOUT_MOMENTUM = 12  # Outer momentum pays only in longer rounds.
# From light to heavy.
_COCKTAIL = [(8, 1.0, 1.0), (4, 1.0, 1.0), (4, 0.5, 0.4), (4, 0.5, 0.2), (4, 0.2, 0.2), (4, 0.2, 0.1), (4, 0.1, 0.1)]
_COCKTAIL += [(3, 0.05, 0.1), (3, 0.02, 0.1)]
_ROUNDS = [(4, 8), (4, 4), (4, 1), (8, 1), (12, 1), (20, 1), (36, 1), (72, 1), (144, 1), (288, 1)]
_SPARSE = [(5, 1.0), (10, 1.0), (10, 1 / 16), (25, 1 / 16), (50, 1 / 16), (100, 1 / 16), (200, 1 / 16)]
LADDERS: dict[str, list[dict[str, Any]]] = {
    "cocktail_sgd": [{"quant_bits": b, "topk_ratio": k, "randomp_ratio": p} for b, k, p in _COCKTAIL],
    "diloco": [{"sync_steps": steps, "quant_bits": bits} for steps, bits in _ROUNDS],
    "sparseloco": [{"sync_steps": steps, "topk_ratio": k} for steps, k in _SPARSE],
}


class Link(NamedTuple):
    mbit: float
    round_trip: float = 0.0  # Seconds.


class Choice(NamedTuple):
    settings: dict[str, Any]
    sync_seconds: float
    window_seconds: float  # Of the compute that it runs behind.

    @property
    def hides(self) -> bool:
        return self.sync_seconds <= _USABLE * self.window_seconds


def choose(
    mode: str, given: Mapping[str, Any], lengths: Sequence[int], replicas: int, link: Link, step: float
) -> Choice:
    """Flags that are `given` stay as they are. If nothing hides, this is the heaviest choice."""
    fixed = {name: value for name, value in given.items() if value is not None}
    for rung in LADDERS[mode]:
        try:
            free = _completed(mode, rung, fixed)
            rule = SyncRule.of(mode, **free, **fixed)
        except UsageError:  # Its rounds are too short for the given fragments or delay. Later ones are long enough.
            continue
        size = bytes_an_update(lengths, rule, replicas) * rule.sync_steps / rule.sync_fragments
        window = step * rule.hiding_updates(mode)
        choice = Choice(free, size / (link.mbit * 125e3) + 1.5 * link.round_trip, window)
        if choice.hides:
            break
    return choice


def _completed(mode: str, rung: dict[str, Any], fixed: dict[str, Any]) -> dict[str, Any]:
    """The rung with what follows from the length of its rounds, and without what is fixed."""
    if mode != "cocktail_sgd":
        rule = SyncRule.of(mode, **(rung | fixed | {"sync_delay": 0}))
        rung = rung | {"sync_delay": max(1, rule.sync_steps // max(4, rule.sync_fragments))}
        if mode == "diloco":
            rung["outer_momentum"] = rule.outer_momentum if rule.sync_steps > _STEPS_WITHOUT_MOMENTUM else 0.0
    return {name: value for name, value in rung.items() if name not in fixed}


def measure_link(data: Group, device: torch.device) -> Link:
    """As a sync would use it: every member sends to every other at once. All get the same figures."""

    def timed(size: int) -> float:
        buffers = torch.zeros(data.size, size, dtype=torch.uint8, device=device)
        seconds = torch.zeros(data.size, dtype=torch.float64, device=device)
        data.all_reduce(seconds).wait()
        started = time.perf_counter()
        all_gather(buffers.unbind(), data).wait()
        buffers[0, 0].item()
        seconds[data.index] = time.perf_counter() - started
        data.all_reduce(seconds).wait()
        return float(seconds.max())

    round_trip, size = min(timed(1) for _ in range(3)), 16 << 10
    while (seconds := timed(size)) < _PROBE_SECONDS + round_trip and size * data.size < _PROBE_BYTES:
        size *= 4 if seconds < _PROBE_SECONDS / 4 else 2
    return Link(size * len(data.peers) / max(seconds - round_trip, seconds / 2) / 125e3, round_trip)
