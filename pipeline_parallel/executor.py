"""Runs any schedule on one stage."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from highball.comm.transport.group import Transfer, wait_all
from highball.comm.transport.groups import Groups
from highball.comm.transport.streams import generator_of, upload
from highball.common.timeline import span
from highball.modules.products import Deferred
from highball.modules.stage import Stage
from highball.optimizer.chunks import Chunk
from highball.optimizer.flat import FlatWeights, Pass
from highball.pipeline_parallel.boundary import Boundary
from highball.pipeline_parallel.schedules import Action, Do, Schedule, forward_only


@dataclass(frozen=True)
class Objective:
    """What backward differentiates: scale × (token_weight × Σ token losses + sequence_weight × Σ auxiliary losses)."""

    token_weight: float
    sequence_weight: float
    scale: float


@dataclass
class MicroBatch:
    tokens: Tensor  # (sequences, length), on the host.
    counted: Tensor  # Like tokens; true where predicting that token counts in the loss.
    seed: int = 0  # Of its dropout, so that no generator's state need be saved.


@dataclass
class _InFlight:
    received: Tensor | None = None
    output: Tensor | None = None
    output_gradient: Tensor | None = None
    auxiliary: Tensor | None = None
    arriving: Callable[[], Tensor] | None = None
    leaving: Transfer | None = None

    def arrived(self) -> Tensor | None:
        arriving, self.arriving = self.arriving, None
        return arriving() if arriving else None


class Executor:
    """Make it after the DP mode, which may have given the weights a tour."""

    def __init__(
        self,
        stage: Stage,
        weights: FlatWeights,
        groups: Groups,
        schedule: Schedule,
        dtype: torch.dtype,
        bits: tuple[int | None, int | None] = (None, None),
    ) -> None:
        self._stage, self._weights, self._schedule, self._dtype = stage, weights, schedule, dtype
        self._groups, self._observer, self.device = groups, weights.observer, stage.device
        self.in_lockstep = weights.sharding.level == 3  # Every replica must then run as many forward passes.
        stage.runner.listener = self._observer.reach if self._observer else None
        defers = any(do is Do.WEIGHT_GRADIENT for do, _ in schedule(groups.pipeline.size, groups.pipeline.index, 1))
        self._deferred = Deferred(stage.blocks, weights.gradients, dtype) if defers else None
        width = stage.boundary_shape[-1]
        self._activations = Boundary(groups.pipeline, groups.tensor, 1, width, self.device, bits[0])
        self._gradients = Boundary(groups.pipeline, groups.tensor, -1, width, self.device, bits[1])
        self._uncompressed = Boundary(groups.pipeline, groups.tensor, 1, width, self.device)

    def train(
        self, batches: Sequence[Sequence[MicroBatch]], objective: Objective, on_ready: Callable[[Chunk], None]
    ) -> Tensor:
        """Accumulate an update's gradients, and return this stage's share of its unscaled loss.

        `on_ready` is called for each chunk as soon as its gradient is complete.
        """

        def before_last_backward() -> None:
            self._stage.derived.pass_gradients_on()
            if not self._deferred:
                self._weights.announce_when_ready(on_ready)

        self._weights.zero_gradients()
        with self._stage.derived.held(batches[0][0].tokens.shape[1]):
            losses = [self._run(self._schedule, batch, objective, None) for batch in batches[:-1]]
            losses.append(self._run(self._schedule, batches[-1], objective, before_last_backward))
        if self._deferred:
            self._weights.announce_when_ready(on_ready)
        self._weights.announce_the_rest()
        return torch.stack(losses).sum()

    def evaluate(self, batch: Sequence[MicroBatch]) -> Tensor:
        """The sum of the token losses on the last stage, and zero on the others."""
        with torch.no_grad(), self._stage.evaluating(), self._stage.derived.held(batch[0].tokens.shape[1]):
            return self._run(forward_only, batch, None, None)

    def rehearse(self, micro_batch: MicroBatch) -> None:
        """One forward and backward without neighbours, to have the blocks compiled."""

        def zeros() -> Tensor:
            return torch.zeros(self._shape(micro_batch), device=self.device)

        flight = _InFlight(arriving=None if self._stage.first else zeros)
        objective = Objective(0, 0, 1)
        if self._observer:
            self._observer.begin(self._stage.runner.route(), [Pass.FORWARD, Pass.BACKWARD], rehearsal=True)
        try:
            with self._stage.derived.held(micro_batch.tokens.shape[1]):
                self._forward(micro_batch, flight, objective)
                self._end_pass()
                flight.arriving = None if self._stage.last else zeros
                self._backward(flight, objective)
                self._end_pass()
        finally:
            if self._deferred:
                self._deferred.forget()

    def _run(
        self,
        schedule: Schedule,
        batch: Sequence[MicroBatch],
        objective: Objective | None,
        before_last_backward: Callable[[], None] | None,
    ) -> Tensor:
        pipeline = self._groups.pipeline
        activations = self._activations if objective else self._uncompressed
        actions = schedule(pipeline.size, pipeline.index, len(batch))
        self._begin_passes(actions, training=objective is not None)
        flights = [_InFlight() for _ in batch]
        loss = torch.zeros((), dtype=torch.float64, device=self.device)
        returning: deque[Transfer] = deque()
        for do, number in actions:
            flight = flights[number]
            match do:
                case Do.RECEIVE_ACTIVATION:
                    flight.arriving = activations.receive(self._shape(batch[number]))
                case Do.FORWARD:
                    while len(returning) > pipeline.size:  # These have long arrived, and need not be kept.
                        returning.popleft().wait()
                    with span("forward"):
                        loss += self._forward(batch[number], flight, objective)
                        self._end_pass()
                case Do.SEND_ACTIVATION:
                    assert flight.output is not None
                    flight.leaving = activations.send(flight.output)
                case Do.RECEIVE_GRADIENT:
                    flight.arriving = self._gradients.receive(self._shape(batch[number]))
                case Do.BACKWARD:
                    assert objective is not None
                    if before_last_backward and number == len(batch) - 1:
                        before_last_backward()
                    with span("backward"):
                        self._backward(flight, objective)
                        self._end_pass()
                case Do.SEND_GRADIENT:
                    assert flight.received is not None and flight.received.grad is not None
                    returning.append(self._gradients.send(flight.received.grad))
                    flight.received = None
                case Do.WEIGHT_GRADIENT:
                    assert self._deferred is not None
                    with span("weight gradients"):
                        self._deferred.catch_up()
        wait_all([*(flight.leaving for flight in flights if flight.leaving), *returning])
        return loss

    def _begin_passes(self, actions: Sequence[Action], training: bool) -> None:
        if self._observer:
            kinds = {Do.FORWARD: Pass.FORWARD if training else Pass.EVALUATION, Do.BACKWARD: Pass.BACKWARD}
            self._observer.begin(self._stage.runner.route(), [kinds[do] for do, _ in actions if do in kinds], False)

    def _end_pass(self) -> None:
        if self._observer:
            self._observer.end_pass()

    def _forward(self, micro_batch: MicroBatch, flight: _InFlight, objective: Objective | None) -> Tensor | float:
        stage = self._stage
        flight.received = flight.arrived()
        if flight.received is not None:
            flight.received.requires_grad_(objective is not None)
        generator_of(self.device).manual_seed(micro_batch.seed)
        with torch.autocast(stage.device.type, self._dtype, enabled=self._dtype != torch.float32):
            hidden, flight.auxiliary = stage.forward(upload(micro_batch.tokens, stage.device), flight.received)
        loss: Tensor | float = 0.0
        if objective is not None and flight.auxiliary is not None:
            loss = flight.auxiliary.detach().double() * objective.sequence_weight
        if not stage.last:
            flight.output = hidden.float()  # The residual stream is fp32 under autocast too.
            return loss
        # Position i predicts token i + 1. The head's gradient is taken here and now, so that no logits are kept.
        rows, columns = micro_batch.counted[:, 1:].nonzero(as_tuple=True)
        targets = upload(micro_batch.tokens[rows, columns + 1], stage.device)
        predicting = hidden.flatten(0, 1).index_select(0, upload(rows * hidden.shape[1] + columns, stage.device))
        if objective is None:
            return stage.head.loss(predicting, targets, self._dtype)
        weight = objective.token_weight * objective.scale
        total, flight.output_gradient = stage.head.loss_and_gradient(
            predicting.detach(), targets, self._dtype, weight, self._weights.gradients
        )
        flight.output = predicting
        return loss + total * objective.token_weight

    def _backward(self, flight: _InFlight, objective: Objective) -> None:
        if flight.arriving:
            flight.output_gradient = flight.arrived()
        if flight.leaving:
            flight.leaving.wait()
        if self._deferred:
            self._deferred.begin_backward()
        assert flight.output is not None and flight.output_gradient is not None
        roots, gradients = [flight.output], [flight.output_gradient]
        if flight.auxiliary is not None and flight.auxiliary.requires_grad:
            roots.append(flight.auxiliary)
            gradients.append(torch.full_like(flight.auxiliary, objective.sequence_weight * objective.scale))
        torch.autograd.backward(roots, gradients)
        flight.output = flight.output_gradient = flight.auxiliary = None

    def _shape(self, micro_batch: MicroBatch) -> tuple[int, ...]:
        return (*micro_batch.tokens.shape, *self._stage.boundary_shape)
