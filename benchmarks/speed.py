"""Step time and bytes on the wire, against PyTorch's DDP and PowerSGD, on two hosts with a core each."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks import common
from benchmarks.hosts import bytes_sent, hosts

WARM_UP, SLOW_MBIT = 4, 10
_HIGHBALL = """dist_lm_train.py --load-pretrained-model false --tokenizer-name bytes --seq-length 128 --batch-size 16
    --micro-batch-size 16 --precision bf16 --lr 1e-3 --use-cuda false"""
_PEER = "-m benchmarks.ddp_peer"


class Case(NamedTuple):
    flags: str
    mbit: int | None
    steps: int = 30
    alone: bool = False  # Two separate jobs, so that both cores are as busy as with a peer.


CASES = {
    "slow": {
        "no peer": Case(f"{_HIGHBALL} --dp-mode cocktail_sgd --data-group-size 1 --compile true", SLOW_MBIT, 60, True),
        "cocktail_sgd": Case(f"{_HIGHBALL} --dp-mode cocktail_sgd --data-group-size 2 --compile true", SLOW_MBIT, 60),
        "PowerSGD, eager": Case(f"{_PEER} --hook powersgd --compile false", SLOW_MBIT, 20),
        "PowerSGD, compiled": Case(f"{_PEER} --hook powersgd --compile true", SLOW_MBIT, 20),
        "DDP, fp16 gradients": Case(f"{_PEER} --hook fp16 --compile false", SLOW_MBIT, 3),
    },
    "fast": {
        "DDP, eager": Case(f"{_PEER} --hook none --compile false", None),
        "allreduce": Case(f"{_HIGHBALL} --dp-mode allreduce --data-group-size 2 --compile true", None),
        "DDP, compiled": Case(f"{_PEER} --hook none --compile true", None),
    },
}


def measure(case: Case, corpus: Path, scratch: Path) -> tuple[float, float]:
    """The median step in seconds, and the bytes that one host sent for each step."""
    warm_up = min(WARM_UP, case.steps // 2)
    metrics = [scratch / f"metrics-{rank}.jsonl" for rank in range(2)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0", "HIGHBALL_CACHE": str(scratch)}
    cores = sorted(os.sched_getaffinity(0))
    ranks: list[subprocess.Popen[bytes]] = []
    with hosts(2, case.mbit) as pair, open(scratch / "log", "w+") as log:
        try:
            for rank, host in enumerate(pair):
                metrics[rank].unlink(missing_ok=True)
                command = host.command(
                    *("taskset", "-c", cores[rank % len(cores)], sys.executable, *case.flags.split()),
                    *("--model-name", common.MODELS / "small", "--task-name", corpus / "train.jsonl"),
                    *("--dist-url", f"tcp://{pair[0].address}:9000", "--rank", 0 if case.alone else rank),
                    *("--total-steps", 100_000, "--metrics-file", metrics[rank]),
                )
                ranks.append(subprocess.Popen(command, env=environment, cwd=common.ROOT, stdout=log, stderr=log))

            def reach(step: int) -> tuple[int, int]:
                size = 0
                while all(process.poll() is None for process in ranks):
                    if metrics[0].exists() and size != (size := metrics[0].stat().st_size):
                        sent, done = bytes_sent(ranks[0].pid), metrics[0].read_bytes().count(b'"train"')
                        if done >= step:
                            return done, sent
                    time.sleep(0.01)
                sys.exit(f"A rank ended early:\n{Path(log.name).read_text()}")

            first, before = reach(warm_up)
            while case.alone and len(common.records(metrics[1])) < warm_up and ranks[1].poll() is None:
                first, before = reach(first + 1)
            last, after = reach(first + case.steps)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
    seconds = statistics.median(record["step_s"] for record in common.records(metrics[0])[first:last])
    return seconds, (after - before) / (last - first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    common.add_corpus_flag(parser)
    flags = parser.parse_args()
    cases = {name: case for link in flags.links for name, case in CASES[link].items()}
    seconds: dict[str, list[float]] = defaultdict(list)
    sent: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = common.corpus_or_default(flags.corpus, Path(scratch))
        for _ in range(flags.rounds):
            for name, case in cases.items():
                step, size = measure(case, corpus, Path(scratch))
                seconds[name].append(step)
                sent[name].append(size / 1000)
                print(f"{name}: {step:.3f} s, {size:,.0f} bytes", file=sys.stderr)

    def ratios(values: dict[str, list[float]], top: str, bottom: str) -> list[float]:
        return [a / b for a, b in zip(values[top], values[bottom], strict=True)]

    def step_target(top: str, bottom: str, limit: float) -> list[str]:
        return common.target_row(f"step of {top} / {bottom}", ratios(seconds, top, bottom), limit)

    rows = [
        [
            name,
            f"{case.mbit} Mbit/s" if case.mbit else "uncapped",
            common.spread(seconds[name]),
            common.spread(sent[name], ",.1f"),
        ]
        for name, case in cases.items()
    ]
    common.print_table(["trainer", "link", "seconds a step", "kB a step, one host"], rows)
    targets = []
    if "slow" in flags.links:
        compiled = common.spread(ratios(seconds, "cocktail_sgd", "PowerSGD, compiled"))
        fewer = ratios(sent, "DDP, fp16 gradients", "cocktail_sgd")
        targets += [step_target("cocktail_sgd", "no peer", 1.1), step_target("cocktail_sgd", "PowerSGD, eager", 0.5)]
        targets += [["step of cocktail_sgd / PowerSGD, compiled", compiled, "", ""]]
        targets += [common.target_row("bytes of DDP, fp16 gradients / cocktail_sgd", fewer, 80, at_most=False)]
    if "fast" in flags.links:
        targets += [step_target("allreduce", "DDP, eager", 0.8), step_target("allreduce", "DDP, compiled", 1)]
    common.print_targets(targets)


if __name__ == "__main__":
    main()
