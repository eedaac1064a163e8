"""What stays on the device: pure functions of sizes and budgets, all in bytes."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Placement(NamedTuple, Generic[Key]):
    cache: int  # Room on the device for weights between their uses.
    on_device: set[Key]  # The chunks that are stepped there.


def place(
    weights: Mapping[Key, int], states: Mapping[Key, int], spare: float, host: float, margin_ratio: float
) -> Placement[Key]:
    """`spare` is what training leaves free on the device, and `host` the room for state on the host.

    State that the host cannot hold comes first. Weights come next, as they are needed twice in every micro-batch.
    State gets `margin_ratio` of what is left.
    """
    on_device: set[Key] = set()
    on_host = sum(states.values())
    for key, size in states.items():
        if on_host > host:
            on_device.add(key)
            on_host, spare = on_host - size, spare - size
    cache = int(max(0, min(spare, sum(weights.values()))))
    margin = (spare - cache) * margin_ratio if margin_ratio else 0
    for key, size in states.items():
        if key not in on_device and size <= margin:
            on_device.add(key)
            margin -= size
    return Placement(cache, on_device)


def evictions(cached: Mapping[Key, int], room: int, upcoming: Iterable[Key]) -> list[Key]:
    """Which chunks to drop, so that the rest fit into `room`: those that are needed latest (Belady's rule)."""
    excess = sum(cached.values()) - room
    if excess <= 0:
        return []
    soonest_first = dict.fromkeys(key for key in upcoming if key in cached) | dict.fromkeys(cached)
    dropped = []
    for key in reversed(soonest_first):
        if excess > 0:
            dropped.append(key)
            excess -= cached[key]
    return dropped
