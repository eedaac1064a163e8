import pytest
import torch
import transformers

from highball.optimizer.config import OptimizerConfig
from highball.optimizer.schedule import rate_factor


@pytest.mark.parametrize("warmup", [0, 3, 12])
@pytest.mark.parametrize(("ours", "theirs"), [("linear",) * 2, ("cosine",) * 2, ("constant", "constant_with_warmup")])
def test_schedules_match_those_of_transformers(ours, theirs, warmup):
    schedule = transformers.get_scheduler(theirs, torch.optim.SGD([torch.zeros(1)], 1.0), warmup, 10)
    # After its end, transformers' cosine rises again, and ours stays at zero.
    updates = range(max(warmup, 10) + 1 if ours == "cosine" else 15)
    expected = [schedule.lr_lambdas[0](update) for update in updates]
    assert [
        rate_factor(OptimizerConfig(scheduler=ours, warmup_steps=warmup), update, 10) for update in updates
    ] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_the_rate_stays_at_its_floor_after_the_schedules_end(name):
    assert [rate_factor(OptimizerConfig(scheduler=name), update, 5) for update in range(5, 16)] == [0] * 11
