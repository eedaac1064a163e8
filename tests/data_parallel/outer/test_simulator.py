import pytest

from benchmarks.simulator import Simulator
from tests.support.jobs import layout


@pytest.mark.parametrize("mode", ["diloco", "sparseloco"])
def test_the_simulator_ends_at_the_loss_of_real_processes(job, mode):
    flags = [*layout(1, 3, mode), "--sync-steps", 4, "--total-steps", 15, "--optimizer", "muon", "--quant-bits", 4]
    flags += ["--evaluation-data", job.data, "--evaluation-num-batch", 3]
    job.run(*flags).ok()
    simulated = Simulator([*job.flags, *flags]).run()
    assert simulated.loss == pytest.approx(job.records("valid")[-1]["valid.loss"], abs=2e-4)
