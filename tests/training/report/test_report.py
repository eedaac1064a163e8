"""The report, the traces and the figures of time."""

import json
import shutil
from functools import partial

import pytest

from highball.cli.main import main
from tests.support import faults
from tests.support.browser import browser_page
from tests.support.jobs import Job, highball, layout

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def traced(tmp_path_factory, models, corpus):
    """Replica 1 is slow, so replica 0 waits on the sync."""
    job = Job(
        tmp_path_factory.mktemp("traced"), models(), corpus, *layout(2, 2), "--total-steps", 6, "--job-id", HOSTILE
    )
    tracing = [
        "--profiling",
        "tidy_profiling",
        "--trace-dir",
        job.folder,
        "--trace-postfix",
        "one",
        "--evaluation-data",
        corpus,
    ]
    job.stdout = job.run(*tracing, fault=partial(faults.slow_replica, 1, (0, 0.2))).ok().stdout
    return job


def test_each_ranks_time_breakdown_excludes_the_warm_up_and_only_one_rank_logs(traced):
    ranks = traced.records("ranks")[-1]["ranks"]
    updates = traced.records()
    assert [(rank["rank"], rank["updates"]) for rank in ranks] == [(rank, 4) for rank in range(4)]
    assert all(rank["compute_s"] > 0.8 for rank in ranks[2:]) and ranks[1]["sync_wait_s"] > ranks[3]["sync_wait_s"]
    tokens = 4 * 2 * 4 * 16
    seconds = sum(update["step_s"] for update in updates[2:])
    (end,) = traced.records("end")
    assert end["mean_tokens_per_s"] == pytest.approx(tokens / seconds)
    assert sum(rank["tflops"] for rank in ranks) == pytest.approx(end["mean_tflops"], rel=0.2)
    lines = traced.stdout.splitlines()
    assert len(lines) == len(set(lines)) and "(rank" not in traced.stdout


def test_the_trace_has_all_ranks_on_one_clock(traced):
    events = [
        e for e in json.loads((traced.folder / "tidy_profiling-one.json").read_text())["traceEvents"] if e["ph"] == "X"
    ]
    for rank in range(4):
        assert {"forward", "backward", "optimizer", "waiting on sync"} <= {
            e["name"] for e in events if e["pid"] == rank
        }
    sends, receives = (
        [e for e in events if (e["name"], e["pid"]) == key]
        for key in (("send activations", 2), ("receive activations", 3))
    )
    delays = [receive["ts"] + receive["dur"] - send["ts"] for send, receive in zip(sends, receives, strict=True)]
    assert (
        -20_000 < min(delays) < 20_000
    )  # Microseconds: nothing arrives before it is sent, and the quickest is prompt.


def test_torchs_profiler_records_three_updates(job):
    job.run("--profiling", "pytorch_profiling", "--trace-dir", job.folder, "--total-steps", 7).ok()
    events = json.loads((job.folder / "pytorch_profiling-default-rank-0.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::embedding" for event in events) == 3 * 2 * 2  # Micro-batches, and tables.


def write(path, records, end=""):
    path.write_text("".join(json.dumps(record) + "\n" for record in records) + end)
    return str(path)


def updates(steps, **seconds):
    return [{"event": "train", "step": step, "loss": 5 / step, "step_s": 1, "dp_bytes": 9, **seconds} for step in steps]


@pytest.mark.parametrize(
    ("config", "seconds", "advice"),
    [
        ({"compile": "false"}, {}, "Compute limits this run (100% of the time); --compile true"),
        (
            {"dp_mode": "allreduce"},
            {"sync_wait_s": 3},
            "Waiting on sync limits this run (75% of the time); --dp-mode diloco",
        ),
        ({"pipeline_group_size": 2, "batch_size": 16}, {"pipeline_wait_s": 1}, "--forward-bits 4"),
        ({}, {"saving_s": 1}, "--checkpoint-steps"),
    ],
)
def test_the_report_names_the_bottleneck(tmp_path, capsys, config, seconds, advice):
    file = write(
        tmp_path / "m.jsonl",
        [{"event": "start", "step": 0, "config": config}, *updates([1, 2, 3], compute_s=1, **seconds)],
    )
    assert main(["report", file, "-o", str(tmp_path / "page.html")]) == 0
    assert advice in capsys.readouterr().out


def test_other_files_are_refused_and_never_overwritten(tmp_path, capsys, corpus):
    empty = write(tmp_path / "empty.jsonl", [])
    assert main(["report", empty, "-o", str(tmp_path / "page.html")]) == 0
    for arguments, message in (
        ([str(corpus)], "line 1"),
        (["nowhere"], "Cannot read nowhere"),
        ([empty, "-o", empty], "is one of"),
    ):
        assert main(["report", *arguments]) == 2 and message in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(traced, tmp_path):
    changes = [{"event": "leave", "step": 3, "replica": HOSTILE}, {"event": "join", "step": 4, "replica": 1}]
    skipped = {"event": "train", "step": 6, "loss": None, "skipped": True}
    # This run went back to a checkpoint, and is in the middle of a line.
    live = write(
        tmp_path / f"{HOSTILE}.jsonl", [*updates([1, 2, 3, 4, 3, 4, 5]), *changes, skipped], end='{"event": "tra'
    )
    result = highball("report", traced.metrics, live, "--output", tmp_path / "page.html").ok()
    assert "replica 1 is the slowest" in result.stdout and not result.stderr
    with browser_page() as (page, requests):
        errors = []
        page.on("console", lambda message: errors.append(message.text))
        page.goto((tmp_path / "page.html").as_uri())
        assert len(requests) == 1 and not errors and not page.locator("img").count()
        assert HOSTILE in page.inner_text("body") and "6, unfinished" in page.inner_text("table")
        for title in ("Loss against steps", "Loss against time", "Loss against bytes"):
            lines = page.get_by_role("img", name=title).locator("polyline")
            assert lines.evaluate_all("lines => lines.map(line => line.points.length)") == [6, 5]
            assert min(line.bounding_box()["width"] for line in lines.all()) > (10 if "bytes" not in title else 1)
        assert [marker.text_content()[0] for marker in page.locator(".marker").all()] == ["▼", "▲", "×"]
        assert page.locator(".bar").count() == 4
        page.set_viewport_size({"width": 380, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
