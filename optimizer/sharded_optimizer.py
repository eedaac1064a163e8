"""torch's fused AdamW and Muon, and bitsandbytes' 8-bit AdamW, stepping shards of the master weights in place."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from highball.comm.transport.group import Group
from highball.common.errors import UsageError, first_line
from highball.common.libraries import import_bitsandbytes
from highball.optimizer.chunks import Chunk, Shard, Weight
from highball.optimizer.config import OptimizerConfig
from highball.optimizer.pools import Pool
from highball.optimizer.stateful import TensorShard

_BLOCK = 256  # 8-bit values that share a scale.
_MIN_8BIT = 4096  # Smaller tensors keep fp32 moments, as in bitsandbytes.
_8BIT_AT_ONCE = 1 << 20  # On a CPU, the library unpacks to fp32 all that it is given.
_MUON_MOMENTUM = 0.95

# For each rule, its kinds of state: their type, and how many weights share an element.
_STATE = {
    "adam": {"exp_avg": (torch.float32, 1), "exp_avg_sq": (torch.float32, 1)},
    "muon": {"momentum": (torch.float32, 1)},
    "8bit": {
        "exp_avg_codes": (torch.uint8, 1),
        "exp_avg_sq_codes": (torch.uint8, 1),
        "exp_avg_scales": (torch.float32, _BLOCK),
        "exp_avg_sq_scales": (torch.float32, _BLOCK),
    },
}


STATE_KINDS = frozenset(kind for kinds in _STATE.values() for kind in kinds)


def _rule(optimizer: str, weight: Weight) -> str:
    if optimizer == "8bit-adam" and weight.shape.numel() >= _MIN_8BIT:
        return "8bit"
    return "muon" if optimizer == "muon" and weight.matrix else "adam"


def granule(optimizer: str, weight: Weight) -> int:
    """The elements of a weight that must be stepped together."""
    return {"adam": 1, "muon": weight.shape[-2:].numel(), "8bit": _BLOCK}[_rule(optimizer, weight)]


def state_bytes(optimizer: str, chunk: Chunk) -> int:
    """Of the optimizer, for this rank's shards."""
    return sum(
        -(-(span.stop - span.start) // share) * dtype.itemsize
        for shard in (chunk.own if chunk.trainable else ())
        for weight, _, span in shard.spans()
        for dtype, share in _STATE[_rule(optimizer, weight)].values()
    )


class _Part(NamedTuple):
    shard: Shard
    weight: Weight
    start: int
    span: slice
    rule: str
    state: dict[str, Tensor]

    @property
    def master(self) -> Tensor:
        return self.shard.master[self.span]


class ShardedOptimizer:
    """The state is allocated at once, so that it can be loaded into and running out of memory shows early."""

    def __init__(self, config: OptimizerConfig, chunks: Sequence[Chunk], tensor: Group) -> None:
        self._config, self._tensor = config, tensor
        self.steps_taken = 0
        self._parts = {chunk: list(self._allocate(chunk)) for chunk in chunks}

    def tensor_shards(self) -> list[TensorShard]:
        return [
            TensorShard(
                kind,
                part.weight.name,
                part.start // _STATE[part.rule][kind][1],
                tensor,
                shard_spec=part.weight.shard_spec,
            )
            for parts in self._parts.values()
            for part in parts
            for kind, tensor in part.state.items()
        ]

    def move(self, chunk: Chunk, pool: Pool) -> None:
        """Take the chunk's master, its state and any sharded gradient to another memory, to be stepped there."""
        for part in self._parts[chunk]:
            part.state.update({kind: pool.take(tensor, chunk.home) for kind, tensor in part.state.items()})
        chunk.master = pool.take(chunk.master, chunk.home)
        if chunk.fresh_lease:
            chunk.grad = pool.take(chunk.grad, chunk.home)
        chunk.home = pool

    def step(self, rate_factor: float, gradient_divisor: float) -> None:
        config = self._config
        for chunk, parts in self._parts.items():
            gradients = {shard: shard.grad.to(chunk.home.device) for shard in chunk.own}
            alike: dict[tuple[str, float, float], list[tuple[_Part, Tensor]]] = defaultdict(list)
            for part in parts:
                lr = min(config.lr, part.weight.max_lr or config.lr) * rate_factor
                decay = config.weight_decay * part.weight.decays
                alike[part.rule, lr, decay].append((part, gradients[part.shard][part.span]))
            for (rule, lr, decay), members in alike.items():
                step = {"adam": self._adam, "muon": self._muon, "8bit": self._8bit}[rule]
                step(members, lr, decay, gradient_divisor)
        self.steps_taken += 1

    def _allocate(self, chunk: Chunk) -> Iterator[_Part]:
        for shard in chunk.own:
            for weight, start, span in shard.spans():
                rule, length = _rule(self._config.optimizer, weight), span.stop - span.start
                state = {
                    kind: chunk.home.zeros(-(-length // share), dtype) for kind, (dtype, share) in _STATE[rule].items()
                }
                yield _Part(shard, weight, start, span, rule, state)

    def _adam(self, members: list[tuple[_Part, Tensor]], lr: float, decay: float, divisor: float) -> None:
        config, device = self._config, members[0][1].device
        adamw(
            [part.master for part, _ in members],
            [gradient for _, gradient in members],
            [part.state["exp_avg"] for part, _ in members],
            [part.state["exp_avg_sq"] for part, _ in members],
            [],
            list(torch.full((len(members),), float(self.steps_taken), device=device)),
            fused=True,
            # GradScaler's protocol: the kernel divides as it reads, which saves a pass over the gradients.
            grad_scale=torch.full((), divisor, device=device) if divisor != 1 else None,
            amsgrad=False,
            beta1=config.adam_beta1,
            beta2=config.adam_beta2,
            lr=lr,
            weight_decay=decay,
            eps=config.adam_eps,
            maximize=False,
        )

    def _muon(self, members: list[tuple[_Part, Tensor]], lr: float, decay: float, divisor: float) -> None:
        """The momentum stays sliced. Only the direction is gathered, and is orthogonalized as a whole matrix."""
        for part, gradient in members:
            weight, momentum = part.weight, part.state["momentum"]
            momentum.lerp_(gradient.div_(divisor), 1 - _MUON_MOMENTUM)
            direction = gradient.lerp_(momentum, _MUON_MOMENTUM)
            if weight.shard_spec:
                direction = weight.shard_spec.joined(direction, self._tensor)
            steps = _orthogonalized(direction.view(-1, *weight.whole_shape[-2:]))
            if weight.shard_spec:
                steps = weight.shard_spec.of(steps[0])
            rate = lr * 0.2 * max(weight.whole_shape[-2:]) ** 0.5  # torch's match_rms_adamw.
            part.master.mul_(1 - lr * decay).add_(steps.reshape(-1), alpha=-rate)

    def _8bit(self, members: list[tuple[_Part, Tensor]], lr: float, decay: float, divisor: float) -> None:
        config = self._config
        library, code_books = eight_bit_library(members[0][1].device)
        for part, gradient in members:
            at_once = len(gradient) if gradient.is_cuda else _8BIT_AT_ONCE
            slabs = [tensor.split(at_once) for tensor in (gradient.div_(divisor), part.master)]
            slabs += [part.state[kind].split(-(-at_once // share)) for kind, (_, share) in _STATE["8bit"].items()]
            for *tensors, first_scales, second_scales in zip(*slabs, strict=True):
                rates = (config.adam_beta1, config.adam_beta2, 0.0, 0.0, config.adam_eps, self.steps_taken + 1, lr)
                library.optimizer_update_8bit_blockwise(
                    "adam", *tensors, *rates, *code_books, first_scales, second_scales, decay
                )


def _orthogonalized(matrices: Tensor) -> Tensor:
    """torch's Newton-Schulz iteration, with its Muon's constants. Its optimizer takes neither slices nor stacks."""
    from torch.optim import _muon

    constants = (_muon.DEFAULT_A, _muon.DEFAULT_B, _muon.DEFAULT_C), _muon.DEFAULT_NS_STEPS, _muon.EPS
    return torch.stack([_muon._zeropower_via_newtonschulz(matrix, *constants) for matrix in matrices])


@functools.cache
def eight_bit_library(device: torch.device) -> tuple[Any, list[Tensor]]:
    try:
        functional = import_bitsandbytes().functional
    except ImportError as error:
        raise UsageError(
            f"--optimizer 8bit-adam needs bitsandbytes, which fails to load: {first_line(error)}"
        ) from None
    return functional, [functional.create_dynamic_map(signed=signed).to(device) for signed in (True, False)]
