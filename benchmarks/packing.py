"""Short conversations on `small`: packed with document masks, against a plain transformers loop that pads each batch.

Both are eager, on one thread, with about 2,048 positions in an update. The figure is conversations a second.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import common
from highball.data.config import DataConfig
from highball.data.data import DataOpener
from highball.data.rules import DataRules, Reading
from highball.data.tokenizer import Tokenizer

_LENGTH = 512
_SEQUENCES = 4
_PADDED_BATCH = 8
_UPDATES = 10
_CONVERSATIONS = 4000


def short_chats(corpus: Path) -> list[tuple[str, str]]:
    """Cut questions and answers from the corpus. Their lengths are log-normal, as those of real chats roughly are."""
    lines = (corpus / "train.jsonl").read_text().split("\n")
    text = " ".join(" ".join(json.loads(line)["text"] for line in lines if line).split())
    text = text.encode("ascii", "ignore").decode()
    generator = random.Random(0)

    def excerpt(median: float, longest: int) -> str:
        start = generator.randrange(len(text) - longest)
        return text[start : start + min(longest, 2 + int(median * generator.lognormvariate(0, 0.8)))].strip()

    return [(excerpt(25, 140), excerpt(60, 340)) for _ in range(_CONVERSATIONS)]


def padded_speed(chats: list[tuple[str, str]], precision: str) -> float:
    """Each batch is padded to its own longest conversation, as transformers' collators do."""
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(common.MODELS / "small", use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    seconds = []
    for update in range(3 * _UPDATES):
        started = time.perf_counter()
        batch = chats[update * _PADDED_BATCH : (update + 1) * _PADDED_BATCH]
        rows = [torch.tensor([*f"User: {question}\nAssistant: {answer}\n".encode(), 256]) for question, answer in batch]
        labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            model(labels.clamp(min=0), attention_mask=labels >= 0, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return _PADDED_BATCH / statistics.mean(seconds[1:])


def packed_speed(path: Path, precision: str) -> float:
    scratch = path.parent
    metrics = Path(tempfile.mkdtemp(dir=scratch), "metrics.jsonl")
    flags = ["--model-name", common.MODELS / "small", "--load-pretrained-model", "false", "--tokenizer-name", "bytes"]
    flags += ["--seq-length", _LENGTH, "--batch-size", _SEQUENCES, "--micro-batch-size", _SEQUENCES]
    flags += ["--task-name", path, "--document-masks", "true", "--precision", precision, "--compile", "false"]
    common.run_ranks(["dist_lm_train.py", *flags, "--use-cuda", "false", "--total-steps", _UPDATES], 1, metrics)
    reading = Reading(DataConfig(task_name=str(path), seq_length=_LENGTH), Tokenizer("bytes"), DataRules())
    positions = DataOpener(reading, scratch, 60).open(1).tokens_per_epoch or 0  # With what packing leaves empty.
    step_seconds = statistics.mean(record["step_s"] for record in common.records(metrics)[1:])
    return _CONVERSATIONS * _SEQUENCES * _LENGTH / positions / step_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    common.add_corpus_flag(parser)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    precision = common.fast_precision()
    with tempfile.TemporaryDirectory() as scratch:
        chats = short_chats(common.corpus_or_default(flags.corpus, Path(scratch)))
        rows = (
            {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
            for question, answer in chats
        )
        path = Path(scratch, "chats.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        rounds = [(packed_speed(path, precision), padded_speed(chats, precision)) for _ in range(flags.rounds)]
    packed, padded = zip(*rounds, strict=True)
    common.print_table(
        ["conversations a second", ""], [["packed", common.spread(packed)], ["padded", common.spread(padded)]]
    )
    common.print_targets([common.target_row("packed / padded", [a / b for a, b in rounds], 1.5, at_most=False)])


if __name__ == "__main__":
    main()
