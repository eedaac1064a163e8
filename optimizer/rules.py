"""torch's fused AdamW and Muon, stepping shards of the master weights in place."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from highball.optimizer.chunks import Piece, Shard, Weight
from highball.optimizer.config import OptimizerConfig


def needs_whole_tensor(config: OptimizerConfig, weight: Weight) -> bool:
    return config.optimizer == "muon" and weight.matrix


class Rules:
    """The state is allocated at once, so that it can be loaded into and running out of memory shows early."""

    def __init__(self, config: OptimizerConfig, shards: Sequence[Shard]) -> None:
        self.pieces: list[Piece] = []
        adam: dict[Tensor, tuple[Weight, dict[str, Tensor]]] = {}
        muon: dict[Tensor, tuple[Weight, dict[str, Tensor]]] = {}
        for shard in shards:
            for (weight, start, master), (_, _, grad) in zip(
                shard.parts(shard.master), shard.parts(shard.grad), strict=True
            ):
                if needs_whole_tensor(config, weight):
                    momentum = self._allocate("momentum", weight, start, master)
                    stacks = (flat.view(-1, *weight.parameter.shape[-2:]) for flat in (master, grad, momentum))
                    for matrix, matrix_grad, matrix_momentum in zip(*stacks, strict=True):
                        matrix.grad = matrix_grad
                        muon[matrix] = weight, {"momentum_buffer": matrix_momentum}
                else:
                    master.grad = grad
                    moments = {kind: self._allocate(kind, weight, start, master) for kind in ("exp_avg", "exp_avg_sq")}
                    adam[master] = weight, {**moments, "step": torch.zeros((), device=master.device)}
        self._adam: Any = None
        self._muon: Any = None
        if adam:
            betas = (config.adam_beta1, config.adam_beta2)
            self._adam = _build(torch.optim.AdamW, adam, config, betas=betas, eps=config.adam_eps, fused=True)
        if muon:
            self._muon = _build(torch.optim.Muon, muon, config, adjust_lr_fn="match_rms_adamw")

    def step(self, rate_factor: float, gradient_divisor: float) -> None:
        optimizers = [optimizer for optimizer in (self._adam, self._muon) if optimizer]
        if self._adam:
            # GradScaler's protocol: the fused kernel divides as it reads, which saves a pass over the gradients.
            device = self.pieces[0].tensor.device
            self._adam.grad_scale = torch.full((), gradient_divisor, device=device) if gradient_divisor != 1 else None
        if self._muon and gradient_divisor != 1:
            torch._foreach_div_([matrix.grad for matrix in self._muon.state], gradient_divisor)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * rate_factor
            optimizer.step()

    def set_steps_taken(self, steps: int) -> None:
        for state in self._adam.state.values() if self._adam else ():
            state["step"].fill_(steps)

    def _allocate(self, kind: str, weight: Weight, start: int, like: Tensor) -> Tensor:
        self.pieces.append(Piece(kind, weight.name, start, torch.zeros_like(like)))
        return self.pieces[-1].tensor


def _build(
    kind: Any, tensors: dict[Tensor, tuple[Weight, dict[str, Tensor]]], config: OptimizerConfig, **options: Any
) -> torch.optim.Optimizer:
    alike = defaultdict(list)
    for tensor, (weight, _) in tensors.items():
        alike[config.weight_decay * weight.decays, min(config.lr, weight.max_lr or config.lr)].append(tensor)
    groups = [{"params": params, "weight_decay": decay, "peak_lr": lr} for (decay, lr), params in alike.items()]
    optimizer: torch.optim.Optimizer = kind(groups, **options)
    optimizer.state.update({tensor: state for tensor, (_, state) in tensors.items()})
    return optimizer
