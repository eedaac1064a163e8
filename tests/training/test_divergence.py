"""A run that diverges stops, keeps its last good weights, and names a rate with which it goes on."""

import random
import re
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from highball.comm.rpc import sites_pb2 as pb
from highball.optimizer.sharded_optimizer import ShardedOptimizer
from highball.sites.host.last_good import LastGoodEntry
from highball.training.divergence import LossWatch
from tests.support import samples
from tests.support.jobs import layout
from tests.support.sites import Run


def first_stop(losses, vocabulary=50_000):
    watch = LossWatch(vocabulary)
    noise = random.Random(0)
    for update, loss in enumerate(losses, start=1):
        watch.observe(update, loss + noise.gauss(0, 0.4))
        if watch.has_diverged:
            return update
    return None


def test_only_a_lasting_loss_of_what_was_learned_stops_a_run():
    learning = [3 + 8 * 0.99**update for update in range(3000)]
    assert first_stop(learning + [7.5] * 30 + [3.2] * 100) is None  # A spike.
    assert first_stop([2.0] * 50 + [0.2] * 500 + [4.0] * 500) is None  # Other data.
    assert first_stop([10.8] * 3000) is None  # A rate that is far too low.
    assert 3000 < first_stop(learning + [7.5] * 1000) < 3100
    assert first_stop([2.0, 2.0] + [12.0] * 100) < 10


def loss_of(model):
    tokens = torch.tensor([list(samples.prose(1)[0].encode()[:32])])
    with torch.no_grad():
        return model(tokens, labels=tokens).loss.item()


def ruin_from_update(first):
    """From this update of the process on, the rate is 300 times what it should be."""
    step = ShardedOptimizer.step
    ShardedOptimizer.step = lambda self, factor, divisor: step(
        self, factor * (300 if self.steps_taken >= first else 1), divisor
    )


@pytest.mark.parametrize("flags", [layout(2, 1), [*layout(1, 2, "diloco"), "--sync-steps", 4, "--checkpoint-steps", 2]])
def test_train_keeps_the_last_good_weights_and_goes_on_from_them(job, flags):
    flags = [*flags, "--total-steps", 60, "--scheduler", "constant"]
    result = job.run(*flags, fault=partial(ruin_from_update, 22))
    result.fails(1, "has diverged", "Try --lr")
    kept = int(re.search(r"weights, of step (\d+)", result.stderr)[1])
    assert 15 <= kept <= 22 and max(job.saved()) == kept and job.column("step")[-1] < 40
    assert loss_of(job.exported_model()) < 4  # It began at 5.6.
    job.run(*flags, "--total-steps", 30, "--lr", re.search(r"Try --lr (\S+)\. ", result.stderr)[1]).ok()
    assert job.column("loss")[-1] < 4


def test_a_host_stops_its_sites_and_takes_its_log_back(job):
    run = Run(job, "--total-steps", 2000, "--sync-steps", 2, "--sync-fragments", 1, "--checkpoint-steps", 4)
    run.start_host("--lr", 5, "--warmup-steps", 1000, "--total-steps", 2000)
    site = run.join("a")
    result = run.host.wait().fails(1, "has diverged", "Try --lr")
    site.wait().fails(1, "has diverged")
    kept = int(re.search(r"weights, of step (\d+)", result.stderr)[1])
    assert 0 < kept < job.column("step")[-1] and max(job.saved(), default=0) <= kept
    assert loss_of(job.exported_model()) < 4.5
    run.start_host("--lr", re.search(r"Try --lr (\S+)\. ", result.stderr)[1], "--total-steps", kept + 10)
    for process in (run.join("a"), run.host):
        process.wait().ok()
    assert f"Resuming from step {kept}," in run.host.output()
    run.assert_sites_have_the_hosts_model("a")


@pytest.mark.parametrize(
    ("reports", "has_diverged"),
    [
        ([("a", 8.03)] * 8, False),
        ([("a", 8.03), ("b", 8.1)] * 4, False),
        ([("a", 8 + n / 100) for n in range(8)], True),
    ],
)
def test_a_host_counts_a_loss_once_however_many_fragments_bring_it(reports, has_diverged):
    run = Mock(**{"log.ledger.entries": 0, "log.ledger.step": 0})
    last_good = LastGoodEntry(run, LossWatch(264), Mock(), Mock())
    for name, loss in (("a", 3.3), ("a", 3.2), ("a", 3.1), *reports):
        share = pb.Share(name=name, contribution=pb.Contribution(loss=loss, loss_tokens=1))
        last_good.logged(pb.Entry(shares=[share]), 0.01)
    assert last_good.watch.has_diverged == has_diverged
