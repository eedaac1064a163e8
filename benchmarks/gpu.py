"""On one GPU: the CUDA codec, a GPT-2 step against a compiled plain loop, and the H3 script's step."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GPT2Config

from benchmarks import common
from highball.comm.compression import reference
from highball.comm.compression.format import Format
from highball.comm.compression.kernels import kernels_for
from highball.comm.compression.mask import choose_mask
from highball.modules.h3 import H3Config

SECTOR_BYTES = 32  # A GPU reads and writes its memory in these.
WARM_UP = 3


class Bench:
    def __init__(self, dry_run: bool, scratch: Path) -> None:
        self.dry_run, self.scratch = dry_run, scratch
        self.device = torch.device("cpu") if dry_run else torch.device("cuda", 0)
        self.data = common.corpus_or_default(None, scratch) / "train.jsonl"

    def seconds(self, job: Callable[[], object], repeats: int = 10) -> float:
        wait = torch.cpu.synchronize if self.dry_run else torch.cuda.synchronize
        for _ in range(WARM_UP):
            job()
        wait()
        started = time.perf_counter()
        for _ in range(repeats):
            job()
        wait()
        return (time.perf_counter() - started) / repeats

    def codec(self) -> list[list[str]]:
        length, format = 64_000 if self.dry_run else 256_000_000, Format(4, 0.2)
        kernels = kernels_for(self.device, format)
        mask = choose_mask("random_rolling", 0.1, length, "weights", 0, 0)
        x, base, target = torch.randn(3, length, device=self.device)
        payload = torch.empty(format.size(mask.count), dtype=torch.uint8, device=self.device)
        bandwidth = 2 * x.nbytes / self.seconds(lambda: target.copy_(x))
        # The mask's stride is wider than a sector, so each value costs one: read twice, or read and written.
        moved = {
            "encode": 2 * mask.count * SECTOR_BYTES,
            "add_decoded": 2 * mask.count * format.topk_ratio * SECTOR_BYTES,
        }
        arguments = {"encode": (x, base, mask, format, 0, payload), "add_decoded": (payload, mask, format, 1.0, target)}
        rows = []
        for name in moved:
            ours, theirs = (
                self.seconds(partial(getattr(codec, name), *arguments[name])) for codec in (kernels, reference)
            )
            rows.append(common.target_row(f"{name}, torch reference / kernel", [theirs / ours], 10, at_most=False))
            share = (moved[name] + len(payload)) / ours / bandwidth
            rows.append(common.target_row(f"{name}, bytes a second / those of a copy", [share], 0.5, at_most=False))
        return rows

    def highball_step(
        self, name: str, config: GPT2Config | H3Config, length: int, batch: int, micro: int
    ) -> tuple[float, int]:
        folder = self.scratch / name
        config.save_pretrained(folder)
        command = [*common.HIGHBALL, "train", "--model-name", folder, "--load-pretrained-model", "false"]
        command += [
            "--tokenizer-name",
            "bytes",
            "--task-name",
            self.data,
            "--cache-dir",
            self.scratch,
            "--total-steps",
            13,
        ]
        command += ["--seq-length", length, "--batch-size", batch, "--micro-batch-size", micro]
        command += [
            "--use-cuda",
            not self.dry_run,
            "--compile",
            not self.dry_run,
            "--metrics-file",
            folder / "metrics",
        ]
        common.run_quietly(command)
        records = common.records(folder / "metrics")[WARM_UP:]
        return statistics.median(record["step_s"] for record in records), records[-1]["peak_memory_bytes"]

    def plain_step(self, config: GPT2Config, length: int, batch: int) -> float:
        model = AutoModelForCausalLM.from_config(config).to(self.device).train()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        compiled = torch.compile(model, disable=self.dry_run)
        tokens = torch.randint(256, (batch, length), device=self.device)
        dtype = (
            torch.bfloat16 if self.dry_run or torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        )

        def step() -> None:
            with torch.autocast(self.device.type, dtype):
                loss = compiled(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()

        return self.seconds(step)

    def models(self) -> list[list[str]]:
        width, depth, vocabulary, length = (24, 2, 264, 8) if self.dry_run else (768, 12, 50_264, 1024)
        gpt2 = partial(GPT2Config, vocab_size=vocabulary, n_embd=width, n_layer=depth, attn_pdrop=0.0, resid_pdrop=0.0)
        ours, _ = self.highball_step("gpt2", gpt2(), length, 8, 8)
        h3, h3_memory = self.highball_step("h3", H3Config(vocabulary, width, depth), 2 * length, 32, 1)
        transformer, _ = self.highball_step("transformer", gpt2(n_positions=2 * length), 2 * length, 32, 1)
        plain = self.plain_step(gpt2(), length, 8)
        steps = {"GPT-2": ours, "GPT-2, compiled plain loop": plain, "H3 125M": h3, "its transformer": transformer}
        common.print_table(["model", "seconds a step"], [[name, f"{value:.4f}"] for name, value in steps.items()])
        return [
            common.target_row("step, GPT-2 / compiled plain loop", [ours / plain], 1),
            common.target_row("step, H3 / transformer", [h3 / transformer], 1.3),
            common.target_row("H3's peak memory, GB", [h3_memory / 1e9], 16),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="Run tiny sizes on the CPU. The figures mean nothing.")
    dry_run = parser.parse_args().rehearse
    if not dry_run and not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print("A dry run on the CPU" if dry_run else torch.cuda.get_device_name(0))
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(dry_run, Path(scratch))
        common.print_targets(bench.models() + bench.codec())


if __name__ == "__main__":
    main()
