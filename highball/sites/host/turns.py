"""When each fragment syncs next. With H = 8 and two fragments, the turns are at the steps 4, 8, 12, 16 and so on."""

import dataclasses
from dataclasses import dataclass

from highball.comm.compression.format import UNQUANTIZED
from highball.comm.rpc import sites_pb2 as pb
from highball.data_parallel.outer.settings import SyncSettings
from highball.sites.host.ledger import Ledger
from highball.sites.layout import settings_message

_CLOSING_BITS = 4  # At least. No later sync will send what this one loses.


@dataclass(frozen=True)
class TurnSchedule:
    total_steps: int
    lockstep: bool

    def first_turns(self, ledger: Ledger, step: int, settings: SyncSettings) -> list[pb.Turn]:
        return [
            self._turn(ledger, fragment, step + _offset(fragment + 1, settings), settings, record.syncs)
            for fragment, record in enumerate(ledger.fragments)
        ]

    def turn_after(self, ledger: Ledger, closed: pb.Turn, step: int, settings: SyncSettings, stride: float) -> pb.Turn:
        """The fragment goes to the back of the queue, so turns stay evenly spaced if H changes or a sync is late.

        `stride` is the number of the run's steps in one of a site's updates.
        """
        fragment = closed.fragment
        if closed.kind == pb.Turn.CLOSING:
            return pb.Turn(fragment=fragment, id=ledger.entries + 1, kind=pb.Turn.NONE)
        last = max(turn.step for turn in ledger.turns.values())
        gap = round(stride * (_offset(fragment + 1, settings) - _offset(fragment, settings)))
        if any(turn.kind != pb.Turn.REGULAR for turn in ledger.turns.values()):
            last = self.total_steps
        due = last + gap if self.lockstep else max(last + gap, step + 1)
        return self._turn(ledger, fragment, due, settings, closed.round + 1)

    def _turn(self, ledger: Ledger, fragment: int, step: int, settings: SyncSettings, round: int) -> pb.Turn:
        # As in a fixed job, a sync in lockstep counts only if it is applied before the run ends.
        is_regular = step + settings.sync_delay <= self.total_steps if self.lockstep else step < self.total_steps
        return pb.Turn(
            fragment=fragment,
            id=ledger.entries + 1,
            kind=pb.Turn.REGULAR if is_regular else pb.Turn.CLOSING,
            step=step if is_regular else self.total_steps,
            settings=settings_message(settings if is_regular else self._closing(settings)),
            round=round,
        )

    def _closing(self, settings: SyncSettings) -> SyncSettings:
        """The closing sync is the plain mean of the sites' weights. In lockstep it is exact, as in a fixed job."""
        bits = UNQUANTIZED if self.lockstep else max(settings.quant_bits, _CLOSING_BITS)
        return dataclasses.replace(
            settings,
            quant_bits=bits,
            topk_ratio=1.0,
            quant_stochastic=False,
            outer_lr=1.0,
            outer_momentum=0.0,
            embedding_outer_scale=1.0,
            head_outer_scale=1.0,
        )


def _offset(fragments_done: int, settings: SyncSettings) -> int:
    return fragments_done * settings.sync_steps // settings.sync_fragments
