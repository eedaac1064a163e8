"""Writing one rank's part of a checkpoint, straight from the live tensors."""

import functools
import itertools
import json
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from highball.comm.transport.streams import Mark, SideStream
from highball.common.digests import checksum
from highball.optimizer.stateful import TensorShard
from highball.training.checkpoints import format
from highball.training.checkpoints.storage import Storage

_TYPES = {torch.float32: "F32", torch.float64: "F64", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"}
_TYPES |= {torch.uint8: "U8", torch.int8: "I8", torch.int16: "I16", torch.int32: "I32", torch.int64: "I64"}
_stream_on = functools.cache(SideStream)  # torch deals streams from a small pool, and would soon deal one in use.


class PartWriter:
    """The state does not change during forward and backward, so `write` can run behind them without a copy of it.
    Before the state does change, `release` copies what has not been written yet; but first it waits for as
    long as the disk takes a file within every `patience` seconds, which is for runs that are short of memory."""

    def __init__(self, shards: Sequence[TensorShard], device: torch.device, patience: float = 0) -> None:
        self._patience, self._drained = patience, threading.Event()
        self._stream, self._saved_at = _stream_on(device), Mark(device)
        self._unwritten = deque(_by_file(shards))
        self._live = True
        self._lock = threading.Lock()
        self._writer_may_go_on = threading.Event()
        self._writer_may_go_on.set()

    def release(self) -> None:
        if not self._live:
            return
        left = None
        while left != (left := len(self._unwritten)) and not self._drained.wait(self._patience):
            pass
        self._writer_may_go_on.clear()  # Python's locks are not fair.
        try:
            with self._lock:
                for shards in self._unwritten:
                    shards[:] = [shard._replace(tensor=shard.tensor.to("cpu", copy=True)) for shard in shards]
                self._live = False
        finally:
            self._writer_may_go_on.set()

    def abandon(self) -> None:
        with self._lock:
            self._unwritten.clear()
        self._drained.set()

    def write(self, storage: Storage, folder: str, manifest: format.Manifest, on_progress: Callable[[], None]) -> None:
        files: dict[str, Any] = {}
        buffer = torch.empty(format.FILE_BYTES + (1 << 20), dtype=torch.uint8)
        try:
            while self._unwritten:
                self._writer_may_go_on.wait()
                with self._lock, self._stream.after(self._saved_at):
                    shards = self._unwritten.popleft()
                    data = _serialized(shards, buffer)
                name = f"{shards[0].kind}-{len(files):05}.safetensors"
                storage.write(f"{folder}/{name}", data)
                on_progress()
                files[name] = {
                    "bytes": len(data),
                    "checksum": checksum(data),
                    "kind": shards[0].kind,
                    "replica": shards[0].replica,
                    "pieces": [[p.name, p.start, len(p.tensor), *(p.shard_spec or ())] for p in shards],
                }
        finally:
            self.abandon()
        for name in files:
            storage.sync(f"{folder}/{name}")
            on_progress()
        storage.commit(f"{folder}/{format.MANIFEST}", format.encode_manifest({**manifest, "files": files}))


def _by_file(shards: Sequence[TensorShard]) -> Iterator[list[TensorShard]]:
    """A file holds one kind, so that a reader fetches only what it needs."""
    for kind in dict.fromkeys(shard.kind for shard in shards):
        batch: list[TensorShard] = []
        size = 0
        for shard in (shard for shard in shards if shard.kind == kind):
            most = format.FILE_BYTES // shard.tensor.element_size()
            for offset in range(0, len(shard.tensor), most):
                part = shard.tensor[offset : offset + most]
                if size + part.nbytes > format.FILE_BYTES:
                    yield batch
                    batch, size = [], 0
                batch.append(shard._replace(start=shard.start + offset, tensor=part))
                size += part.nbytes
        if batch:
            yield batch


def _serialized(shards: Sequence[TensorShard], buffer: torch.Tensor) -> memoryview:
    """A safetensors file, laid out in `buffer`. The library would hold the GIL for three copies, and stall training."""
    offsets = list(itertools.accumulate((shard.tensor.nbytes for shard in shards), initial=0))
    entries = {
        f"{shard.name}@{shard.start}": {
            "dtype": _TYPES[shard.tensor.dtype],
            "shape": [len(shard.tensor)],
            "data_offsets": span,
        }
        for shard, span in zip(shards, itertools.pairwise(offsets), strict=True)
    }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    size = len(header) + offsets[-1]
    buffer = buffer[:size] if size <= len(buffer) else torch.empty(size, dtype=torch.uint8)
    buffer[: len(header)] = torch.frombuffer(bytearray(header), dtype=torch.uint8)
    for shard, target in zip(
        shards, buffer[len(header) :].split([shard.tensor.nbytes for shard in shards]), strict=True
    ):
        target.copy_(shard.tensor.view(torch.uint8))
    return buffer.numpy().data
