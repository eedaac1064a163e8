"""Several sources as one, sequence by sequence, in exact proportion to their weights."""

import logging
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from highball.data.packing import Packed, joined
from highball.data.source import Order, Source

log = logging.getLogger(__name__)


class Mixture:
    def __init__(self, sources: Sequence[Source], weights: Sequence[float]) -> None:
        self.sources = list(sources)
        self.taken = 0
        self.weights = [Fraction(str(weight)) for weight in weights]

    def take(self, count: int) -> Packed:
        sequences = self._mixed(count, lambda source, share: source.take(share))
        self.taken += count
        return sequences

    def peek(self, count: int) -> Packed:
        """Sequences like the next ones, without taking them: exactly those, up to the end of a stream's window."""
        return self._mixed(count, lambda source, share: source.peek(share))

    def first(self, most: int) -> Packed:
        """Each source's first sequences, up to its share of `most`."""
        shares = [max(1, round(most * weight / sum(self.weights))) for weight in self.weights]
        return joined([source.first(share) for source, share in zip(self.sources, shares, strict=True)])

    def position(self) -> dict[str, Any]:
        return {"taken": self.taken, "sources": [[source.digest, source.position()] for source in self.sources]}

    def seek(self, position: dict[str, Any], changed_from: Order | None = None) -> None:
        """`changed_from` holds the settings under which the position was reached, if they were others."""
        self.taken = position["taken"]
        saved = list(position["sources"])
        for source in self.sources:
            digest = source.digest_under(changed_from) if changed_from else source.digest
            found = next((entry for entry in saved if entry[0] == digest), None)
            if found is None:
                log.warning(
                    "%s is not data that the checkpoint was trained on, or is packed for another --seq-length. "
                    "So it starts at its beginning, and any of it that was trained on repeats.",
                    source.name,
                )
                continue
            saved.remove(found)
            if changed_from:
                source.seek_after_change(found[1], changed_from)
            else:
                source.seek(found[1])

    def _mixed(self, count: int, get: Callable[[Source, int], Packed]) -> Packed:
        turns = np.array([self._whose_turn(number) for number in range(self.taken, self.taken + count)])
        by_source = joined([get(source, int((turns == index).sum())) for index, source in enumerate(self.sources)])
        order = np.argsort(np.argsort(turns, kind="stable"))
        return Packed(by_source.tokens[order], by_source.counted[order])

    def _whose_turn(self, number: int) -> int:
        """The first source takes its share of the numbers, evenly spaced; the others divide the rest likewise."""
        for index, weight in enumerate(self.weights[:-1]):
            share = weight / sum(self.weights[index:])
            before = round(number * share + Fraction(1, 1 << 40))
            if round((number + 1) * share + Fraction(1, 1 << 40)) > before:
                return index
            number -= before
        return len(self.weights) - 1
