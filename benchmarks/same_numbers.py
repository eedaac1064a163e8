"""Checks that two checkouts train to the same weights, bit for bit, in every mode and in several layouts.

Run it before and after a change that must not alter the numbers:

    git worktree add ../before COMMIT
    python -m benchmarks.same_numbers --against ../before
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

_COMMON = """--load-pretrained-model false --tokenizer-name bytes --seq-length 16 --batch-size 4 --micro-batch-size 2
    --total-steps 14 --lr 1e-2 --warmup-steps 2 --use-cuda false --compile false"""
_STREAMED = "--sync-steps 4 --sync-fragments 2"
# By name: the model, stages, replicas, and other flags.
RUNS = {
    "one rank": ("gpt2", 1, 1, "--scheduler cosine"),
    "allreduce": ("gpt2", 2, 2, "--pp-mode 1f1b --gradient-accumulate-step 2"),
    "allreduce, fp16": ("llama", 1, 3, "--fp16 --initial-loss-scale 1048576"),
    "compressed boundaries": ("gpt2", 3, 1, "--pp-mode zero_bubble --forward-bits 4 --backward-bits 8"),
    "zero1, muon": ("llama", 1, 3, "--dp-mode zero1 --optimizer muon --precision bf16"),
    "zero2, 8 bits": ("gpt2", 2, 2, "--dp-mode zero2 --optimizer 8bit-adam --use-offload"),
    "zero3, tensor parallel": ("llama", 1, 2, "--dp-mode zero3 --tensor-group-size 2 --precision bf16"),
    "cocktail_sgd": ("gpt2", 2, 2, "--dp-mode cocktail_sgd --quant-stochastic --train-warmup-steps 3"),
    "cocktail_sgd, 3": ("llama", 1, 3, "--dp-mode cocktail_sgd --sync-steps 2 --random-method random_wo_replacement"),
    "local, lora": ("gpt2", 2, 2, "--dp-mode local --sync-steps 3 --lora-rank 2"),
    "diloco": ("gpt2", 2, 2, f"--dp-mode diloco {_STREAMED} --optimizer muon"),
    "diloco, 3": ("llama", 1, 3, "--dp-mode diloco --sync-steps 6 --quant-bits 4 --precision bf16"),
    "diloco, tensor parallel": ("llama", 1, 2, f"--dp-mode diloco {_STREAMED} --tensor-group-size 2"),
    "sparseloco": ("gpt2", 1, 3, "--dp-mode sparseloco --sync-steps 3 --sync-delay 1 --train-warmup-steps 2"),
    "elastic allreduce": ("gpt2", 2, 2, "--elastic --min-replicas 2"),
    "elastic cocktail_sgd": ("llama", 1, 2, "--elastic --min-replicas 2 --dp-mode cocktail_sgd"),
    "elastic diloco": ("gpt2", 1, 3, f"--elastic --min-replicas 3 --dp-mode diloco {_STREAMED}"),
}
_SIZES = {"vocab_size": 264, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_TOKENS = {"bos_token_id": 256, "eos_token_id": 256}
_MODELS = {
    "gpt2": {"n_positions": 16},
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 16},
}


def _command(arguments: list[str]) -> None:
    from highball.cli.main import main

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(main(arguments))


def _highball(*arguments: object) -> None:
    process = multiprocessing.get_context("fork").Process(target=_command, args=(list(map(str, arguments)),))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"highball {' '.join(map(str, arguments))} failed.")


def record(checkout: Path, output: Path) -> None:
    """Write a digest of each run's exported weights. This must run in a process that has not imported Highball."""
    sys.path.insert(0, str(checkout))
    os.environ["OMP_NUM_THREADS"] = "1"
    from highball.cli import process

    if not Path(process.__file__).is_relative_to(checkout):
        sys.exit(f"Highball was imported from {process.__file__}, and not from {checkout}.")
    process.quiet_libraries()
    process.import_trainer()
    import torch._dynamo  # noqa: F401  Each run would import it again.

    digests = {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        text = scratch / "text.txt"
        text.write_text(" ".join(str(number**3) for number in range(2000)))
        for family, changes in _MODELS.items():
            (scratch / family).mkdir()
            config = {"model_type": family, **_SIZES, **_TOKENS, **changes}
            (scratch / family / "config.json").write_text(json.dumps(config))
        for number, (run, (family, stages, replicas, flags)) in enumerate(RUNS.items()):
            checkpoints = ["--checkpoint-path", scratch / f"run-{number}"]
            inputs = ["--model-name", scratch / family, "--task-name", text, "--cache-dir", scratch]
            layout = ["--pipeline-group-size", stages, "--data-group-size", replicas]
            _highball("train", *_COMMON.split(), *inputs, *layout, *checkpoints, *flags.split())
            exported = scratch / f"model-{number}"
            _highball("export", *checkpoints, "--output", exported)
            digests[run] = hashlib.sha256((exported / "model.safetensors").read_bytes()).hexdigest()
    output.write_text(json.dumps(digests))


def digests_of(checkout: Path, output: Path) -> dict[str, str]:
    if not output.exists():
        process = multiprocessing.get_context("spawn").Process(target=record, args=(checkout.resolve(), output))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"The runs in {checkout} failed.")
    digests: dict[str, str] = json.loads(output.read_text())
    return digests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, required=True, help="Another checkout of Highball.")
    parser.add_argument("--keep", type=Path, help="A file for that checkout's results, so that it runs only once.")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        theirs = digests_of(flags.against, flags.keep or Path(scratch, "theirs.json"))
        ours = digests_of(Path(__file__).parent.parent, Path(scratch, "ours.json"))
    different = [run for run in RUNS if ours[run] != theirs[run]]
    if different:
        sys.exit(f"These end with other weights: {'; '.join(different)}.")
    print(f"All {len(RUNS)} runs end with the same weights, bit for bit.")


if __name__ == "__main__":
    main()
