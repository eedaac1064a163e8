"""A site's training data: sequences that it leases from the host, or its own."""

import json
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import require
from highball.data.mixture import Mixture
from highball.data.packing import DataStats, Packed, joined
from highball.data.source import Source
from highball.sites.ranges import RangeSet
from highball.sites.sequence_messages import decode_sequences

_POSITION_SECONDS = 30.0  # Between saves of the position in a site's own data.


class Batch(NamedTuple):
    sequences: Packed
    ranges: RangeSet  # Their numbers at the host. Empty for a site's own data.


class _Lease(NamedTuple):
    numbers: NDArray[np.int64]
    sequences: Packed

    def rows(self, which: Any) -> "_Lease":
        return _Lease(self.numbers[which], self.sequences.rows(which))


class LeasedSequences:
    """The sequences that have arrived and are still unused. Any thread may use it."""

    def __init__(self, seq_length: int, vocabulary: int) -> None:
        self.leases = 0  # That have arrived,
        self.received = 0  # and the sequences in them.
        self._seq_length = seq_length
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._unused: list[_Lease] = []
        self._held = RangeSet()
        self._last_taken = RangeSet()

    def __len__(self) -> int:
        with self._lock:
            return sum(len(lease.numbers) for lease in self._unused)

    def claim(self) -> tuple[RangeSet, int]:
        """Return the sequences that are unused or were taken last, and the number of leases that they came from."""
        with self._lock:
            return self._held | self._last_taken, self.leases

    def add(self, message: pb.Sequences, most: int) -> None:
        """Check and keep the reply to a request for `most` sequences."""
        ranges = RangeSet.from_message(message.ranges)
        require(ranges.size <= most, "number of sequences")
        lease = self._decode(message, ranges) if ranges else None
        with self._lock:
            self._unused += [lease] if lease else []
            self._held |= ranges
            self.leases += 1
            self.received += ranges.size

    def drop(self, revoked: RangeSet) -> None:
        with self._lock:
            if revoked & self._held:
                self._unused = [lease.rows(~revoked.contains(lease.numbers)) for lease in self._unused]
                self._held -= revoked

    def take(self, count: int) -> Batch | None:
        """Returns None if too few have arrived."""
        with self._lock:
            if sum(len(lease.numbers) for lease in self._unused) < count:
                return None
            parts = []
            while count:
                lease = self._unused.pop(0)
                if len(lease.numbers) > count:
                    self._unused.insert(0, lease.rows(slice(count, None)))
                parts.append(lease.rows(slice(count)))
                count -= len(parts[-1].numbers)
            self._last_taken = RangeSet.of_numbers(np.concatenate([part.numbers for part in parts]))
            self._held -= self._last_taken
            return Batch(joined([part.sequences for part in parts]), self._last_taken)

    def _decode(self, message: pb.Sequences, ranges: RangeSet) -> _Lease:
        sequences = decode_sequences(message, ranges.size, self._seq_length, self._vocabulary)
        numbers = np.concatenate([np.arange(part.start, part.stop) for part in ranges.ranges()])
        return _Lease(numbers, sequences)


class OwnSequences:
    """A site's own data. Its position is kept in a file, so that a restart does not begin the data again."""

    def __init__(self, mixture: Mixture, position_file: Path) -> None:
        self._mixture = mixture
        self._file = position_file
        self._saved_at = time.monotonic()
        if position_file.exists():
            mixture.seek(json.loads(position_file.read_bytes()))
        self._position = mixture.position()

    def take(self, count: int) -> Batch:
        sequences = self._mixture.take(count)
        self._position = self._mixture.position()
        if time.monotonic() - self._saved_at > _POSITION_SECONDS:
            self.save_position()
        return Batch(sequences, RangeSet())

    def save_position(self) -> None:
        self._saved_at = time.monotonic()
        draft = self._file.with_suffix(f".{threading.get_ident()}")
        draft.write_text(json.dumps(self._position))
        draft.replace(self._file)


class OrderedSource(Source):
    """What a site's trainer reads: the sequences that came with the leader's latest order."""

    name = digest = "the site's sequences"
    extent = (name, 0, 0)
    stats = DataStats()

    def __init__(self, seq_length: int) -> None:
        self._seq_length = seq_length
        self.ordered = self.peek(0)

    def take(self, count: int) -> Packed:
        assert count == len(self.ordered.tokens)
        return self.ordered

    def peek(self, count: int) -> Packed:
        """Only a dry run looks ahead, and any tokens will do for that."""
        shape = (count, self._seq_length)
        return Packed.unmasked(np.zeros(shape, np.int32))

    def first(self, limit: int) -> Packed:
        return self.peek(limit)

    def position(self) -> int:
        return 0

    def seek(self, position: int) -> None:
        """The leader keeps the position."""
