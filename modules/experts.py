"""The load-balancing loss of a mixture of experts.

transformers pools the routers of all layers and sequences of a batch, so its value changes with the layout. Here
the family's own function is applied to each layer and sequence, and the results are averaged.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from highball.modules.probe import unsupported


class RouterLoss:
    def __init__(self, model: PreTrainedModel, own_blocks: Iterable[nn.Module]) -> None:
        config = model.config.get_text_config()
        self._seen: list[Tensor] = []
        self._balance: Any = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
        coefficient = getattr(model, "router_aux_loss_coef", None) or getattr(config, "router_aux_loss_coef", None)
        coefficient = coefficient or getattr(config, "aux_loss_coef", None)
        self._experts_per_token = getattr(model, "num_experts_per_tok", None) or getattr(
            config, "num_experts_per_tok", 0
        )
        self.active = bool(self._balance and coefficient and self._experts_per_token)
        if not self.active:
            return
        recorders = [getattr(module, "_can_record_outputs", None) or {} for module in model.modules()]
        recorder = next((found["router_logits"] for found in recorders if "router_logits" in found), None)
        if recorder is None or isinstance(recorder, list | str):
            raise unsupported(model, "its routers cannot be found. Set router_aux_loss_coef to 0 in its config")
        kind = getattr(recorder, "target_class", recorder)
        suffix = getattr(recorder, "layer_name", None) or ""
        self._index = getattr(recorder, "index", 1)
        routers = [module for name, module in model.named_modules() if isinstance(module, kind) and suffix in name]
        self._weight = (coefficient or 0) / max(1, len(routers))
        for router in {module for block in own_blocks for module in block.modules()} & set(routers):
            router.register_forward_hook(self._record)

    def forget(self) -> None:
        """A block that is recomputed in backward shows its router again."""
        self._seen = []

    def take(self, sequences: int) -> Tensor | None:
        """This stage's share, summed over the sequences of the forward pass that just ran."""
        seen, self._seen = self._seen, []
        losses = [
            self._balance((logits.float(),), logits.shape[-1], self._experts_per_token)
            for layer in seen
            for logits in layer.reshape(sequences, -1, layer.shape[-1])
        ]
        return torch.stack(losses).sum() * self._weight if losses else None

    def _record(self, router: nn.Module, args: Any, output: Any) -> None:
        if router.training:
            self._seen.append(output[self._index] if isinstance(output, tuple) else output)
