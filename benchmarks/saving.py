"""How long a checkpoint pauses training, against `torch.save` with fsync of the same state, for GPT-2 (124M)."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from transformers import GPT2Config

from benchmarks import common
from highball.training.config.flags import Parser, build_config
from highball.training.replica_group import ReplicaGroup
from highball.training.shutdown import Shutdown
from highball.training.startup import Startup

_FLAGS = f"""--load-pretrained-model false --tokenizer-name bytes --seq-length 128 --batch-size 4 --micro-batch-size 4
    --total-steps 1000 --compile false --precision {common.fast_precision()} --use-cuda false --keep-checkpoints 1"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="On the disk to measure. Default: the temporary one.")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=flags.folder) as scratch, ExitStack() as cleanup:
        GPT2Config().save_pretrained(scratch)
        data = common.corpus_or_default(None, Path(scratch)) / "train.jsonl"
        paths = [
            f"--model-name={scratch}",
            f"--task-name={data}",
            f"--cache-dir={scratch}",
            f"--checkpoint-path={scratch}/run",
        ]
        training = Parser("", "")
        training.add_settings()
        config = build_config(training.parse([*_FLAGS.split(), *paths]), {"OMP_NUM_THREADS": "1"})
        torch.set_num_threads(1)
        shutdown = Shutdown(mock.MagicMock(), config.network.timeout)
        cleanup.enter_context(shutdown.cleanup)
        trainer = Startup(config, ReplicaGroup(config, shutdown), shutdown, cleanup).build_trainer(None)
        assert trainer is not None
        trainer.reporter = mock.MagicMock()
        checkpointer = trainer.checkpointer
        blocked: list[float] = []

        def timed(call: Callable[[], object]) -> None:
            started = time.perf_counter()
            call()
            blocked.append(time.perf_counter() - started)

        # These two calls are the only places where training waits for a save.
        cleanup.enter_context(
            mock.patch.object(checkpointer, "release_state", partial(timed, checkpointer.release_state))
        )

        def seconds(save: bool) -> float:
            """Three updates. With a save, they also show how much the writer and the disk slow the machine."""
            blocked.clear()
            started = time.perf_counter()
            if save:
                timed(checkpointer.save)
            for _ in range(3):
                trainer.update()
            return time.perf_counter() - started

        def torch_save() -> float:
            state = {f"{shard.kind}/{shard.name}": shard.tensor for shard in trainer.data_parallel.tensor_shards()}
            started = time.perf_counter()
            with open(Path(scratch, "state.pt"), "wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            return time.perf_counter() - started

        seconds(save=False)
        steps, pauses, lost, peers = [], [], [], []
        for _ in range(flags.rounds):
            before = seconds(save=False)
            saving = seconds(save=True)
            pauses.append(sum(blocked))
            checkpointer._saver.wait()
            usual = statistics.mean([before, seconds(save=False)])
            steps.append(usual / 3)
            lost.append(saving - usual)
            peers.append(torch_save())
            Path(scratch, "state.pt").unlink()
    header = ["an update, s", "pause, s", "pause and slowing, s", "torch.save with fsync, s"]
    common.print_table(header, [[common.spread(values, ".2f") for values in (steps, pauses, lost, peers)]])
    ratios = [pause / peer for pause, peer in zip(pauses, peers, strict=True)]
    common.print_targets([common.target_row("pause / torch.save", ratios, 0.25)])


if __name__ == "__main__":
    main()
