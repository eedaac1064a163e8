"""One fragment of the model at a site: its global weights, and what the site has contributed or still owes.

The local weights live on the site's ranks, which train on while a sync is applied here. So the mode's `OuterSync` is
given zeros in their place. What it makes of those is the *change*, which the leader adds to the real ones later.
"""

import threading
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import BadMessage, is_measurement, require
from highball.data_parallel.outer.aggregation import SyncResult, SyncStats
from highball.data_parallel.outer.vectors import Segment, Vector
from highball.optimizer.stateful import WEIGHTS
from highball.sites.layout import Layout, bytes_of, settings_from
from highball.sites.ranges import RangeSet

# A site whose work has not arrived for this long has drifted too far, and starts again from the global weights.
_MOST_MISSES = 8
_LONGEST_DRIFT_SECONDS = 150.0


class WrongChecksum(Exception):
    """An entry of the log has given other weights here than at the host."""


@dataclass(frozen=True)
class Work:
    """Updates that the global model does not have yet."""

    updates: int = 0
    tokens: int = 0
    ranges: RangeSet = field(default_factory=RangeSet)

    def __add__(self, other: "Work") -> "Work":
        return Work(self.updates + other.updates, self.tokens + other.tokens, self.ranges | other.ranges)


@dataclass(eq=False)
class Contribution:
    turn: pb.Turn
    snapshot: Vector
    work: Work
    header: pb.Contribution
    started_at: float = field(default_factory=time.monotonic)
    payload: Tensor | None = None
    settled_with: str = ""  # The id of the host's process that has all of it.
    attempts: int = 0


class Fragment:
    """Hold `lock` for anything but `add_work` and `held`, which must never wait for a sync's arithmetic."""

    def __init__(self, layout: Layout, number: int) -> None:
        self.number = number
        self.lock = threading.Lock()
        self.turn = pb.Turn(fragment=number)
        self.pending: Contribution | None = None  # For the current turn.
        self.change: Vector | None = None
        self.must_reset = True  # The local weights are to become the global ones. There is no `change` then.
        self.apply_at = 0  # Under --lockstep: the step after which the change is due.
        self.misses = 0
        self._layout = layout
        layout.load_kernels()
        self._segments = layout.fragments[number]
        self._outer = layout.outer(layout.mode.sync_settings(), self._zeros())
        self._outer.local_weights = {}
        self._work_lock = threading.Lock()
        self._unsent = Work()
        self._arrived_at = time.monotonic()

    @property
    def global_weights(self) -> Vector:
        return self._outer.global_weights

    @property
    def has_work(self) -> bool:
        return self._unsent.updates > 0

    def add_work(self, work: Work) -> None:
        with self._work_lock:
            self._unsent += work

    def held(self) -> RangeSet:
        with self._work_lock:
            return self._unsent.ranges | self.pending.work.ranges if self.pending else self._unsent.ranges

    def clear(self) -> None:
        """Forget everything, before a snapshot is read into `tensor`."""
        self._outer.state.clear()
        self.turn = pb.Turn(fragment=self.number)
        self._reset()

    def tensor(self, kind: str, segment: Segment) -> Tensor:
        if kind != WEIGHTS and kind not in self._outer.state:
            self._outer.state[kind] = self._zeros()
        return (self.global_weights if kind == WEIGHTS else self._outer.state[kind])[segment]

    def set_turn(self, turn: pb.Turn) -> None:
        """A contribution to the previous turn that is still pending has missed it, and its work is owed again."""
        with self._work_lock:
            if self.pending:
                self._unsent += self.pending.work
            self.pending = None
        self.turn = turn

    def take_change(self) -> tuple[Vector, bool] | None:
        """Return values for the local weights, and whether they replace them. Use them before releasing the lock."""
        change, self.change = self.change, None
        if not self.must_reset:
            return None if change is None else (change, False)
        self.must_reset = False
        with self._work_lock:
            self._unsent = Work()
        return self.global_weights, True

    def begin_contribution(self, snapshot: Vector, header: pb.Contribution) -> None:
        with self._work_lock:
            work, self._unsent = self._unsent, Work()
            known = pb.Contribution(fragment=self.number, turn_id=self.turn.id, ranges=work.ranges.edges)
            header.MergeFrom(known)
            header.updates, header.tokens = work.updates, work.tokens
            self.pending = Contribution(self.turn, snapshot, work, header)

    def compress(self, contribution: Contribution, name: str) -> None:
        """The site's name gives it rounding noise of its own."""
        self._outer.change_settings(settings_from(contribution.turn.settings))
        payload = torch.empty(sum(self._layout.payload_sizes(contribution.turn)), dtype=torch.uint8)
        sent = self._layout.split(contribution.turn, payload)
        values, base = self._outer.pseudo_gradient(contribution.snapshot)
        for span, part in sent.payloads:
            sent.codec.encode(span, span.of(values), span.of(base), (name, 0), part)
        contribution.header.checksum = zlib.crc32(bytes_of(payload))
        contribution.payload = payload

    def apply(self, sync: pb.Sync, payload: Tensor, share: pb.Share | None) -> None:
        """Apply the sync of the current turn. `share` tells what became of this site's contribution, if it arrived."""
        turn = sync.turn
        require(is_measurement(sync.lr, sync.momentum), "outer learning rate")
        require(turn.settings.outer_momentum or not sync.momentum, "outer momentum")
        self._outer.change_settings(settings_from(turn.settings))
        contribution = self.pending if share else None
        if contribution:
            with self._work_lock:
                self.pending = None
            self.misses = 0
            self._arrived_at = time.monotonic()
        else:
            self.misses += 1
        has_drifted = self.misses >= _MOST_MISSES and time.monotonic() - self._arrived_at > _LONGEST_DRIFT_SECONDS
        if (share and share.outcome == pb.Share.REJECTED) or has_drifted or turn.kind == pb.Turn.CLOSING:
            self._reset()
        if len(payload):
            self._step(sync, payload, contribution)
            if list(sync.checksums) != list(_checksums(self.global_weights.values())):
                raise WrongChecksum
        self.apply_at = turn.step + turn.settings.sync_delay if contribution else 0

    def _step(self, sync: pb.Sync, payload: Tensor, contribution: Contribution | None) -> None:
        outer = self._outer
        step = self._layout.outer_step(sync, self._layout.split(sync.turn, payload))
        try:
            if self.must_reset:
                outer.outer_step(step, outer.global_weights, outer.state)
                return
            outer.local_weights = self.change = self.change or self._zeros()
            if contribution and contribution.payload is not None:
                sent = self._layout.split(sync.turn, contribution.payload)
                outer.apply(SyncResult(step, SyncStats(0, 0), sent), contribution.snapshot)
            else:
                outer.follow(step)
        except ValueError as error:
            raise BadMessage(f"A sync from the host cannot be decoded: {error}") from None
        finally:
            outer.local_weights = {}

    def _reset(self) -> None:
        for kind, vector in self._outer.state.items():
            if kind not in self._layout.global_kinds:
                for values in vector.values():
                    values.zero_()
        with self._work_lock:
            self.pending = None
            self._unsent = Work()
        self.change = None
        self.must_reset = True
        self.apply_at = 0
        self._arrived_at = time.monotonic()

    def _zeros(self) -> Vector:
        return {segment: torch.zeros(segment.length) for segment in self._segments}


def _checksums(tensors: Iterable[Tensor]) -> Iterable[int]:
    return (zlib.crc32(bytes_of(values)) for values in tensors)
