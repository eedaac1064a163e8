"""Allreduce among members that may change. Gradients are summed in copies, so a failed sum is simply redone."""

import contextlib
import math

import torch
from torch import Tensor

from highball.comm.membership.transactions import Attempt
from highball.comm.transport.group import Group, Transfer, gathered, wait_all
from highball.common.errors import PeerError
from highball.data_parallel.mode import Context
from highball.data_parallel.screening import faults_among
from highball.optimizer.chunks import Chunk
from highball.optimizer.step import OptimizerStep, StepResult

_USUAL_NORM = 1.0  # Of the gradient of a language model's mean loss.
Sums = dict[Chunk, tuple[Tensor, Transfer]]


class AgreedSum:
    def __init__(self, context: Context, updater: OptimizerStep) -> None:
        self._context, self._updater, self._chunks = context, updater, context.weights.chunks
        self._early: Sums = {}
        self._early_group: Group | None = None
        self._bytes_sent = 0

    def start(self, chunk: Chunk) -> None:
        """In the hope that the members stay as they are. If not, the transaction finds that out."""
        self._early_group = self._early_group or self._context.groups.data
        with contextlib.suppress(PeerError):
            self._early[chunk] = self._summed(self._early_group, chunk.grad.clone())

    def step(self, update: int, loss: Tensor, tokens: int) -> tuple[StepResult, int]:
        """Nobody knows beforehand who will take part, so `loss` and the gradients are sums over `nominal_tokens`."""
        consensus = self._context.consensus
        size = torch.linalg.vector_norm(torch.stack(torch._foreach_norm([chunk.grad for chunk in self._chunks])))
        report = torch.stack([loss.double(), size.double(), loss.new_full((), tokens)])
        sums, total_loss, all_tokens = consensus.now(lambda data, left_out: self._sum(data, left_out, report))
        share = self._context.nominal_tokens / max(1, all_tokens)
        for chunk in self._chunks:
            torch.mul(sums[chunk][0], share, out=chunk.grad)
        step = self._updater.step(update, total_loss * share, [chunk.whole() for chunk in self._chunks], None)
        if self._context.groups.heterogeneous_replicas:
            for chunk, weights in consensus.now(self._equal_weights).items():
                chunk.master.copy_(weights)
        bytes_sent, self._bytes_sent = self._bytes_sent, 0
        return step, bytes_sent

    def _summed(self, data: Group, copy: Tensor) -> tuple[Tensor, Transfer]:
        self._bytes_sent += 2 * (data.size - 1) * copy.nbytes // data.size
        return copy, data.all_reduce(copy)

    def _sum(self, data: Group, left_out: frozenset[int], report: Tensor) -> Attempt[tuple[Sums, Tensor, float]]:
        sums, self._early = self._early if data is self._early_group else {}, {}
        self._early_group = None
        for chunk in reversed(self._chunks):
            if chunk not in sums:
                own = torch.zeros_like(chunk.grad) if data.index in left_out else chunk.grad.clone()
                sums[chunk] = self._summed(data, own)
        reports = {m: theirs for m, theirs in enumerate(gathered(report, data)) if m not in left_out}
        wait_all(transfer for _, transfer in sums.values())
        values = {member: theirs.tolist() for member, theirs in reports.items()}
        sizes = {member: size if math.isfinite(loss) else loss for member, (loss, size, _) in values.items()}
        if self._context.scale.can_fall:  # An overflow is no fault, and makes everyone skip.
            sizes = {m: size for m, size in sizes.items() if math.isfinite(size) or not math.isfinite(values[m][0])}
        total = torch.stack(list(reports.values())).sum(dim=0)
        faults = faults_among(sizes, _USUAL_NORM * self._context.scale.value)
        return Attempt((sums, total[0], sum(tokens for *_, tokens in values.values())), faults)

    def _equal_weights(self, data: Group, left_out: frozenset[int]) -> Attempt[dict[Chunk, Tensor]]:
        copies = {chunk: chunk.master.clone() for chunk in self._chunks}
        bytes_before = data.bytes_sent
        wait_all([data.share_parts(copy) for copy in copies.values()])
        self._bytes_sent += data.bytes_sent - bytes_before
        return Attempt(copies, {})
