"""Step time and bytes on the wire, against PyTorch's DDP, PowerSGD and pipelining, on two hosts with a core each."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks import common
from benchmarks.turns import HIGHBALL, SPEED_WORKLOAD, Case, Figures, race, step_target

_OURS, _DDP = f"{HIGHBALL} {SPEED_WORKLOAD} --compile true", "-m benchmarks.ddp_peer"
_PAIR, _STAGES = f"{_OURS} --data-group-size 2", f"{_OURS} --pipeline-group-size 2 --micro-batch-size 4"
_COCKTAIL, _ELASTIC = f"{_PAIR} --dp-mode cocktail_sgd", "--elastic --heartbeat-timeout 3000 --min-replicas 2"
_PIPELINING = "-m benchmarks.pipeline_peer --compile --schedule"
_SCHEDULES = ("GPipe", "1F1B", "Interleaved1F1B", "ZBVZeroBubble")

SUITES = {
    "slow": {
        "no peer": Case(_OURS, 10, alone=True),
        "cocktail_sgd": Case(_COCKTAIL, 10),
        "cocktail_sgd, far": Case(_COCKTAIL, 10, round_trip_ms=100),
        "diloco, far": Case(f"{_PAIR} --dp-mode diloco", 10, round_trip_ms=100),
        "cocktail_sgd, elastic": Case(f"{_COCKTAIL} {_ELASTIC}", 10),
    },
    "peers": {
        "cocktail_sgd": Case(_COCKTAIL, 10),
        "PowerSGD, eager": Case(f"{_DDP} --hook powersgd", 10, 4),
        "PowerSGD, compiled": Case(f"{_DDP} --hook powersgd --compile", 10, 4),
        "DDP, fp16 gradients": Case(f"{_DDP} --hook fp16", 10, 1),
    },
    "fast": {
        "DDP, eager": Case(_DDP, steps=6),
        "DDP, compiled": Case(f"{_DDP} --compile", steps=6),
        "allreduce": Case(_PAIR, steps=8),
        "allreduce, elastic": Case(f"{_PAIR} {_ELASTIC}", steps=8),
    },
    "stages": {
        **{f"torch's {name}": Case(f"{_PIPELINING} {name}", steps=6) for name in _SCHEDULES},
        **{name: Case(f"{_STAGES} --pp-mode {name}", steps=6) for name in ("gpipe", "1f1b", "zero_bubble")},
        **{f"torch's {name}, capped": Case(f"{_PIPELINING} {name}", 20, 2) for name in _SCHEDULES[:2]},
        "4-bit boundaries": Case(f"{_STAGES} --forward-bits 4 --backward-bits 4", 20, 6),
    },
}


def targets(suite: str, figures: dict[str, Figures]) -> list[list[str]]:
    def best(*names: str) -> str:
        return min(names, key=lambda name: statistics.median(figures[name].seconds))

    if suite == "slow":
        rows = [
            step_target(figures, name, "no peer", 1.1) for name in ("cocktail_sgd", "cocktail_sgd, far", "diloco, far")
        ]
        return [*rows, step_target(figures, "cocktail_sgd, elastic", "cocktail_sgd", 1.03)]
    if suite == "peers":
        fewer = [a / b for a, b in zip(figures["DDP, fp16 gradients"].sent, figures["cocktail_sgd"].sent, strict=True)]
        rows = [step_target(figures, "cocktail_sgd", "PowerSGD, eager", 0.5)]
        return [*rows, common.target_row("bytes of DDP, fp16 gradients / cocktail_sgd", fewer, 80, at_most=False)]
    if suite == "fast":
        rows = [
            step_target(figures, "allreduce", "DDP, eager", 0.8),
            step_target(figures, "allreduce", "DDP, compiled", 1),
        ]
        return [*rows, step_target(figures, "allreduce, elastic", "allreduce", 1.03)]
    theirs = best(*(f"torch's {name}" for name in _SCHEDULES))
    capped = best(*(n for n in figures if "capped" in n))
    rows = [step_target(figures, name, theirs, 1) for name in ("gpipe", "1f1b", "zero_bubble")]
    return [*rows, step_target(figures, capped, "4-bit boundaries", 2.5, at_most=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--rounds", type=int, default=5)
    common.add_corpus_flag(parser)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        corpus = common.corpus_or_default(flags.corpus, Path(scratch))
        for suite in flags.suites:
            figures = race(SUITES[suite], common.MODELS / "small", corpus, Path(scratch), flags.rounds)
            common.print_targets(targets(suite, figures))


if __name__ == "__main__":
    main()
