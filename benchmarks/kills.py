"""SIGKILL a 2 × 2 CocktailSGD job at random moments, resume it each time, and compare it with one never stopped."""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
from transformers import GPT2Config

from benchmarks import common
from highball.cli.main import main as highball
from highball.cli.process import quiet_libraries

_EVERY = 2
_FLAGS = f"""--load-pretrained-model false --tokenizer-name bytes --pipeline-group-size 2 --data-group-size 2
    --dp-mode cocktail_sgd --train-warmup-steps 21 --quant-stochastic --seq-length 32 --batch-size 4 --lr 1e-3
    --micro-batch-size 2 --scheduler constant --checkpoint-steps {_EVERY} --keep-checkpoints 2 --use-cuda false"""


def _command(arguments: list[str], log: Path) -> None:
    os.setpgid(0, 0)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    sys.exit(highball(arguments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    quiet_libraries()
    context = multiprocessing.get_context("forkserver")
    generator = random.Random(flags.seed)
    context.set_forkserver_preload(["highball.training.startup", "highball.comm.compression.fused", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        GPT2Config(
            vocab_size=264, n_embd=64, n_layer=2, n_head=4, n_positions=32, bos_token_id=256, eos_token_id=256
        ).save_pretrained(scratch)
        data = common.corpus_or_default(None, scratch) / "train.jsonl"
        log = scratch / "log"

        def start(*arguments: object) -> multiprocessing.process.BaseProcess:
            process = context.Process(target=_command, args=(list(map(str, arguments)), log))
            process.start()
            return process

        def train(run: str, steps: int, metrics: Path) -> multiprocessing.process.BaseProcess:
            paths = ["--model-name", scratch, "--task-name", data, "--cache-dir", scratch, "--metrics-file", metrics]
            return start("train", *_FLAGS.split(), *paths, "--checkpoint-path", scratch / run, "--total-steps", steps)

        reached, most_lost, mid_save = 0, 0, 0
        seen: set[Path] = set()
        for kill in range(flags.kills):
            process = train("killed", 10**6, metrics := scratch / f"{kill}.jsonl")
            # One kill in five comes during start-up or the resume.
            updates = generator.randint(1, 6) if kill % 5 else 0
            while len(common.records(metrics)) < updates and process.is_alive():
                time.sleep(0.01)
            time.sleep(generator.uniform(0, 0.1) if updates else generator.uniform(0.05, 1))
            if not process.is_alive() or process.pid is None:
                sys.exit(f"The job ended by itself:\n{log.read_text()[-2000:]}")
            ranks = psutil.Process(process.pid).children()
            os.killpg(process.pid, signal.SIGSTOP)  # A rank that saw another die would make an emergency save.
            os.killpg(process.pid, signal.SIGKILL)
            process.join()
            psutil.wait_procs(ranks, 0.3)
            if steps := [record["step"] for record in common.records(metrics)]:
                if steps[0] > reached + 1:
                    sys.exit(f"The metrics lack the steps between {reached} and {steps[0]}.")
                most_lost, reached = max(most_lost, reached + 1 - steps[0]), steps[-1]
            unfinished = {path for path in (scratch / "killed").glob("step-*") if not (path / "complete").exists()}
            mid_save += bool(unfinished - seen)
            seen |= unfinished
        weights = []
        for run in ("killed", "whole"):
            train(run, reached + 10, scratch / f"{run}.jsonl").join()
            start("export", "--checkpoint-path", scratch / run, "--output", scratch / f"{run}-model").join()
            weights.append((scratch / f"{run}-model" / "model.safetensors").read_bytes())
    header = ["kills", "of them during a save", "steps", "checkpoint every", "most steps done again", "final weights"]
    same = "bit for bit the same" if weights[0] == weights[1] else "DIFFERENT"
    common.print_table(header, [[flags.kills, mid_save, reached + 10, _EVERY, most_lost, same]])


if __name__ == "__main__":
    main()
