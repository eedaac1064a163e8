"""What one machine of a chained pipeline does between updates.

Every stage syncs its own segments with the host, as a site's leader does. One of them, the leading stage, also leases
the sequences, and begins each update by sending them to the others.
"""

from contextlib import suppress

from google.protobuf.message import DecodeError

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import BadMessage, require
from highball.comm.transport.group import ConnectionLost
from highball.data_parallel.outer.batch_pacer import BatchPacer
from highball.sites.ranges import RangeSet
from highball.sites.sequence_messages import decode_sequences, encode_sequences
from highball.sites.site.chain_link import ChainLink
from highball.sites.site.leader import Leader
from highball.sites.site.ranks import SiteRanks
from highball.sites.site.reports import Reports
from highball.sites.site.sequences import Batch, LeasedSequences
from highball.sites.site.session import Session


class StageLeader(Leader):
    def __init__(
        self,
        link: ChainLink,
        session: Session,
        reports: Reports,
        ranks: SiteRanks,
        total_steps: int,
        seq_length: int,
        vocabulary: int,
    ) -> None:
        self._link = link
        self._vocabulary = vocabulary
        self._is_connected = False
        self._unfinished: Batch | None = None  # Of an update that broke off,
        self._unfinished_step = 0  # and the step at which it would have ended.
        data = LeasedSequences(seq_length, vocabulary) if link.is_leading else None
        pacer = BatchPacer(link.assignment.sequences, replicas=1)
        super().__init__(session, reports, ranks, pacer, data, total_steps, seq_length)

    def update_failed(self, reason: str) -> None:
        """The pipeline takes the same sequences again, once it is whole."""
        self._link.close(reason)
        assert self._training is not None
        order, self._unfinished, _ = self._training
        self._unfinished_step = order.step
        self._training = None

    def _current_step(self, directive: pb.Directive) -> int:
        """If an update broke off after some stage had finished it, all count it as taken."""
        self._step = max(self._step, min(directive.assignment.step, self._total_steps))
        if self._unfinished and self._session.lockstep and self._step >= self._unfinished_step:
            self._count_as_trained(self._unfinished)
            self._unfinished = None
        self._is_connected = self._link.connect(directive.assignment)
        step = super()._current_step(directive)
        may_end = self._link.is_leading or self._step >= self._total_steps  # An order may still be on its way.
        return step if may_end else min(step, self._total_steps - 1)

    def _next_update(self, directive: pb.Directive) -> tuple[int, Batch] | None:
        if self._is_connected:
            with suppress(ConnectionLost):  # The host hears of that, and begins a new generation.
                return self._begin_update(directive) if self._link.is_leading else self._take_order()
        self._wait(directive.assignment.waiting)
        return None

    def _begin_update(self, directive: pb.Directive) -> tuple[int, Batch] | None:
        if not directive.assignment.ready:
            return None
        update = (self._next_step(directive), self._unfinished) if self._unfinished else super()._next_update(directive)
        if update:
            step, self._unfinished = update
            self._unfinished_step = step
            sequences = encode_sequences(self._unfinished.sequences, RangeSet())
            self._link.send_order(pb.StageOrder(step=step, sequences=sequences))
            self._unfinished = None
        return update

    def _take_order(self) -> tuple[int, Batch] | None:
        data = self._link.take_order()
        if data is None:
            return None
        try:
            order = pb.StageOrder.FromString(data)
        except DecodeError:
            raise BadMessage("The leading stage's order cannot be decoded.") from None
        require(0 < order.step <= self._total_steps, "step")
        sequences = decode_sequences(order.sequences, self._pacer.full, self._seq_length, self._vocabulary)
        return order.step, Batch(sequences, RangeSet())
