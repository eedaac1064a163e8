import logging

import numpy as np
import pytest

from highball.common.errors import UsageError
from tests.support import plain, samples
from tests.support.data import opener
from tests.support.jobs import highball


def numbered(path, letter, count):
    """Write numbered documents that each fill one sequence of 8 tokens."""
    return samples.write_rows(path, [{"text": f"{letter}{number:06}"} for number in range(count)])


def names(sequences):
    return [bytes(tokens[:7].tolist()).decode() for tokens in sequences.tokens]


def test_unshuffled_sequences_come_in_order_and_wrap(corpus):
    expected = plain.byte_sequences(corpus)
    taken = opener(corpus, seq_length=16).open(1).train.take(len(expected) + 5).tokens
    assert taken.tolist() == [*expected.tolist(), *expected[:5].tolist()]


def test_shuffled_order_depends_only_on_the_seed_and_each_epoch_covers_all_data(tmp_path):
    def order(seed, batch):
        train = opener(numbered(tmp_path / "a.jsonl", "a", 5000), seq_length=8, shuffle=True, seed=seed).open(1).train
        return [name for _ in range(10_000 // batch) for name in names(train.take(batch))]

    first = order(1, 100)
    assert first == order(1, 16) != order(2, 100)
    assert len(set(first[:5000])) == len(set(first[5000:])) == 5000 and first[:5000] != first[5000:]
    assert abs(np.corrcoef(range(5000), [int(name[1:]) for name in first[:5000]])[0, 1]) < 0.05


def test_a_mixture_keeps_its_weights_in_every_window_of_sequences(tmp_path):
    a, b, c = (numbered(tmp_path / f"{letter},1.jsonl", letter, 1000) for letter in "abc")
    train = opener(f"{a}:0.2, {b}:0.5,{c}:0.3", seq_length=8).open(1).train
    taken = [name for _ in range(50) for name in names(train.take(7))]
    for letter, share in zip("abc", (0.2, 0.5, 0.3), strict=True):
        own = [name for name in taken if name[0] == letter]
        assert own == [f"{letter}{number:06}" for number in range(round(350 * share))]
        assert all(abs(sum(name[0] == letter for name in taken[at : at + 20]) - 20 * share) <= 1 for at in range(330))


@pytest.mark.parametrize("weight", ["0", "-1", "nan"])
def test_a_weight_must_be_positive(corpus, weight):
    with pytest.raises(UsageError, match="weight above 0"):
        opener(f"{corpus}:{weight}").open(1)


@pytest.mark.parametrize(
    ("task", "evaluation", "notice", "held"),
    [
        ("one/a.jsonl", "./one/a.jsonl", "last 4 of the 200 sequences", 4),
        ("one/a.jsonl", "copy.jsonl", "held out of training", 4),
        ("one", "one/b.jsonl", "one/b.jsonl is held out", 30),
        ("one", "copy-of-b.jsonl", "copy-of-b.jsonl is held out", 30),
        ("split", "split", "validation files", 30),
    ],
)
def test_evaluation_never_sees_training_data(tmp_path, monkeypatch, caplog, task, evaluation, notice, held):
    monkeypatch.chdir(tmp_path)
    for name in ("one/a.jsonl", "copy.jsonl", "split/train-0.jsonl"):
        numbered(tmp_path / name, "a", 200)
    for name, letter in (
        ("one/b.jsonl", "b"),
        ("copy-of-b.jsonl", "b"),
        ("split/valid.jsonl", "v"),
        ("split/test.jsonl", "t"),
    ):
        numbered(tmp_path / name, letter, 30)
    with caplog.at_level(logging.INFO):
        data = opener(task, seq_length=8, shuffle=True, evaluation_data=evaluation).open(1)
    trained, evaluated = set(names(data.train.take(600))), set(names(data.evaluation))
    assert notice in caplog.text and len(evaluated) == held and not trained & evaluated
    assert len(trained) == (196 if held == 4 else 200)


def test_evaluating_on_data_that_an_earlier_launch_trained_on_warns(job):
    evaluate = ["eval", "--checkpoint-path", job.checkpoints, "--evaluation-data", job.data, "--task-name", job.data]
    assert "was trained on" not in job.run("--evaluation-data", job.data).ok().stderr + highball(*evaluate).ok().stderr
    job.run("--total-steps", 5).ok()
    assert "was trained on" in job.run("--total-steps", 6, "--evaluation-data", job.data).ok().stderr
    assert "was trained on" in highball(*evaluate).ok().stderr


def test_show_data_prints_the_first_batch(job):
    assert samples.prose(1)[0][:10] in job.run(env={"SHOW_DATA": "1"}).ok().stdout
