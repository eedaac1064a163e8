"""Time to AdamW allreduce's final loss, on `small` with two hosts at 10 Mbit/s: diloco and PowerSGD, with Muon.

The steps to that loss do not depend on the link, so they are counted on loopback. They are then priced at each
trainer's step on the capped link, measured in turns.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import common
from benchmarks.turns import HIGHBALL, SPEED_WORKLOAD, Case, race

UPDATES = 600
_OURS = f"""{HIGHBALL} {SPEED_WORKLOAD} --data-group-size 2 --compile true --adam-beta2 0.95 --adam-eps 1e-8
    --weight-decay 0.1 --evaluation-num-batch 8"""
# diloco has the settings that --link-mbit 10 picks here.
TRAINERS = {
    "allreduce": _OURS,
    "diloco": f"{_OURS} --optimizer muon --dp-mode diloco --sync-steps 4 --outer-momentum 0",
    "PowerSGD": "-m benchmarks.ddp_peer --hook powersgd --compile --optimizer muon --evaluation-sequences 128",
}


def curve(name: str, rate: float, corpus: Path, scratch: Path) -> list[tuple[int, float]]:
    metrics = Path(tempfile.mkdtemp(dir=scratch), "metrics.jsonl")
    flags = ["--model-name", common.MODELS / "small", "--total-steps", UPDATES, "--warmup-steps", 50, "--lr", rate]
    flags += [
        "--task-name",
        corpus / "train.jsonl",
        "--evaluation-data",
        corpus / "valid.jsonl",
        "--evaluation-steps",
        25,
    ]
    common.run_ranks([*TRAINERS[name].split(), *flags], 2, metrics)
    return [(record["step"], record["valid.loss"]) for record in common.records(metrics, "valid")]


def steps_to(points: list[tuple[int, float]], goal: float) -> float:
    for (before, high), (after, low) in itertools.pairwise(points):
        if low <= goal:
            return after - (after - before) * min(1, (goal - low) / (high - low))
    return float("inf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adamw-rates", type=float, nargs="+", default=[1.5e-3, 3e-3])
    parser.add_argument("--muon-rates", type=float, nargs="+", default=[3e-3, 6e-3])
    parser.add_argument("--results", type=Path, help="A JSON file of finished runs, which are not run again.")
    parser.add_argument("--rounds", type=int, default=5)
    common.add_corpus_flag(parser)
    flags = parser.parse_args()
    curves = json.loads(flags.results.read_text()) if flags.results and flags.results.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        corpus = common.corpus_or_default(flags.corpus, Path(scratch))
        for name in TRAINERS:
            for rate in flags.adamw_rates if name == "allreduce" else flags.muon_rates:
                if str(rate) not in curves.setdefault(name, {}):
                    curves[name][str(rate)] = curve(name, rate, corpus, Path(scratch))
                    if flags.results:
                        flags.results.write_text(json.dumps(curves))
                print(f"{name} at {rate}: {curves[name][str(rate)][-1][1]:.4f}", file=sys.stderr)
        goal = min(points[-1][1] for points in curves["allreduce"].values())
        rows = [
            [n, rate, f"{p[-1][1]:.4f}", f"{steps_to(p, goal):.0f}"]
            for n, own in curves.items()
            for rate, p in own.items()
        ]
        common.print_table(["trainer", "rate", "final held-out loss", f"steps to {goal:.4f}"], rows)
        if not flags.rounds:
            return
        cases = {name: Case(TRAINERS[name], 10, 8) for name in ("diloco", "PowerSGD")}
        figures = race(cases, common.MODELS / "small", corpus, Path(scratch), flags.rounds)
    steps = {name: min(steps_to(points, goal) for points in curves[name].values()) for name in cases}
    seconds = {name: steps[name] * statistics.median(figures[name].seconds) for name in cases}
    print("\n" + ", ".join(f"{name}: {total:.0f} s" for name, total in seconds.items()))
    common.print_targets(
        [common.target_row("time of diloco / PowerSGD", [seconds["diloco"] / seconds["PowerSGD"]], 0.7)]
    )


if __name__ == "__main__":
    main()
