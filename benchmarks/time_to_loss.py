"""Time to AdamW allreduce's final loss, on `small` with two hosts at 10 Mbit/s: diloco and PowerSGD, with Muon.

The steps to that loss do not depend on the link, so they are counted on loopback. They are then priced at each
trainer's step on the capped link, measured in turns.
"""

import argparse
import functools
import itertools
import tempfile
import time
from pathlib import Path

from benchmarks import common
from benchmarks.turns import HIGHBALL, PRECISION, SPEED_WORKLOAD, Case, race

_OURS = f"""{HIGHBALL} {SPEED_WORKLOAD} --data-group-size 2 --compile true --adam-beta2 0.95 --adam-eps 1e-8
    --weight-decay 0.1 --evaluation-num-batch 8"""
_POWERSGD = f"""-m benchmarks.ddp_peer {PRECISION} --hook powersgd --compile --optimizer muon
    --evaluation-sequences 128"""
# Each trainer's flags, and the rates tried. The first sets the goal.
# "diloco" has the interval that --link-mbit 10 picks here. Both of its cases take the papers' outer step.
TRAINERS = {
    "allreduce, AdamW": (_OURS, (7e-4, 1.2e-3, 2e-3)),
    "diloco": (f"{_OURS} --optimizer muon --dp-mode diloco --sync-steps 4 --outer-momentum 0", (4e-3,)),
    "diloco, every 36": (f"{_OURS} --optimizer muon --dp-mode diloco --outer-momentum 0.4", (4e-3,)),
    "PowerSGD, rank 4": (f"{_POWERSGD} --powersgd-rank 4", (1.5e-3, 3e-3, 8e-3)),
    "PowerSGD, rank 16": (f"{_POWERSGD} --powersgd-rank 16", (4e-3,)),
}

Curve = list[tuple[int, float]]


def curve(trainer: str, rate: float, goal: float, workload: list[object], scratch: Path) -> Curve:
    """Held-out loss every 25 updates, until it is at the goal or the schedule ends."""
    metrics = Path(tempfile.mkdtemp(dir=scratch), "metrics.jsonl")
    flags = [*workload, "--warmup-steps", 50, "--lr", rate]
    with common.running_ranks([*trainer.split(), *flags, "--evaluation-steps", 25], 2, metrics) as ranks:
        while True:
            ended = [rank.poll() for rank in ranks]
            points = [(record["step"], record["valid.loss"]) for record in common.records(metrics, "valid")]
            if any(ended) or None not in ended or any(loss <= goal for _, loss in points):
                return points
            time.sleep(2)


def steps_to(points: Curve, goal: float) -> float | None:
    for (before, high), (after, low) in itertools.pairwise(points):
        if low <= goal:
            return after - (after - before) * min(1, (goal - low) / (high - low))
    return None


def price(steps: dict[str, float], corpus: Path, scratch: Path, flags: argparse.Namespace) -> None:
    cases = {name: Case(TRAINERS[name][0], 10, 8 if name == "diloco" else 4) for name in steps}
    figures = race(cases, common.MODELS / flags.model, corpus, scratch, flags.rounds)
    seconds = {name: [count * step for step in figures[name].seconds] for name, count in steps.items()}
    rows = [[name, "over " * (steps[name] == flags.updates) + common.spread(seconds[name], ".0f")] for name in steps]
    common.print_table(["trainer, at its best rate", "seconds to the loss"], rows)
    ratios = [ours / min(theirs) for ours, *theirs in zip(seconds.pop("diloco"), *seconds.values(), strict=True)]
    common.print_targets([common.target_row("time of diloco / the best PowerSGD", ratios, 0.7)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="Of timing. With 0, only the steps are counted.")
    parser.add_argument("--model", default="small", help="A folder under benchmarks/models.")
    parser.add_argument("--updates", type=int, default=600)
    parser.add_argument("--fewest", action="store_true", help="Try only the goal and diloco, eager and at one rate.")
    common.add_results_flag(parser)
    common.add_corpus_flag(parser)
    flags = parser.parse_args()
    results, goal, rows, steps = common.Results(flags.results), 0.0, [], {}
    with tempfile.TemporaryDirectory() as scratch:
        corpus = common.corpus_or_default(flags.corpus, Path(scratch))
        workload = ["--model-name", common.MODELS / flags.model, "--total-steps", flags.updates]
        workload += ["--task-name", corpus / "train.jsonl", "--evaluation-data", corpus / "valid.jsonl"]
        trainers = list(TRAINERS.items())
        if flags.fewest:
            trainers = [(name, (f"{trainer} --compile false", rates[:1])) for name, (trainer, rates) in trainers[:2]]
        for name, (trainer, rates) in trainers:
            run = functools.partial(curve, trainer, goal=goal, workload=workload, scratch=Path(scratch))
            # A run that stopped at one goal says nothing about a lower one.
            curves = [results.of(f"{name} at {rate}, to {goal}", functools.partial(run, rate)) for rate in rates]
            goal = goal or min(points[-1][1] for points in curves)
            counts = [steps_to(points, goal) for points in curves]
            for rate, points, count in zip(rates, curves, counts, strict=True):
                rows.append([name, rate, f"{count:.0f}" if count else f"never: it ends at {points[-1][1]:.3f}"])
            # A peer that never gets there is priced as if it did at its last update. We are not.
            if name.startswith("PowerSGD"):
                steps[name] = min(count or flags.updates for count in counts)
            elif name == "diloco":
                steps[name] = min(count or float("inf") for count in counts)
        common.print_table(["trainer", "rate", f"updates to a held-out loss of {goal:.3f}"], rows)
        if flags.rounds:
            price(steps, corpus, Path(scratch), flags)


if __name__ == "__main__":
    main()
