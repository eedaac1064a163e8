"""Held-out loss of the `tiny` model on four replicas: what compression costs, and what Muon wins back."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import common

WORKLOAD = """--load-pretrained-model false --tokenizer-name bytes --seq-length 64 --batch-size 8 --micro-batch-size 8
    --data-group-size 4 --total-steps 1000 --warmup-steps 50 --scheduler linear --adam-beta2 0.95 --adam-eps 1e-8
    --weight-decay 0.1 --clip-grad 1 --precision fp32 --evaluation-num-batch 128 --use-cuda false"""
RATES = {"adamw": 5e-3, "muon": 1e-2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--adamw-lr", type=float, default=RATES["adamw"])
    parser.add_argument("--muon-lr", type=float, default=RATES["muon"])
    common.add_corpus_flag(parser)
    flags = parser.parse_args()
    rows, losses = [], {}
    with tempfile.TemporaryDirectory() as scratch:
        corpus, metrics = common.corpus_or_default(flags.corpus, Path(scratch)), Path(scratch, "metrics.jsonl")
        for mode in ("allreduce", "cocktail_sgd"):
            for optimizer, rate in (("adamw", flags.adamw_lr), ("muon", flags.muon_lr)):
                found = losses[mode, optimizer] = list[float]()
                for seed in range(1, flags.seeds + 1):
                    metrics.unlink(missing_ok=True)
                    command = [*common.HIGHBALL, "train", *WORKLOAD.split(), "--model-name", common.MODELS / "tiny"]
                    command += ["--task-name", corpus / "train.jsonl", "--evaluation-data", corpus / "valid.jsonl"]
                    command += ["--dp-mode", mode, "--optimizer", optimizer, "--lr", rate, "--seed", seed]
                    common.run_quietly([*command, "--metrics-file", metrics, "--cache-dir", scratch])
                    found.append(common.records(metrics, "valid")[-1]["valid.loss"])
                    print(f"{mode}, {optimizer}, seed {seed}: {found[-1]:.4f}", file=sys.stderr)
                start, end = common.records(metrics, "start")[0], common.records(metrics, "end")[0]
                sent = statistics.mean(record["dp_bytes"] for record in common.records(metrics))
                ring = 2 * 3 / 4 * 2 * start["stage_parameters"]
                traffic = [
                    f"{sent:,.0f}",
                    f"{ring / sent:.3g}",
                    f"{start['startup_bytes']:,}",
                    f"{end['closing_bytes']:,}",
                ]
                rows.append([mode, optimizer, common.spread(found, ".3f"), *traffic])
    header = [
        "mode",
        "optimizer",
        "held-out loss",
        "bytes an update",
        "16-bit ring / that",
        "start-up",
        "closing average",
    ]
    common.print_table(header, rows)
    ratios = [a / b for a, b in zip(losses["cocktail_sgd", "muon"], losses["allreduce", "adamw"], strict=True)]
    common.print_targets([common.target_row("loss of cocktail_sgd with Muon / allreduce with AdamW", ratios, 1)])


if __name__ == "__main__":
    main()
