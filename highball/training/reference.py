"""The log-probabilities that a run's starting model gives to the answers of its pairs.

A run never holds a second model. If only adapters train and they began at zero, the `Executor` switches them off to get
the starting model. Any other run scores its pairs once, before its first update, and keeps the results in a table.

Checkpoints store that as a safetensors file. It holds a `version`, the pairs' `keys`, which are 64-bit digests of their
tokens in rising order, and two `log_probs` for each.
"""

import dataclasses
import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from highball.common.errors import UsageError
from highball.common.text import counted, duration
from highball.data.data import Data
from highball.data.mixture import Mixture
from highball.data.packing import Packed, joined
from highball.data.source import PairSource
from highball.modules.config import ModelConfig

log = logging.getLogger(__name__)

# What a run's reference is. Checkpoints store these names.
ADAPTERS_OFF = "adapters off"
MODEL = "model"  # The table is of --model-name, which can be loaded again for more pairs.
CHECKPOINT = "checkpoint"  # It is of an earlier run's weights, which may be gone.

TABLE_FILE = "reference.safetensors"  # Among a run's files.

_VERSION = 1
_PAIRS_AT_ONCE = 256
_SECONDS_BETWEEN_LINES = 30.0


def reference_of_new_run(settings: ModelConfig) -> str:
    """Return the reference of a run that begins from --model-name."""
    return ADAPTERS_OFF if settings.lora_rank and not settings.lora_train else MODEL


def keeps_table(reference: str | None) -> bool:
    return reference in (MODEL, CHECKPOINT)


class ReferenceTable:
    """Two log-probabilities for each pair. A pair is found by a digest of its tokens, so its place does not matter."""

    def __init__(self, stored: bytes | None = None) -> None:
        self._keys = np.zeros(0, np.uint64)  # In rising order.
        self._log_probs = np.zeros((0, 2), np.float32)
        if stored:
            arrays = safetensors.numpy.load(stored)
            if arrays["version"][0] > _VERSION:
                raise UsageError("The run's reference was stored by a later version of Highball. Upgrade.")
            self._keys, self._log_probs = arrays["keys"], arrays["log_probs"]

    def stored(self) -> bytes:
        return safetensors.numpy.save(
            {"version": np.array([_VERSION]), "keys": self._keys, "log_probs": self._log_probs}
        )

    def lacks(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        if not len(self._keys):
            return np.ones(len(keys), np.bool_)
        return self._keys[self._places_of(keys)] != keys

    def add(self, keys: NDArray[np.uint64], log_probs: NDArray[np.float32]) -> None:
        """A pair that the table has keeps its values."""
        keys, firsts = np.unique(keys, return_index=True)
        is_new = self.lacks(keys)
        places = np.searchsorted(self._keys, keys[is_new])
        self._keys = np.insert(self._keys, places, keys[is_new])
        self._log_probs = np.insert(self._log_probs, places, log_probs[firsts[is_new]], axis=0)

    def attached(self, pairs: Packed) -> Packed:
        """Return the pairs with their `reference`. That of filler means nothing."""
        keys = keys_of(pairs)
        assert not (self.lacks(keys) & pairs.counted.any(axis=(1, 2))).any(), "A pair was never scored."
        return dataclasses.replace(pairs, reference=self._log_probs[self._places_of(keys)])

    def _places_of(self, keys: NDArray[np.uint64]) -> NDArray[np.intp]:
        return np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)


def keys_of(pairs: Packed) -> NDArray[np.uint64]:
    """Return a digest of each pair. It leaves out the padding, so it does not depend on --seq-length."""
    ends = (pairs.counted * np.arange(1, pairs.counted.shape[-1] + 1, dtype=np.int32)).max(axis=-1)
    digests = []
    for tokens, counted_tokens, (chosen_end, rejected_end) in zip(pairs.tokens, pairs.counted, ends, strict=True):
        marked = np.where(counted_tokens, ~tokens, tokens).astype("<i4")
        content = [np.array([chosen_end], "<i4"), marked[0, :chosen_end], marked[1, :rejected_end]]
        digests.append(hashlib.blake2b(np.concatenate(content).tobytes(), digest_size=8).digest())
    return np.frombuffer(b"".join(digests), "<u8")


