"""Masks choose the positions of a vector that take part in a sync. Both sides compute them, so they are never sent."""

import hashlib
from typing import NamedTuple

MAX_LENGTH = 2**31 - 1  # Keeps position arithmetic within 64 bits.
FEISTEL_ROUNDS = 4
WORD = 0xFFFFFFFF


class Mask(NamedTuple):
    """A choice of `count` of the `length` positions of a vector.

    By default the positions are evenly spread, and the i-th is (floor(i × length / count) + key) mod length. If
    `shuffled`, the i-th is the image of i under a permutation of all positions. The permutation is a Feistel network
    keyed by `key`, applied repeatedly until the result is below `length`.

    The repr of a mask seeds the rounding noise, so renaming the class or a field would change the results of training.
    """

    length: int
    count: int  # type: ignore[assignment]
    key: int = 0
    shuffled: bool = False

    @property
    def half_bits(self) -> int:
        """The width of each half of the Feistel network."""
        return max(1, ((self.length - 1).bit_length() + 1) // 2)


def key_of(*parts: object) -> int:
    """Return a 32-bit hash of the values' repr, which is the same on every machine."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest(), "little")


def masked_count(method: str, ratio: float, length: int) -> int:
    """Return the number of positions that a mask keeps, which is at least 1."""
    if method == "random_w_replacement":
        # Draws with replacement cover a uniformly random set; this is its expected size.
        ratio = 1 - (1 - 1 / length) ** max(1, ratio * length)
    return min(length, max(1, round(ratio * length)))


def choose_mask(method: str, ratio: float, length: int, name: str, seed: int, sync: int) -> Mask:
    """Return the mask of the vector called `name` for sync number `sync`. A rolling mask moves by one each sync."""
    if length > MAX_LENGTH:
        raise ValueError(f"A mask covers at most {MAX_LENGTH} positions, but {name} has {length}.")
    count = masked_count(method, ratio, length)
    if count == length:
        return Mask(length, length)
    if method == "random_rolling":
        return Mask(length, count, (key_of(seed, name) + sync) % length)
    return Mask(length, count, key_of(seed, name, sync), shuffled=True)
