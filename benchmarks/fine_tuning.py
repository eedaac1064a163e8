"""The gain kept when four replicas fine-tune distilgpt2 with AdamW. It runs in the simulator, and needs 12 GB."""

import argparse
import functools
import tempfile
from pathlib import Path

from benchmarks import common
from benchmarks.simulator import Simulator

WORKLOAD = """--seq-length 128 --batch-size 2 --micro-batch-size 8 --warmup-steps 10 --lr 1e-4 --precision fp32
    --compile false --use-cuda false --evaluation-num-batch 32"""
RECOMMENDED = "--dp-mode diloco --sync-steps 6 --outer-lr 2.2 --outer-momentum 0 --error-decay 0.9"
CASES = {
    "alone": "",
    "allreduce": "--batch-size 8 --evaluation-num-batch 8",  # One replica takes the batch of four.
    "diloco": f"--data-group-size 4 {RECOMMENDED}",
}


def held_out_loss(flags: list[object]) -> float:
    return Simulator(flags).run().loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--updates", type=int, default=108)
    common.add_results_flag(parser)
    common.add_corpus_flag(parser)
    flags = parser.parse_args()
    finished = common.Results(flags.results)
    losses = {}
    with tempfile.TemporaryDirectory() as scratch:
        corpus = common.corpus_or_default(flags.corpus, Path(scratch))
        shared = [*WORKLOAD.split(), "--model-name", flags.model, "--total-steps", flags.updates]
        shared += ["--task-name", corpus / "train.jsonl", "--evaluation-data", corpus / "valid.jsonl"]
        for name, case in CASES.items():
            losses[name] = finished.of(name, functools.partial(held_out_loss, [*shared, *case.split()]))
    common.print_table(["run", "held-out loss"], [[name, f"{loss:.4f}"] for name, loss in losses.items()])
    kept = (losses["alone"] - losses["diloco"]) / (losses["alone"] - losses["allreduce"])
    common.print_targets([common.target_row("gain kept when fine-tuning", [kept], 0.85, at_most=False)])


if __name__ == "__main__":
    main()
