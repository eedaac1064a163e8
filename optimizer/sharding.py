"""Which replica owns which part of a chunk."""

import itertools
from collections import deque
from dataclasses import dataclass

from highball.optimizer.chunks import Chunk, Shard
from highball.optimizer.sharded_optimizer import granule


@dataclass(frozen=True)
class Sharding:
    level: int = 0  # 1 shards the masters and the optimizer's state, 2 also the gradients, 3 also the weights.
    replicas: int = 1
    replica: int = 0
    by_tensor: bool = False
    optimizer: str = "adamw"

    def divide(self, chunk: Chunk) -> None:
        if not self.level:
            return
        spans = list(chunk.spans.values()) if self.by_tensor else [slice(0, chunk.length)]
        chunk.buckets, at = [], 0
        for number, span in enumerate(spans):
            ranges = deque(itertools.pairwise(self._edges(chunk, span)))
            ranges.rotate(min(chunk.places) + number)  # Blocks are alike, so one replica would get every large shard.
            chunk.buckets.append([Shard(chunk, start, stop, at) for start, stop in ranges])
            at += chunk.buckets[-1][self.replica].length
        chunk.own = [bucket[self.replica] for bucket in chunk.buckets]

    def _edges(self, chunk: Chunk, bucket: slice) -> list[int]:
        """Even, but for those moved out of what the optimizer needs whole."""
        length = bucket.stop - bucket.start
        edges = [bucket.start + length * index // self.replicas for index in range(self.replicas + 1)]
        return [self._moved(chunk, edge) for edge in edges] if chunk.trainable else edges

    def _moved(self, chunk: Chunk, edge: int) -> int:
        for weight, span in chunk.spans.items():
            if span.start < edge < span.stop:
                unit = granule(self.optimizer, weight)
                return min(span.start + round((edge - span.start) / unit) * unit, span.stop)
        return edge
