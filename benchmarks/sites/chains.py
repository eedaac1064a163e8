"""Chained pipelines, with each machine in a home of its own: their speed, their recovery, and their memory."""

import contextlib
import re
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import common, turns
from benchmarks.hosts import Fault
from benchmarks.sites.run import HOST, SiteRun, mean_step, site_run

_MBIT = 20
_ROUND_TRIP_MS = 50
_TURN_UPDATES = 8
_ENDLESS = ["--total-steps", 10**6, "--lr", 1e-3]
_MEMORY_CAP = 2.6e9  # Of each machine's processes together, libraries included.
_LIBRARY_BYTES = 0.75e9


def _small(corpus: Path) -> list[object]:
    flags = ["--model-name", common.MODELS / "small", "--load-pretrained-model", "false", "--tokenizer-name", "bytes"]
    flags += ["--task-name", corpus / "train.jsonl", "--seq-length", 128, "--batch-size", 16]
    return [*flags, "--precision", common.fast_precision(), "--pipeline-group-size", 2, *_ENDLESS]


@contextlib.contextmanager
def _two_stages(corpus: Path, folder: Path, mbit: float | None) -> Iterator[SiteRun]:
    """The run is stopped by a signal when this yields."""
    flags = [*_small(corpus), "--heartbeat-timeout", 3000]
    with site_run(2, flags, folder, mbit, _ROUND_TRIP_MS if mbit else 0) as run:
        for machine in (1, 2):
            run.join(machine, "--as-stage", core=machine - 1)
        run.advance(1, _TURN_UPDATES)
        run.signal(signal.SIGSTOP)
        yield run


def measure_speed(corpus: Path, scratch: Path, rounds: int) -> None:
    """torch's direct link has the same speed, and the round trip that one home has to the host."""
    peer = f"-m benchmarks.pipeline_peer --precision {common.fast_precision()} --micro-batches 8 --schedule"
    cases = {name: turns.Case(f"{peer} {name}", _MBIT, 2, round_trip_ms=_ROUND_TRIP_MS) for name in ("GPipe", "1F1B")}
    with contextlib.ExitStack() as running:
        slow = running.enter_context(_two_stages(corpus, scratch / "slow", _MBIT))
        fast = running.enter_context(_two_stages(corpus, scratch / "fast", None))
        peers = {}
        for name, case in cases.items():
            peers[name] = running.enter_context(turns.started(case, common.MODELS / "small", corpus, scratch / name))
            peers[name].advance(2)
            peers[name].signal(signal.SIGSTOP)
        seconds: dict[str, list[float]] = {name: [] for name in ("chained", "chained, uncapped", *peers)}
        for _ in range(rounds):
            seconds["chained"].append(mean_step(slow.turn(_TURN_UPDATES)))
            seconds["chained, uncapped"].append(mean_step(fast.turn(_TURN_UPDATES)))
            for name, contestant in peers.items():
                seconds[name].append(contestant.turn()[0])
            print(", ".join(f"{name} {own[-1]:.3f}" for name, own in seconds.items()), file=sys.stderr)
    for name, run in (("At 20 Mbit/s", slow), ("Uncapped", fast)):
        print(f"{name}: {re.findall(r'pipeline-1 runs .*', run.log(HOST))[-1]}")
    common.print_table(["pipeline", "seconds a step"], [[name, common.spread(own)] for name, own in seconds.items()])
    best_peer = min(peers, key=lambda name: statistics.median(seconds[name]))
    rows = [
        common.target_row(
            f"throughput of chained / {name}",
            [theirs / ours for theirs, ours in zip(seconds[name], seconds["chained"], strict=True)],
            least,
            at_most=False,
        )
        for name, least in (("chained, uncapped", 0.85), (best_peer, 3))
    ]
    common.print_targets(rows)


