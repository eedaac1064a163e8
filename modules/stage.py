"""A slice of a stock transformers model.

The model's own `forward` runs on every stage, so masks, positions and scales stay the family's own. Blocks before the
stage hand back the received activation, and the block after it (or the head) stops the pass with its input.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, masking_utils

from highball.common.errors import UsageError, first_line
from highball.modules.blocks import BlockRunner
from highball.modules.derived import Derived
from highball.modules.experts import RouterLoss
from highball.modules.head import Head
from highball.modules.probe import FRONT, ModelProbe, first_tensor
from highball.modules.skeleton import probing


class _Reached(Exception):
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def _stop(*args: Any, **kwargs: Any) -> None:
    raise _Reached(first_tensor(args, kwargs))


@contextmanager
def _positions_never_restart() -> Iterator[None]:
    """transformers looks for that in every forward pass, and waits for the GPU to tell it that there is none."""
    search = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = search


class Stage:
    """Its parameters are still phantoms when it is made; see `loading`."""

    def __init__(self, model: PreTrainedModel, probe: ModelProbe, layers: range, untied: bool = False) -> None:
        self.untied = untied  # The head began tied to the embeddings, so weight files may hold it under their name.
        self.model, self.probe, self.layers = model, probe, layers
        self.first, self.last = layers.start == 0, layers.stop == probe.back
        self.device = torch.device("cpu")
        self.blocks = [probe.blocks[number] for number in layers]
        self.boundary_shape = probe.block_inputs[probe.calls[0]].shape[2:]
        self.head = Head(model.get_output_embeddings(), probe.logit_steps)
        self.derived = Derived(self.blocks)
        self.router_loss = RouterLoss(model, self.blocks)
        self._places = {*layers, *([FRONT] if self.first else []), *([probe.back] if self.last else [])}
        self._received: Tensor | None = None
        self._refuse_tangles()
        for number, block in enumerate(probe.blocks):
            if number not in layers:
                stub = partial(self._hand_back, probe.block_outputs[number]) if number < layers.start else _stop
                block.forward = stub
        self.runner = BlockRunner(probe, layers)
        self.head.linear.forward = _stop  # type: ignore[assignment,method-assign]
        self._drop_other_weights()
        self._prove_exact()

    def holds(self, parameter: Tensor) -> bool:
        """A parameter that text never reaches stays with the first stage, so that it is exported."""
        return bool(self.probe.places.get(parameter, {FRONT}) & self._places)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if self.holds(parameter)}

    def stored_buffers(self) -> dict[str, Tensor]:
        """Buffers that weight files hold. Those outside the blocks belong to every stage."""
        elsewhere = {buffer for block in self.probe.blocks if block not in self.blocks for buffer in block.buffers()}
        stored = self.model.state_dict(keep_vars=True)
        return {
            name: buffer for name, buffer in self.model.named_buffers() if name in stored and buffer not in elsewhere
        }

    def forward(self, tokens: Tensor, received: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The next block's input, or on the last stage the head's; and the experts' auxiliary loss, if any."""
        self._received = received
        self.router_loss.forget()
        self.runner.begin()
        try:
            with _positions_never_restart():
                self.model(input_ids=tokens, use_cache=False)
        except _Reached as reached:
            auxiliary = self.router_loss.take(len(tokens))
            return self.runner.move(None, reached.hidden), auxiliary
        finally:
            self._received = None
        raise RuntimeError("The forward pass ended without reaching the end of the stage.")

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        try:
            with torch.compiler.set_stance("force_eager"):  # A second compilation would cost more than it saves.
                yield
        finally:
            self.model.train()

    def _hand_back(self, usual_output: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(usual_output, Tensor):
            return self._received
        return (self._received, *[None] * (len(usual_output) - 1))

    def _drop_other_weights(self) -> None:
        for parameter in self.model.parameters():
            if not self.holds(parameter):
                parameter.data = torch.zeros(()).expand(parameter.shape)
                parameter.requires_grad_(False)

    def _refuse_tangles(self) -> None:
        if self.first and self.last:
            return
        probe = self.probe
        if probe.calls != list(range(probe.back)):
            raise self._cannot_cut("its blocks do not run once each, in order")
        if any(hidden.shape != (*probe.tokens.shape, *self.boundary_shape) for hidden in probe.block_inputs.values()):
            raise self._cannot_cut("its activations are not laid out by sequence and position")
        for name, parameter in self.parameters().items():
            places = probe.places.get(parameter, set())
            if not places <= self._places and places != {FRONT, probe.back}:
                raise self._cannot_cut(f"{name} is used by more than one stage")

    def _prove_exact(self) -> None:
        """With all other weights gone, the stage must turn the whole model's activation into the very next one."""
        probe = self.probe
        expected = probe.logits if self.last else probe.block_inputs[self.layers.stop]
        try:
            with probing(self.model):
                hidden, _ = self.forward(probe.tokens, None if self.first else probe.block_inputs[self.layers.start])
                actual = self.head.logits(hidden) if self.last else hidden
        except Exception as error:  # Any architecture's own code runs here.
            raise self._cannot_cut(f"a trial of the stage failed ({first_line(error)})") from error
        if not torch.equal(actual, expected):
            raise self._cannot_cut("its blocks need more from earlier ones than the activation between them")

    def _cannot_cut(self, reason: str) -> UsageError:
        name = f"{type(self.model).__name__} ({self.model.config.model_type})"
        advice = "" if self.first and self.last else " Use --pipeline-group-size 1, or try other --stage-layers."
        return UsageError(f"{name} cannot be cut into these stages: {reason}.{advice}")
