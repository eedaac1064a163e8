"""The examples run as they are."""

import subprocess
import sys
from functools import partial

import pytest
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import highball
from highball.data.supplied import SuppliedSource
from tests.support import plain, toy_modes
from tests.support.jobs import ROOT, layout, python, stored_tensors


def run_example(job, name, *arguments):
    python(ROOT / "examples" / name, *arguments, job.folder).ok()


def test_a_mode_and_a_backend_from_outside_follow_a_run_from_a_config(job):
    usual, added = job.variant("usual"), job.variant("added")
    example = ROOT / "examples" / "train_from_a_config.py"  # This one gets an interpreter that has imported nothing.
    subprocess.run([sys.executable, example, job.model, job.data, usual.folder], check=True)
    run_example(added, "own_mode_and_backend.py", job.model, job.data)
    assert added.column("loss") == pytest.approx(usual.column("loss"), abs=1e-4) and len(usual.records()) == 4
    assert added.column("dp_bytes")[0] == pytest.approx(2 * added.column("stage_parameters", "start")[0], abs=64)
    assert any(
        tensor.any()
        for (_, kind, _), tensor in stored_tensors(added.saved(added.folder)[4]).items()
        if kind == "mode_state"
    )


def test_a_modes_state_is_resumed_by_that_mode_alone(job):
    for total, name, counted in ((2, "first", 2), (3, "first", 3), (4, "second", 1)):
        job.run(*layout(1, 2, name), "--total-steps", total, fault=partial(toy_modes.add_counting_mode, name)).ok()
        states = [tensor for (_, kind, _), tensor in stored_tensors(job.saved()[total]).items() if kind == "mode_state"]
        assert {count for state in states for count in state.tolist()} == {counted}


def test_supplied_batches_are_learnt(job):
    run_example(job, "own_batches.py", job.model)
    assert (
        job.column("loss")[-1] < 2.5 < job.column("loss")[0]
    )  # Ten digits are at most 2.3, and the signs are not counted.


def test_an_objective_from_outside_follows_a_plain_loop(job):
    def focal_loss(model, tokens, labels):
        losses = F.cross_entropy(model(tokens).logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
        cross_entropies.append(losses.mean().item())
        return ((1 - (-losses).exp()) ** 2 * losses).mean()

    cross_entropies = []
    run_example(job, "own_objective.py", job.model, job.data)
    model = AutoModelForCausalLM.from_pretrained(job.model)
    plain.assert_follows(job, plain.train(model, plain.byte_sequences(job.data), 6, batch=4, loss_of=focal_loss))
    assert job.column("cross_entropy") == pytest.approx(cross_entropies, abs=1e-4)


def test_the_docs_name_every_example_and_every_public_name():
    page = (ROOT / "docs" / "python.md").read_text()
    names = [path.name for path in (ROOT / "examples").glob("*.py")] + highball.__all__
    assert [name for name in names if name not in page] == []
    assert all(getattr(highball, name) for name in highball.__all__)


def test_a_config_is_checked_at_once_and_reads_back(tmp_path):
    (tmp_path / "run.yaml").write_text("lr: 3e-4\nseed: 5\n")
    config = highball.Config(tmp_path / "run.yaml", seed=6, shuffle=False).replace(total_steps=7)
    assert (config.lr, config.seed, config.shuffle, config.total_steps) == (3e-4, 6, False, 7)
    for settings, message in (({"totl_steps": 1}, "Did you mean total_steps"), ({"lr": -1}, "--lr is -1")):
        with pytest.raises(highball.UsageError, match=message):
            highball.Config(**settings)
    with pytest.raises(highball.UsageError, match="none of Highball's own"):
        highball.register_mode("diloco", object)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([[1, 2, 3]], "shape"),
        ([[0.5, 1]], "integers"),
        ([[1, 300]], "ids from 1 to 300"),
        (([[1, 2]], [[2, 3]]), "labels"),
    ],
)
def test_bad_batches_are_named(given, message):
    with pytest.raises(highball.UsageError, match=rf"batches\(0, 1\).*{message}"):
        SuppliedSource(lambda first, count: given, 2, 257).take(1)
