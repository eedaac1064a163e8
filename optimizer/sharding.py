"""Decides which replica owns which part of each chunk under ZeRO."""

import itertools
from collections import deque
from dataclasses import dataclass

from highball.optimizer.chunks import Chunk, Shard
from highball.optimizer.sharded_optimizer import shard_alignment


@dataclass(frozen=True)
class Sharding:
    """How the replica with index `replica` shares its stage's state with the others."""

    level: int = 0  # ZeRO-1 shards the masters and the optimizer's state, 2 also the gradients, 3 also the weights.
    replicas: int = 1
    replica: int = 0
    by_tensor: bool = False  # Each weight is a bucket of its own. Otherwise the whole chunk is one bucket.
    optimizer: str = "adamw"  # It limits where a shard may end.

    def divide(self, chunk: Chunk) -> None:
        """Split a chunk into buckets and shards, by setting `chunk.buckets` and `chunk.own`."""
        if not self.level:
            return
        spans = list(chunk.spans.values()) if self.by_tensor else [slice(0, chunk.length)]
        chunk.buckets = []
        own_offset = 0
        for index, span in enumerate(spans):
            ranges = deque(itertools.pairwise(self._boundaries(chunk, span)))
            # Blocks have the same layout, so without this rotation one replica would get every large shard.
            ranges.rotate(min(chunk.places) + index)
            bucket = [Shard(chunk, start, stop, own_offset) for start, stop in ranges]
            chunk.buckets.append(bucket)
            own_offset += bucket[self.replica].length
        chunk.own = [bucket[self.replica] for bucket in chunk.buckets]

    def _boundaries(self, chunk: Chunk, bucket: slice) -> list[int]:
        """Return the boundaries of a bucket's shards, which are as even as the optimizer allows."""
        length = bucket.stop - bucket.start
        even = [bucket.start + length * index // self.replicas for index in range(self.replicas + 1)]
        return [self._aligned(chunk, boundary) for boundary in even] if chunk.trainable else even

    def _aligned(self, chunk: Chunk, boundary: int) -> int:
        """Return the nearest boundary that does not split elements which the optimizer must step together."""
        for weight, span in chunk.spans.items():
            if span.start < boundary < span.stop:
                alignment = shard_alignment(self.optimizer, weight)
                return min(span.start + round((boundary - span.start) / alignment) * alignment, span.stop)
        return boundary
