"""Writing one rank's part of a checkpoint, straight from the live tensors."""

import functools
import itertools
import json
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from highball.comm.streams import Mark, SideStream
from highball.digests import checksum
from highball.optimizer.chunks import Piece
from highball.training.checkpoint import format
from highball.training.checkpoint.storage import Storage

_TYPES = {torch.float32: "F32", torch.float64: "F64", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"}
_TYPES |= {torch.uint8: "U8", torch.int8: "I8", torch.int16: "I16", torch.int32: "I32", torch.int64: "I64"}
_stream_on = functools.cache(SideStream)  # torch deals streams from a small pool, and would soon deal one in use.


class PartWriter:
    """The state does not change during forward and backward, so `write` can run behind them without a copy of it.
    Before the state does change, `release` copies what has not been written yet; but first it waits for as
    long as the disk takes a file within every `patience` seconds, which is for runs that are short of memory."""

    def __init__(self, pieces: Sequence[Piece], device: torch.device, patience: float = 0) -> None:
        self._patience, self._drained = patience, threading.Event()
        self._stream, self._saved_at = _stream_on(device), Mark(device)
        self._unwritten = deque(_by_file(pieces))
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
                for pieces in self._unwritten:
                    pieces[:] = [piece._replace(tensor=piece.tensor.to("cpu", copy=True)) for piece in pieces]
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
                    pieces = self._unwritten.popleft()
                    data = _serialized(pieces, buffer)
                name = f"{pieces[0].kind}-{len(files):05}.safetensors"
                storage.write(f"{folder}/{name}", data)
                on_progress()
                files[name] = {
                    "bytes": len(data),
                    "checksum": checksum(data),
                    "kind": pieces[0].kind,
                    "replica": pieces[0].replica,
                    "pieces": [[p.name, p.start, len(p.tensor), *(p.cut or ())] for p in pieces],
                }
        finally:
            self.abandon()
        for name in files:
            storage.sync(f"{folder}/{name}")
            on_progress()
        storage.commit(f"{folder}/{format.MANIFEST}", format.encode_manifest({**manifest, "files": files}))


def _by_file(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """A file holds one kind, so that a reader fetches only what it needs."""
    for kind in dict.fromkeys(piece.kind for piece in pieces):
        batch: list[Piece] = []
        size = 0
        for piece in (piece for piece in pieces if piece.kind == kind):
            most = format.FILE_BYTES // piece.tensor.element_size()
            for offset in range(0, len(piece.tensor), most):
                part = piece.tensor[offset : offset + most]
                if size + part.nbytes > format.FILE_BYTES:
                    yield batch
                    batch, size = [], 0
                batch.append(piece._replace(start=piece.start + offset, tensor=part))
                size += part.nbytes
        if batch:
            yield batch


def _serialized(pieces: Sequence[Piece], buffer: torch.Tensor) -> memoryview:
    """A safetensors file, laid out in `buffer`. The library would hold the GIL for three copies, and stall training."""
    offsets = list(itertools.accumulate((piece.tensor.nbytes for piece in pieces), initial=0))
    entries = {
        f"{piece.name}@{piece.start}": {
            "dtype": _TYPES[piece.tensor.dtype],
            "shape": [len(piece.tensor)],
            "data_offsets": span,
        }
        for piece, span in zip(pieces, itertools.pairwise(offsets), strict=True)
    }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    size = len(header) + offsets[-1]
    buffer = buffer[:size] if size <= len(buffer) else torch.empty(size, dtype=torch.uint8)
    buffer[: len(header)] = torch.frombuffer(bytearray(header), dtype=torch.uint8)
    for piece, target in zip(
        pieces, buffer[len(header) :].split([piece.tensor.nbytes for piece in pieces]), strict=True
    ):
        target.copy_(piece.tensor.view(torch.uint8))
    return buffer.numpy().data
