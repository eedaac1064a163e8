"""Carrying out a placement: measuring the first update, moving state, and caching weights on the device."""

import logging
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from highball.common.text import byte_size
from highball.optimizer.chunks import Chunk
from highball.optimizer.flat import FlatWeights
from highball.optimizer.placement import Placement, evictions, place
from highball.optimizer.pools import Pool, Pools
from highball.optimizer.sharded_optimizer import ShardedOptimizer, state_bytes
from highball.optimizer.working import Working

log = logging.getLogger(__name__)

HEADROOM = 1.1  # On the measured peak: a later update may need more, and free memory is fragmented.


class Cache:
    """Copies on the device of shards that are kept on the host. They are only read, so eviction moves nothing."""

    def __init__(self, pool: Pool) -> None:
        self.room = 0
        self.copies: dict[Chunk, Working] = {}
        self._pool = pool

    def fetch(self, chunk: Chunk, upcoming: Iterable[Chunk]) -> Working:
        """The chunk's own weights: from the device if they are there, or if they are worth bringing there."""
        if self.room and chunk not in self.copies:
            sizes = {other: other.kept.nbytes for other in (*self.copies, chunk)}
            dropped = evictions(sizes, self.room, upcoming)
            if chunk not in dropped:
                for other in dropped:
                    self._pool.free(self.copies.pop(other).nbytes)
                narrow = chunk.kept.narrow
                memory = self._pool.zeros(sizes[chunk], torch.uint8)
                self.copies[chunk] = Working.inside(memory, len(narrow), narrow.dtype)
                self._load(chunk)
        return self.copies.get(chunk, chunk.kept)

    def refresh(self) -> None:
        for chunk in self.copies:
            self._load(chunk)

    def _load(self, chunk: Chunk) -> None:
        self.copies[chunk].copy(0, chunk.kept, 0, chunk.own_length)


class Offload:
    """Until the first update has been measured, all that may be on the host is there."""

    def __init__(self, weights: FlatWeights, pools: Pools, dtype: torch.dtype, margin_ratio: float) -> None:
        self._pools, self._margin_ratio = pools, margin_ratio
        self.cache = Cache(pools.device)
        sharding, narrow = weights.sharding, dtype != torch.float32
        own_fp32 = 8 if sharding.level >= 2 else 4  # The master, and a sharded gradient.
        self._states = {c: own_fp32 * c.own_length + state_bytes(sharding.optimizer, c) for c in weights.chunks}
        paged = weights.with_frozen if sharding.level == 3 else []
        self._weights = {c: Working.size(narrow * c.own_castable, c.own_length) for c in paged}
        self._measured = pools.placement != "auto"

    def first_on_host(self) -> list[Chunk]:
        if self._pools.placement != "auto":
            return list(self._states) if self._pools.placement == "cpu" else []
        on_device = self._place(spare=0).on_device
        return [chunk for chunk in self._states if chunk not in on_device]

    @contextmanager
    def measuring(self, rules: ShardedOptimizer) -> Iterator[None]:
        """Around an update. After the first one, what fits moves to the device."""
        if self._measured:
            yield
            return
        device = self._pools.device
        with _peak_above_start(device) as peak:
            yield
        self._measured = True
        fixed = device.used - sum(size for chunk, size in self._states.items() if chunk.home is device)
        placement = self._place(device.limit - fixed - HEADROOM * peak[0])
        self.cache.room = placement.cache
        for chunk in self._states:
            if chunk in placement.on_device and chunk.home is not device:
                rules.move(chunk, device)
        log.info(
            "An update needs %s beside the model. The device also keeps %s of %s of optimizer state%s.",
            byte_size(peak[0]),
            byte_size(sum(self._states[chunk] for chunk in placement.on_device)),
            byte_size(sum(self._states.values())),
            f", and {byte_size(placement.cache)} of {byte_size(sum(self._weights.values()))} of weights"
            * bool(self._weights),
        )

    def _place(self, spare: float) -> Placement[Chunk]:
        host = self._pools.host.limit - sum(self._weights.values())
        return place(self._weights, self._states, spare, host, self._margin_ratio)


class Allocations(TorchDispatchMode):
    """The peak of the bytes that operations allocated and that are still alive. torch keeps no such count on a CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.peak = self.largest = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        known = {id(storage) for storage in _storages((args, kwargs))} | self.live.keys()
        for storage in (storage for storage in _storages(result) if id(storage) not in known):
            self.live[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.live.pop, id(storage), None)
            self.largest = max(self.largest, storage.nbytes())
        self.peak = max(self.peak, sum(list(self.live.values())))
        return result


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    return [
        leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not leaf.is_sparse
    ]


@contextmanager
def _peak_above_start(pool: Pool) -> Iterator[list[int]]:
    peak, pool.peak = list[int](), pool.used
    if pool.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(pool.device)
        yield peak
        peak.append(torch.cuda.max_memory_allocated(pool.device) - pool.used)
    else:
        with torch.compiler.set_stance("force_eager"), Allocations() as allocations:
            yield peak
        peak.append(allocations.peak + pool.peak - pool.used)
