"""ZeRO on the `medium` model (110M parameters): memory and speed against FSDP2, and `highball plan` against both."""

import argparse
import functools
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import common
from benchmarks.turns import HIGHBALL, PRECISION, Case, race, step_target

_BATCH = "--seq-length 128 --batch-size 4"
_OURS, _FSDP = (
    f"{HIGHBALL} {_BATCH} --micro-batch-size 4 --compile false",
    f"-m benchmarks.ddp_peer --fsdp {_BATCH} {PRECISION}",
)
# Bytes a parameter on one of four replicas, with fp32 gradients.
FORMULAS = {"allreduce": 18, "zero1": 6 + 12 / 4, "zero2": 2 + 16 / 4, "zero3": 18 / 4}
if not common.cpu_has_bf16():  # In fp32 the master weights are also those that forward reads.
    FORMULAS = {"allreduce": 16, "zero1": 8 + 8 / 4, "zero2": 4 + 12 / 4, "zero3": 16 / 4}
LAYOUTS = {mode: (4, f"--data-group-size 4 --dp-mode {mode}") for mode in FORMULAS} | {
    "2 stages, 1f1b": (2, "--pipeline-group-size 2 --pp-mode 1f1b --micro-batch-size 2 --batch-size 8"),
    "2 tensor-parallel ranks × 2, zero2": (
        4,
        "--tensor-group-size 2 --data-group-size 2 --dp-mode zero2 --micro-batch-size 2",
    ),
    "diloco, recomputed": (2, "--data-group-size 2 --dp-mode diloco --sync-steps 2 --activation-checkpointing"),
    "2 stages × 2, zero3, 4 bits": (4, "--pipeline-group-size 2 --data-group-size 2 --dp-mode zero3 --forward-bits 4"),
}


class Measured(NamedTuple):
    peak: int  # Of rank 0, resident, from start-up to the end of saving.
    metrics: Path


def measure(flags: str, ranks: int, model: str, corpus: Path, scratch: Path) -> Measured:
    metrics = Path(tempfile.mkdtemp(dir=scratch), "metrics.jsonl")
    checkpoints = scratch / "checkpoints"
    paths = [
        "--model-name",
        common.MODELS / model,
        "--task-name",
        corpus / "train.jsonl",
        "--checkpoint-path",
        checkpoints,
    ]
    peaks = common.run_ranks([*flags.split(), *paths, "--total-steps", 2, "--world-size", ranks], ranks, metrics)
    shutil.rmtree(checkpoints)
    return Measured(peaks[0], metrics)


def plan(flags: str, model: str) -> Any:
    command = [*common.HIGHBALL, "plan", "--json", *flags.split()[1:], "--model-name", common.MODELS / model]
    return json.loads(common.run_quietly(command))["ranks"][0]


def memory(corpus: Path, scratch: Path, names: list[str], model: str) -> None:
    @functools.cache
    def floor(compresses: bool) -> int:
        """A tiny model's run, with the same libraries: the codec brings in numba."""
        return measure(
            f"{_OURS} --data-group-size 2 --dp-mode {'diloco' if compresses else 'zero3'}", 2, "tiny", corpus, scratch
        ).peak

    rows, targets, peaks = [], [], {}
    for name in names:
        ranks, flags = LAYOUTS[name]
        run = measure(f"{_OURS} {flags}", ranks, model, corpus, scratch)
        planned = plan(f"{_OURS} {flags}", model)
        start = common.records(run.metrics, "start")[0]
        updates = common.records(run.metrics)
        peaks[name] = run.peak - floor("diloco" in flags or "-bits" in flags)
        keys = ("dp_bytes", "pp_bytes", "tp_bytes")
        sent = {key: sum(update.get(key, 0) for update in updates) / len(updates) for key in keys}
        traffic = max((planned[key] / sent[key] for key in keys if sent[key] > 1000), key=lambda ratio: abs(ratio - 1))
        state = f"{start['state_bytes'] / start['stage_parameters'] / FORMULAS[name]:.3f}" if name in FORMULAS else ""
        rows.append(
            [name, f"{peaks[name] / 1e6:,.0f}", state, f"{planned['memory_bytes'] / peaks[name]:.2f}", f"{traffic:.3f}"]
        )
        print(rows[-1], planned["device"], flush=True)
        targets.append([abs(float(state or 1) - 1), abs(planned["memory_bytes"] / peaks[name] - 1), abs(traffic - 1)])
    peaks["FSDP2"] = measure(_FSDP, 4, model, corpus, scratch).peak - measure(_FSDP, 2, "tiny", corpus, scratch).peak
    rows.append(["FSDP2", f"{peaks['FSDP2'] / 1e6:,.0f}", "", "", ""])
    common.print_table(["layout", "peak, MB", "state / formula", "plan / peak", "plan / traffic"], rows)
    limits = {"state from its formula": 0.1, "plan from the peak": 0.15, "plan from the traffic": 0.05}
    worst = [
        common.target_row(f"the furthest {what}", [max(errors)], limits[what])
        for what, *errors in zip(limits, *targets, strict=True)
    ]
    pairs = [(peer, limit) for peer, limit in (("FSDP2", 1), ("allreduce", 0.5)) if {peer, "zero3"} <= peaks.keys()]
    common.print_targets(
        worst + [common.target_row(f"peak of zero3 / {p}", [peaks["zero3"] / peaks[p]], limit) for p, limit in pairs]
    )


def speed(corpus: Path, scratch: Path, rounds: int) -> None:
    cases = {mode: Case(f"{_OURS} --data-group-size 2 --dp-mode {mode}", steps=2) for mode in FORMULAS}
    figures = race(cases | {"FSDP2": Case(_FSDP, steps=2)}, common.MODELS / "medium", corpus, scratch, rounds)
    rows = [step_target(figures, mode, "allreduce", 1.1) for mode in ("zero1", "zero2")]
    common.print_targets([*rows, step_target(figures, "zero3", "FSDP2", 1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=("memory", "speed"), default=["memory", "speed"])
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default="medium", help="Of the memory part: a folder under benchmarks/models.")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        corpus = common.corpus_or_default(None, Path(scratch))
        if "memory" in flags.parts:
            memory(corpus, Path(scratch), flags.layouts, flags.model)
        if "speed" in flags.parts:
            speed(corpus, Path(scratch), flags.rounds)


if __name__ == "__main__":
    main()
