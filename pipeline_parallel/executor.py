"""Runs any schedule on one stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from highball.comm.group import Group, Transfer, wait_all
from highball.comm.streams import upload
from highball.modules.stage import Stage
from highball.optimizer.chunks import Chunk, FlatWeights
from highball.pipeline_parallel.schedules import Do, Schedule, forward_only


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
    arriving: list[Transfer] = field(default_factory=list)


class Executor:
    def __init__(
        self, stage: Stage, weights: FlatWeights, pipeline: Group, schedule: Schedule, dtype: torch.dtype
    ) -> None:
        self._stage, self._weights, self._pipeline, self._schedule, self._dtype = (
            stage,
            weights,
            pipeline,
            schedule,
            dtype,
        )
        cuda = stage.device.type == "cuda"
        self._generator = torch.cuda.default_generators[stage.device.index] if cuda else torch.default_generator
        self.device = stage.device

    def train(
        self, batches: Sequence[Sequence[MicroBatch]], objective: Objective, on_ready: Callable[[Chunk], None]
    ) -> Tensor:
        """Accumulate an update's gradients, and return this stage's share of its unscaled loss.

        `on_ready` is called for each chunk as soon as its gradient is complete.
        """

        def before_last_backward() -> None:
            self._stage.derived.pass_gradients_on()
            self._weights.announce_when_ready(on_ready)

        self._weights.zero_gradients()
        with self._stage.derived.held(batches[0][0].tokens.shape[1]):
            losses = [self._run(self._schedule, batch, objective, None) for batch in batches[:-1]]
            losses.append(self._run(self._schedule, batches[-1], objective, before_last_backward))
        self._weights.announce_the_rest()
        return torch.stack(losses).sum()

    def evaluate(self, batch: Sequence[MicroBatch]) -> Tensor:
        """The sum of the token losses on the last stage, and zero on the others."""
        with torch.no_grad(), self._stage.evaluating(), self._stage.derived.held(batch[0].tokens.shape[1]):
            return self._run(forward_only, batch, None, None)

    def rehearse(self, micro_batch: MicroBatch) -> None:
        """One forward and backward without neighbours, to have the blocks compiled."""
        flight = _InFlight(None if self._stage.first else self._boundary(micro_batch).zero_())
        objective = Objective(0, 0, 1)
        with self._stage.derived.held(micro_batch.tokens.shape[1]):
            self._forward(micro_batch, flight, objective)
            if not self._stage.last:
                flight.output_gradient = self._boundary(micro_batch).zero_()
            self._backward(flight, objective)

    def _run(
        self,
        schedule: Schedule,
        batch: Sequence[MicroBatch],
        objective: Objective | None,
        before_last_backward: Callable[[], None] | None,
    ) -> Tensor:
        pipeline = self._pipeline
        flights = [_InFlight() for _ in batch]
        loss = torch.zeros((), dtype=torch.float64, device=self._stage.device)
        sends: list[Transfer] = []
        backwards_left = len(batch)
        for do, number in schedule(pipeline.size, pipeline.index, len(batch)):
            flight = flights[number]
            match do:
                case Do.RECEIVE_ACTIVATION:
                    flight.received = self._boundary(batch[number])
                    flight.arriving.append(pipeline.receive(flight.received, pipeline.index - 1))
                case Do.FORWARD:
                    loss += self._forward(batch[number], flight, objective)
                case Do.SEND_ACTIVATION:
                    assert flight.output is not None
                    sends.append(pipeline.send(flight.output.contiguous(), pipeline.index + 1))
                case Do.RECEIVE_GRADIENT:
                    flight.output_gradient = self._boundary(batch[number])
                    flight.arriving.append(pipeline.receive(flight.output_gradient, pipeline.index + 1))
                case Do.BACKWARD:
                    assert objective is not None
                    backwards_left -= 1
                    if before_last_backward and not backwards_left:
                        before_last_backward()
                    self._backward(flight, objective)
                case Do.SEND_GRADIENT:
                    assert flight.received is not None and flight.received.grad is not None
                    sends.append(pipeline.send(flight.received.grad.contiguous(), pipeline.index - 1))
                    flight.received = None
        wait_all(sends)
        return loss

    def _forward(self, micro_batch: MicroBatch, flight: _InFlight, objective: Objective | None) -> Tensor | float:
        stage = self._stage
        wait_all(flight.arriving)
        if flight.received is not None:
            flight.received.requires_grad_(objective is not None)
        self._generator.manual_seed(micro_batch.seed)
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
        wait_all(flight.arriving)
        assert flight.output is not None and flight.output_gradient is not None
        roots, gradients = [flight.output], [flight.output_gradient]
        if flight.auxiliary is not None and flight.auxiliary.requires_grad:
            roots.append(flight.auxiliary)
            gradients.append(torch.full_like(flight.auxiliary, objective.sequence_weight * objective.scale))
        torch.autograd.backward(roots, gradients)
        flight.output = flight.output_gradient = flight.auxiliary = None

    def _boundary(self, micro_batch: MicroBatch) -> Tensor:
        return torch.empty(*micro_batch.tokens.shape, *self._stage.boundary_shape, device=self._stage.device)
