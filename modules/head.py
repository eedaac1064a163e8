"""The head and the cross-entropy, a few hundred tokens at a time: a micro-batch's logits never exist at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LOGITS_AT_ONCE = 1 << 24
_MIN_ROWS = 128  # Fewer would leave the products bound by reading the weights.
_WORDS_AT_ONCE = 2048


class LogitStep(NamedTuple):
    """An operation that a model applies to its logits, such as a scale or a soft cap."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def uses_weights(self) -> bool:
        return any(isinstance(value, Tensor) and value.requires_grad for value in (*self.args, *self.kwargs.values()))


class Head:
    """Takes `hidden` as (tokens, width) and `targets` as (tokens,). Losses are sums over the tokens."""

    def __init__(self, linear: nn.Linear, steps: Sequence[LogitStep]) -> None:
        self.linear, self._steps = linear, steps
        self.frugal = False  # Memory matters more than a little speed.
        self.fused: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None  # Once compiled.

    def logits(self, hidden: Tensor) -> Tensor:
        return self._finished(F.linear(hidden, self.linear.weight, self.linear.bias))

    def loss(self, hidden: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        matrix, bias = self._cast(dtype)
        total = hidden.new_zeros((), dtype=torch.float64)
        for rows in self._slices(len(hidden)):
            logits = self._finished(F.linear(hidden[rows].to(dtype), matrix, bias))
            total += F.cross_entropy(logits.float(), targets[rows], reduction="sum")
        return total

    def loss_and_gradient(
        self, hidden: Tensor, targets: Tensor, dtype: torch.dtype, weight: float, gradients: Mapping[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The loss, and the gradient of weight × loss for `hidden`. The head's own are added to `gradients`."""
        matrix, bias = self._cast(dtype)
        total = hidden.new_zeros((), dtype=torch.float64)
        hidden_gradient = torch.empty_like(hidden)
        for rows in self._slices(len(hidden)):
            inputs = hidden[rows].to(dtype)
            loss, logit_gradient = self._differentiate(F.linear(inputs, matrix, bias), targets[rows], weight)
            total += loss
            hidden_gradient[rows] = logit_gradient @ matrix
            if self.linear.weight in gradients:
                _add_product(gradients[self.linear.weight], logit_gradient.T, inputs)
            if self.linear.bias in gradients:
                gradients[self.linear.bias].add_(logit_gradient.sum(dim=0, dtype=torch.float32))
            del logit_gradient  # Before the next logits are made.
        return total, hidden_gradient

    def _differentiate(self, raw: Tensor, targets: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        if self._steps:
            loss = F.cross_entropy(self._finished(raw.requires_grad_().clone()).float(), targets, reduction="sum")
            return loss.detach(), torch.autograd.grad(loss * weight, raw)[0]
        if self.fused is not None:
            return self.fused(raw, targets, torch.full((), weight, device=raw.device))
        # The gradient is softmax − one-hot. In place, that needs one buffer where autograd needs three.
        scores = raw.float()
        scores -= scores.amax(dim=1, keepdim=True)
        right = scores.gather(1, targets[:, None])
        sums = scores.exp_().sum(dim=1, keepdim=True)
        scores.scatter_add_(1, targets[:, None], -sums).mul_(weight / sums)
        return (sums.log() - right).sum(), raw.copy_(scores)

    def _finished(self, logits: Tensor) -> Tensor:
        for step in self._steps:
            args = (arg.to(logits.device) if isinstance(arg, Tensor) and arg.ndim else arg for arg in step.args)
            logits = step.function(logits, *args, **step.kwargs)
        return logits

    def _cast(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        bias = self.linear.bias
        return self.linear.weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)

    def _slices(self, tokens: int) -> Iterator[slice]:
        rows = rows_at_once(self.linear.out_features, tokens, self.linear.weight.is_cuda, self.frugal)
        return (slice(start, start + rows) for start in range(0, tokens, rows))


def rows_at_once(vocabulary: int, tokens: int, on_gpu: bool, frugal: bool) -> int:
    if frugal and not on_gpu:
        return _MIN_ROWS
    rows = max(_MIN_ROWS, _LOGITS_AT_ONCE // vocabulary // _MIN_ROWS * _MIN_ROWS)
    # Each slice costs a pass over the head's gradient, so a GPU takes fewer.
    return rows * min(max(1, tokens // (8 * rows)), 8) if on_gpu else rows


def softmax_loss(raw: Tensor, targets: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and its gradient for the logits, written for a compiler to fuse."""
    log_sums = raw.float().logsumexp(dim=1, keepdim=True)
    right = torch.arange(raw.shape[1], device=raw.device) == targets[:, None]
    gradient = ((raw.float() - log_sums).exp() - right.float()) * weight
    return (log_sums - raw.gather(1, targets[:, None])).sum(), gradient.to(raw.dtype)


def _add_product(target: Tensor, left: Tensor, right: Tensor) -> None:
    """target += left @ right, without a temporary of the target's size."""
    if left.dtype == target.dtype:
        target.addmm_(left, right)
        return
    words = _WORDS_AT_ONCE * (8 if target.is_cuda else 1)
    for target_rows, left_rows in zip(target.split(words), left.split(words), strict=True):
        target_rows.add_(left_rows @ right)
