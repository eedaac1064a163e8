"""Batches that a program supplies, through the Python API."""

from collections.abc import Callable
from typing import Any

import numpy as np

from highball.common.errors import UsageError
from highball.data.packing import Packed
from highball.data.source import Source

IGNORED = -100

# From the number of the first sequence and a count, to token ids of shape (count, seq_length), or to those and labels.
Batches = Callable[[int, int], Any]


class SuppliedSource(Source):
    """Its position is a count of sequences, so it resumes in any layout as long as the function is pure."""

    name = digest = "the supplied batches"
    extent = (name, 0, 0)

    def __init__(self, batches: Batches, length: int, vocabulary: int) -> None:
        self._batches, self._length, self._vocabulary = batches, length, vocabulary
        self._taken = 0

    def take(self, count: int) -> Packed:
        self._taken += count
        return self._read(self._taken - count, count)

    def peek(self, count: int) -> Packed:
        return self._read(self._taken, count)

    def first(self, most: int) -> Packed:
        return self._read(0, most)

    def position(self) -> int:
        return self._taken

    def seek(self, position: int) -> None:
        self._taken = position

    def _read(self, start: int, count: int) -> Packed:
        given = self._batches(start, count)
        tokens, labels = map(np.asarray, given if isinstance(given, tuple) else (given, given))
        call = f"batches({start}, {count})"
        for array in (tokens, labels):
            if array.shape != (count, self._length) or array.dtype.kind not in "iu":
                raise UsageError(
                    f"{call} gave {array.dtype} of shape {array.shape}, "
                    f"but must give integers of shape {(count, self._length)}."
                )
        if tokens.min() < 0 or tokens.max() >= self._vocabulary:
            raise UsageError(
                f"{call} gave ids from {tokens.min()} to {tokens.max()}, but the tokenizer has {self._vocabulary:,}."
            )
        counted = labels.astype(np.int64) != IGNORED
        if (labels != tokens)[counted].any():
            raise UsageError(f"{call} gave labels that are neither the token at their position nor {IGNORED}.")
        return Packed(tokens.astype(np.int32), counted)
