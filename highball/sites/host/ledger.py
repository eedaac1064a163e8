"""The run's progress, as far as the log holds it. It follows from the entries alone, so a restart rebuilds it."""

import functools
import math
import operator
from collections import Counter

from highball.comm.rpc import sites_pb2 as pb
from highball.sites.ranges import RangeSet

_MAX_LOSS_POINTS = 400


def used_shares(entry: pb.Entry) -> list[pb.Share]:
    return [share for share in entry.shares if share.outcome != pb.Share.REJECTED]


def loss_of(entry: pb.Entry) -> float | None:
    """The mean loss of the contributors' last updates, if there is one."""
    contributions = [share.contribution for share in used_shares(entry)]
    measured = [each for each in contributions if each.loss_tokens and math.isfinite(each.loss)]
    tokens = sum(each.loss_tokens for each in measured)
    return sum(each.loss * each.loss_tokens for each in measured) / tokens if tokens else None


class Ledger:
    """A sequence is *committed* once a sync of every fragment has covered it.

    Its tokens count once, in equal parts for each fragment, and for the site that first brought it to that fragment.
    """

    def __init__(self, state: pb.LedgerState, seq_length: int) -> None:
        self._seq_length = seq_length
        self.entries = state.entries
        self.step = state.step
        self.plan = state.plan
        self.turns = {turn.fragment: turn for turn in state.turns}
        self.fragments = list(state.fragments)
        self.covered = [RangeSet(list(record.covered)) for record in state.fragments]
        self.committed = functools.reduce(operator.and_, self.covered)
        self.losses = list(state.losses)
        self._fragment_tokens = Counter(dict(state.fragment_tokens))
        self._earlier_tokens = state.earlier_tokens

    @property
    def finished(self) -> bool:
        return bool(self.turns) and all(turn.kind == pb.Turn.NONE for turn in self.turns.values())

    @property
    def tokens_by_site(self) -> dict[str, int]:
        return {name: tokens // len(self.fragments) for name, tokens in sorted(self._fragment_tokens.items())}

    @property
    def tokens(self) -> int:
        return self._earlier_tokens + sum(self.tokens_by_site.values())

    @property
    def recent_names(self) -> set[str]:
        """The sites that took part in any fragment's last sync."""
        return {name for record in self.fragments for name in record.names}

    def apply(self, entry: pb.Entry) -> None:
        assert entry.number == self.entries + 1
        self.entries = entry.number
        self.step = max(self.step, entry.step)
        self.turns |= {turn.fragment: turn for turn in entry.turns}
        if entry.HasField("plan"):
            self.plan = entry.plan
            return
        fragment = entry.sync.turn.fragment
        names = [share.name for share in entry.shares]
        self.fragments[fragment] = pb.FragmentRecord(step=entry.step, names=names, syncs=entry.sync.turn.round + 1)
        for share in used_shares(entry):
            new = RangeSet(list(share.contribution.ranges)) - self.covered[fragment]
            self.covered[fragment] |= new
            tokens = share.contribution.tokens if share.own_data else new.size * self._seq_length
            self._fragment_tokens[share.name] += tokens
        self.committed = functools.reduce(operator.and_, self.covered)
        if (loss := loss_of(entry)) is not None:
            self._note_loss(pb.LossPoint(step=entry.step, loss=loss))

    def state(self) -> pb.LedgerState:
        state = pb.LedgerState(
            entries=self.entries,
            step=self.step,
            plan=self.plan,
            turns=self.turns.values(),
            fragments=self.fragments,
            fragment_tokens=self._fragment_tokens,
            losses=self.losses,
            earlier_tokens=self._earlier_tokens,
        )
        for record, covered in zip(state.fragments, self.covered, strict=True):
            record.covered[:] = covered.edges
        return state

    def _note_loss(self, point: pb.LossPoint) -> None:
        """Keep a bounded number of points, evenly spread, of which the last is the latest."""
        if len(self.losses) > 1:
            spacing = (point.step - self.losses[0].step) / _MAX_LOSS_POINTS
            if self.losses[-1].step - self.losses[-2].step <= spacing:
                self.losses.pop()
        self.losses.append(point)
        if len(self.losses) > _MAX_LOSS_POINTS:
            self.losses = [*self.losses[:-1:2], point]