class UnscoredPairs:
    """The distinct pairs of a run's data that its table lacks, numbered from 0.

    With `upcoming`, only so many of the next training pairs are wanted. The held-out pairs always are.
    """

    def __init__(self, table: ReferenceTable, data: Data, upcoming: int | None = None) -> None:
        self._table = table
        self._readers: list[Callable[[NDArray[np.int64]], Packed]] = []
        wanted = []
        for source, rows in _training_rows(data.train, upcoming):
            self._readers.append(source.read)
            wanted.append(rows)
        if data.evaluation is not None:
            self._readers.append(data.evaluation.rows)
            wanted.append(np.arange(len(data.evaluation.tokens)))
        self._places = np.concatenate([np.c_[np.full(len(rows), index), rows] for index, rows in enumerate(wanted)])
        blocks = _blocks(len(self._places), _PAIRS_AT_ONCE)
        keys = np.concatenate([np.zeros(0, np.uint64), *(keys_of(self.read(block)) for block in blocks)])
        firsts = np.sort(np.unique(keys, return_index=True)[1])
        firsts = firsts[table.lacks(keys[firsts])]
        self._places = self._places[firsts]  # For each pair, its reader and its row there.
        self._keys = keys[firsts]

    def __len__(self) -> int:
        return len(self._places)

    def read(self, numbers: Sequence[int] | NDArray[np.int64]) -> Packed:
        """The numbers must rise."""
        readers, rows = self._places[numbers].T
        return joined([self._readers[index](rows[readers == index]) for index in np.unique(readers)])

    def add(self, numbers: Sequence[int] | NDArray[np.int64], log_probs: NDArray[np.float32]) -> None:
        """Put the results for these pairs into the table."""
        if not np.isfinite(log_probs).all():
            raise UsageError("The starting model gives a pair a probability of NaN or zero. Try --precision fp32.")
        self._table.add(self._keys[numbers], log_probs)

    def score_all(self, log_probs_of: Callable[[Packed], NDArray[np.float32]], at_once: int) -> None:
        """Complete the table, with a function that runs the starting model on up to `at_once` pairs."""
        progress = ScoringProgress(len(self))
        results = []
        for block in _blocks(len(self), at_once):
            results.append(log_probs_of(self.read(block)))
            progress.show(int(block[-1]) + 1)
        self.add(np.arange(len(self)), np.concatenate(results))


class ScoringProgress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._began_at = self._shown_at = time.monotonic()
        log.info("Scoring %s with the starting model, which is the reference.", counted(total, "pair"))

    def show(self, done: int) -> None:
        now = time.monotonic()
        if done == self._total:
            log.info("Scored them in %s. The run keeps the results.", duration(now - self._began_at))
        elif done and now - self._shown_at > _SECONDS_BETWEEN_LINES:
            self._shown_at = now
            left = (now - self._began_at) * (self._total - done) / done
            log.info("Scored %s of %s pairs; %s left.", f"{done:,}", f"{self._total:,}", duration(left))


def cannot_score(count: int, why: str) -> UsageError:
    return UsageError(
        f"The run has kept no reference for {counted(count, 'pair')} of this data, and {why}. Use the data and the "
        "--seq-length that it began with, or export its model and begin a new run from that."
    )


def _training_rows(mixture: Mixture, upcoming: int | None) -> Iterator[tuple[PairSource, NDArray[np.int64]]]:
    counts = mixture.upcoming_by_source(upcoming) if upcoming is not None else [None] * len(mixture.sources)
    for source, count in zip(mixture.sources, counts, strict=True):
        assert isinstance(source, PairSource)
        wants_all = count is None or count >= len(source.rows)
        yield source, np.arange(len(source.rows)) if wants_all else source.upcoming_rows(count or 0)


def _blocks(count: int, size: int) -> Iterator[NDArray[np.int64]]:
    return (np.arange(start, min(count, start + size)) for start in range(0, count, size))
