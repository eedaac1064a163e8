"""Machines may differ in the flags that concern them alone."""

import pytest
from transformers import AutoModelForCausalLM

from tests.support import plain
from tests.support.jobs import layout

OWN = ["--micro-batch-size", 1, "--activation-checkpointing", "--placement", "cpu", "--pp-mode", "zero_bubble"]


@pytest.mark.parametrize("flags", [layout(2, 2, "zero1"), [*layout(2, 2), "--elastic", "--min-replicas", 2]])
def test_replicas_that_differ_in_local_flags_still_train_exactly(job, flags):
    for result in job.run_machines([*flags, "--ranks", "0-1"], [*flags, "--ranks", "2-3", *OWN]):
        result.ok()
    expected = AutoModelForCausalLM.from_pretrained(job.model)
    plain.train(expected, plain.byte_sequences(job.data), updates=4, batch=8)
    plain.assert_same_weights(job.exported_model(), expected)


@pytest.mark.parametrize("flags", [layout(2, 1), layout(1, 2, "zero3")])
def test_ranks_that_exchange_in_every_pass_must_agree_on_them(job, flags):
    for result in job.run_machines([*flags, "--rank", 0], [*flags, "--rank", 1, "--micro-batch-size", 1]):
        result.fails(2, "--micro-batch-size: 2 on rank 0, but 1 on rank 1")
