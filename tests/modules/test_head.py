import pytest
import torch
import torch.nn.functional as F

from highball.modules.head import Head, LogitStep, loss_in_three_passes, softmax_loss
from highball.optimizer.offload import Allocations


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("steps", [[], "fused", [LogitStep(torch.tanh, (), {}), LogitStep(torch.mul, (3.0,), {})]])
def test_the_loss_and_its_gradients_match_autograds_without_the_whole_logits(dtype, steps):
    torch.manual_seed(0)
    linear = torch.nn.Linear(16, 50_257)
    hidden = torch.randn(700, 16)
    targets = torch.randint(50_257, (700,))
    gradients = {parameter: torch.ones_like(parameter) for parameter in linear.parameters()}
    fused, steps = (softmax_loss, []) if steps == "fused" else (None, steps)
    head = Head(linear, steps)
    head.fused = fused
    with Allocations() as allocations:
        loss, hidden_gradient = head.loss_and_gradient(hidden, targets, dtype, 0.5, gradients)
    assert allocations.largest <= 256 * 50_257 * 4

    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        logits = linear(hidden.requires_grad_())
    expected = F.cross_entropy((logits.tanh() * 3.0 if steps else logits).float(), targets, reduction="sum")
    (expected * 0.5).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert head.loss(hidden.detach(), targets, dtype).item() == pytest.approx(expected.item(), rel=1e-5)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    for actual, wanted in ((hidden_gradient, hidden.grad), *((g - 1, p.grad) for p, g in gradients.items())):
        assert (actual - wanted).norm() < tolerance * wanted.norm()


def test_the_loss_that_a_gpu_uses_is_torchs_cross_entropy():
    logits = 30 * torch.randn(5, 11, generator=torch.Generator().manual_seed(0))
    targets = torch.tensor([0, 3, 3, 10, 7])
    loss, gradient = loss_in_three_passes(logits.clone(), targets, 0.5)
    expected = torch.nn.functional.cross_entropy(logits.requires_grad_(), targets, reduction="sum")
    torch.testing.assert_close((loss, gradient), (expected, *torch.autograd.grad(0.5 * expected, logits)))
