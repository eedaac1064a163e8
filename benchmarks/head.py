"""The head and the loss at GPT-2's size, forward and backward, against a plain linear layer and cross-entropy."""

import argparse
import time

import torch
import torch.nn.functional as F

from benchmarks import common
from benchmarks.memory import Peak
from highball.modules.head import Head

WIDTH = 768
VOCABULARY = 50_257


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    tokens = parser.parse_args().tokens
    torch.set_num_threads(1)
    linear = torch.nn.Linear(WIDTH, VOCABULARY, bias=False)
    linear.weight.grad = gradient = torch.zeros_like(linear.weight)
    hidden = torch.randn(tokens, WIDTH)
    targets = torch.randint(VOCABULARY, (tokens,))

    def plain(dtype: torch.dtype) -> None:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(linear(hidden.clone().requires_grad_()).float(), targets)
        loss.backward()

    def ours(dtype: torch.dtype) -> None:
        Head(linear, []).loss_and_gradient(hidden, targets, dtype, 1 / tokens, {linear.weight: gradient})

    rows, targets_met = [], []
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))[: 1 + common.cpu_has_bf16()]:
        seconds: dict[object, list[float]] = {plain: [], ours: []}
        megabytes: dict[object, list[float]] = {plain: [], ours: []}
        for way in (plain, ours) * 3:
            with Peak() as peak:
                started = time.perf_counter()
                way(dtype)
                seconds[way].append(time.perf_counter() - started)
            megabytes[way].append(peak.above_start / 1e6)
        rows.append(
            [name, *(common.spread(values[way], ".4g") for values in (megabytes, seconds) for way in (ours, plain))]
        )
        for what, values, limit in (("peak", megabytes, 0.25), ("time", seconds, 1.1)):
            ratios = [a / b for a, b in zip(values[ours], values[plain], strict=True)]
            targets_met.append(common.target_row(f"{what}, ours / plain, {name}", ratios, limit))
    common.print_table(["", "MB, ours", "MB, plain", "seconds, ours", "seconds, plain"], rows)
    common.print_targets(targets_met)


if __name__ == "__main__":
    main()