def measure_recovery(corpus: Path, scratch: Path) -> None:
    """Each stage in turn loses power in the middle of a message, while a spare is waiting."""
    rows = []
    with site_run(4, _small(corpus), scratch / "recovery", _MBIT, _ROUND_TRIP_MS) as run:
        for machine in (1, 2):
            run.join(machine, "--as-stage")
        run.advance(1, 3)
        for victim, spare in ((1, 3), (2, 4)):
            run.join(spare, "--as-stage")
            run.wait_until(lambda: "Standing by" in run.log(spare), "the spare")  # noqa: B023
            struck = run.machines[victim].inflict(Fault.POWER_OFF, after_bytes=20_000)
            resumed = run.advance(spare, 1)[0]["time"]
            what = f"seconds from the death of stage {victim} to the next update"
            rows.append(common.target_row(what, [resumed - struck], 30))
            run.advance(spare, 5)
    common.print_targets(rows)


def _resident_bytes(run: SiteRun, machine: int) -> int:
    """Pages that a machine's processes share count once."""
    with contextlib.suppress(psutil.Error):
        launcher = psutil.Process(run.processes[machine].pid)
        ranks = launcher.children(recursive=True)
        return int(launcher.memory_full_info().uss + sum(rank.memory_info().rss for rank in ranks))
    return 0


def measure_small_machines(corpus: Path, scratch: Path, steps: int = 24) -> None:
    """Three machines that cannot train GPT-2 alone fine-tune it together. One is killed and replaced on the way."""
    from huggingface_hub import snapshot_download

    model = snapshot_download("openai-community/gpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    common_flags = ["--model-name", model, "--seq-length", 128, "--batch-size", 2, "--micro-batch-size", 1]
    evaluation = [*common_flags, "--evaluation-data", corpus / "valid.jsonl", "--evaluation-num-batch", 8]
    before = common.run_quietly([*common.HIGHBALL, "eval", *evaluation, "--cache-dir", scratch])
    flags = [*evaluation, "--task-name", corpus / "train.jsonl", "--total-steps", steps, "--lr", 1e-4]
    budget = ["--device-memory", f"{(_MEMORY_CAP - _LIBRARY_BYTES) / 1e6:.0f}MB"]
    peaks = dict.fromkeys(range(1, 5), 0)
    with site_run(4, [*flags, "--sync-steps", 8], scratch / "small-machines", 200, 30) as run:

        def within_caps_until(condition: object) -> object:
            for machine in peaks.keys() & run.processes.keys():
                peaks[machine] = max(peaks[machine], _resident_bytes(run, machine))
                if peaks[machine] > _MEMORY_CAP:
                    run.fail(f"Machine {machine} has exceeded its memory cap.")
            return condition

        for machine in (1, 2, 3):
            run.join(machine, *budget)
        run.wait_until(lambda: within_caps_until(len(run.notes(2, "update")) >= steps // 2), "half of the run")
        run.machines[2].inflict(Fault.POWER_OFF)
        time.sleep(15)
        run.join(4, *budget)
        run.wait_until(lambda: within_caps_until(all(p.poll() is not None for p in run.processes.values())), "the end")
        run.wait_for_the_end()
    print(run.log(HOST), file=sys.stderr)
    alone = scratch / "alone" / "metrics.jsonl"
    alone.parent.mkdir()
    whole = common.run_ranks(
        ["dist_lm_train.py", *common_flags, "--task-name", corpus / "train.jsonl", "--total-steps", 2], 1, alone
    )
    first = float(re.findall(r"loss\W+(\d+\.\d+)", before)[-1])
    print(f"\nThe held-out loss went from {first:.3f} to {run.held_out_loss():.3f}.")
    print(f"The machines' peaks were {', '.join(f'{peak / 1e9:.2f}' for peak in peaks.values())} GB.")
    sent = max(record["pp_bytes"] for record in run.site_records(1))
    print(f"The first stage sent at most {sent:,} bytes an update. An uncompressed boundary has {2 * 128 * 768 * 4:,}.")
    common.print_targets(
        [
            common.target_row("peak of training the whole model / the cap", [whole[0] / _MEMORY_CAP], 1, at_most=False),
            common.target_row("held-out loss, after / before", [run.held_out_loss() / first], 1),
        ]
    )
