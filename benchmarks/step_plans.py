"""The step time that `highball plan` predicts, against measured runs of `small` on two hosts.

The plan's one free figure, --device-tflops, is fitted to a single rank that runs in the same rounds.
Under gloo, a rank sends only once the receiver is ready, and `1f1b` asks for each gradient just before it needs it. The
plan counts those round trips.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks import common
from benchmarks.turns import HIGHBALL, SPEED_WORKLOAD, Case, race

_STAGES = "--pipeline-group-size 2 --micro-batch-size 2"
_FOUR_BITS = "--forward-bits 4 --backward-bits 4"
_UNCAPPED_MBIT = 10_000
# The flags of each layout, its link's speed, and its round trip.
_LAYOUTS = {
    "one rank": ("", None, 0),
    "2 stages, 1f1b": (f"{_STAGES} --pp-mode 1f1b", None, 0),
    "2 stages, gpipe": (_STAGES, 50, 20),
    "2 stages, gpipe, 4 bits": (f"{_STAGES} {_FOUR_BITS}", 20, 50),
    "2 stages, 1f1b, 4 bits": (f"{_STAGES} {_FOUR_BITS} --pp-mode 1f1b", 20, 50),
    "2 replicas, allreduce": ("--data-group-size 2", 100, 0),
    "2 replicas, diloco": ("--data-group-size 2 --dp-mode diloco", 10, 100),
}


def predicted_seconds(flags: str, case: Case, tflops: float) -> float:
    link = ["--bandwidth", case.mbit or _UNCAPPED_MBIT, "--latency", case.round_trip_ms / 2]
    model = ["--model-name", common.MODELS / "small", "--use-cuda", "false", "--device-tflops", tflops]
    return float(
        json.loads(common.run_quietly([*common.HIGHBALL, "plan", "--json", *model, *link, *flags.split()]))["step_s"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layouts", type=int, default=len(_LAYOUTS) - 1, help="How many of them to check.")
    common.add_corpus_flag(parser)
    arguments = parser.parse_args()
    shared = f"{SPEED_WORKLOAD} --precision {common.fast_precision()} --compile false"
    flags = {name: f"{shared} {own}" for name, (own, _, _) in _LAYOUTS.items()}
    cases = {
        name: Case(f"{HIGHBALL} {flags[name]}", mbit, steps=4, alone=not own, round_trip_ms=round_trip)
        for name, (own, mbit, round_trip) in list(_LAYOUTS.items())[: 1 + arguments.layouts]
    }
    with tempfile.TemporaryDirectory() as scratch:
        corpus = common.corpus_or_default(arguments.corpus, Path(scratch))
        figures = race(cases, common.MODELS / "small", corpus, Path(scratch), arguments.rounds)
    measured = {name: statistics.median(own.seconds) for name, own in figures.items()}
    tflops = predicted_seconds(flags["one rank"], cases["one rank"], 1) / measured["one rank"]
    rows = []
    for name in list(cases)[1:]:
        predicted = predicted_seconds(flags[name], cases[name], tflops)
        rows.append([name, f"{predicted:.3f}", f"{measured[name]:.3f}", f"{predicted / measured[name]:.2f}"])
    common.print_table([f"layout, at {tflops:.3g} TFLOP/s", "predicted", "measured", "predicted / measured"], rows)


if __name__ == "__main__":
    main()
