"""Sources of sequences."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from highball.comm.compression.mask import Mask, key_of
from highball.comm.compression.reference import permuted
from highball.data.chat import PLAIN_TEMPLATE
from highball.data.config import DataConfig
from highball.data.packing import DataStats, Packed
from highball.data.token_cache import Cached
from highball.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ORDER_BLOCK = 4096
_HELD_OUT_SHARE = 50  # One local sequence in this many,
_HELD_OUT_MOST = 8192  # up to this many.


def held_out_rows(total: int) -> int:
    """How many of a local source's last sequences are kept for evaluation, where it also serves for training."""
    return min(_HELD_OUT_MOST, max(1, total // _HELD_OUT_SHARE))


@dataclass(frozen=True)
class Order:
    """The settings that decide which sequence comes when."""

    seq_length: int
    shuffle: bool
    seed: int


class Source(ABC):
    name: str
    digest: str  # Of the content, so that ranks can compare theirs, and a resume can tell that it changed.
    stats: DataStats
    extent: tuple[str, float, float]  # A digest of the whole that it is part of, and its range of tokens there.

    @abstractmethod
    def take(self, count: int) -> Packed:
        """The next sequences. After the last, a new epoch begins."""

    @abstractmethod
    def peek(self, count: int) -> Packed: ...

    @abstractmethod
    def first(self, most: int) -> Packed:
        """The first sequences as they are stored, none of them twice."""

    @abstractmethod
    def position(self) -> Any:
        """As JSON."""

    @abstractmethod
    def seek(self, position: Any) -> None: ...

    def digest_under(self, order: Order) -> str:
        """The digest that this source had in a run with these settings."""
        return self.digest

    def seek_after_change(self, position: Any, before: Order) -> None:
        """Go on from a position that was reached under other settings, and warn of any text that will repeat."""
        self.seek(position)

    def announce(self, tokenizer: Tokenizer, seq_length: int, extent: str) -> None:
        stats = self.stats
        log.info("%s: %s (%s).", self.name, extent, "; ".join(stats.fields))
        if stats.cut_short or stats.left_out:
            log.warning(
                "%s: of %d samples, %d were cut short at --seq-length %d, and %d are left out as no answer remains.",
                *(self.name, stats.samples, stats.cut_short, seq_length, stats.left_out),
            )
        if stats.chats and not tokenizer.hf.chat_template:
            log.warning("%s has no chat template. A plain one is used, and exported with the model.", tokenizer.name)
            tokenizer.hf.chat_template = PLAIN_TEMPLATE


class LocalSource(Source):
    """A range of a cache's sequences. The order is computed as it is needed, so it takes no memory."""

    def __init__(self, name: str, cached: Cached, config: DataConfig, rows: range | None = None) -> None:
        cached.stats.refuse_if_useless(name, config.seq_length)
        self.name, self.digest, self.stats, self.cached = name, cached.digest, cached.stats, cached
        self.rows = range(cached.stats.tokens // config.seq_length) if rows is None else rows
        self.extent = (cached.digest, self.rows.start * config.seq_length, self.rows.stop * config.seq_length)
        self._config, self._taken = config, 0
        self._order: tuple[tuple[int, int], NDArray[np.int64]] | None = None

    def take(self, count: int) -> Packed:
        sequences = self.peek(count)
        self._taken += count
        return sequences

    def peek(self, count: int) -> Packed:
        places = [self._place(*divmod(number, len(self.rows))) for number in range(self._taken, self._taken + count)]
        return self._read(np.array(places, np.int64))

    def first(self, most: int) -> Packed:
        return self._read(np.arange(min(most, len(self.rows))))

    def position(self) -> int:
        return self._taken

    def seek(self, position: int) -> None:
        self._taken = position

    def seek_after_change(self, position: int, before: Order) -> None:
        config = self._config
        rows_before = self.stats.tokens // before.seq_length
        if len(self.rows) < self.stats.tokens // config.seq_length:
            rows_before -= held_out_rows(rows_before)
        epoch, done = divmod(position, max(1, rows_before))
        tokens = done * before.seq_length
        self._taken = epoch * len(self.rows) + min(len(self.rows), tokens // config.seq_length)
        if done and (before.shuffle or config.shuffle):
            share = done / rows_before
            log.warning(
                "%s: the order of the data has changed. The run goes on after token %s of this epoch, but about %.0f%% "
                "of the epoch's remaining text will repeat what was trained on, and as much waits for the next epoch.",
                *(self.name, f"{tokens:,}", 100 * share),
            )

    def _place(self, epoch: int, number: int) -> int:
        if not self._config.shuffle:
            return number
        block, offset = divmod(number, _ORDER_BLOCK)
        if self._order is None or self._order[0] != (epoch, block):
            counters = torch.arange(number - offset, min(number - offset + _ORDER_BLOCK, len(self.rows)))
            order = Mask(len(self.rows), len(self.rows), key_of(self._config.seed, "order", epoch), shuffled=True)
            self._order = (epoch, block), permuted(counters, order).numpy()
        return int(self._order[1][offset])

    def _read(self, places: NDArray[np.int64]) -> Packed:
        length = self._config.seq_length
        stored = slice(self.rows.start * length, self.rows.stop * length)
        tokens = self.cached.tokens[stored].reshape(-1, length)[places].astype(np.int32)
        if self.cached.skipped is None:
            return Packed(tokens, np.ones(tokens.shape, np.bool_))
        return Packed(tokens, ~self.cached.skipped[stored].reshape(-1, length)[places])
