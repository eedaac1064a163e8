"""Forward and backward of one H3 block against one attention block, at the 125M model's width, on one thread."""

import argparse
import time

import torch

from benchmarks import common
from highball.modules.h3 import H3Config, H3Model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 8192])
    lengths = parser.parse_args().lengths
    torch.set_num_threads(1)
    blocks = H3Model(H3Config(vocab_size=8, num_hidden_layers=2)).layers
    rows = []
    for length in lengths:
        hidden = torch.randn(1, length, 768, requires_grad=True)
        seconds: list[list[float]] = [[], []]
        for _ in range(4):
            for block, times in zip(blocks, seconds, strict=True):
                started = time.perf_counter()
                with torch.autocast("cpu", torch.bfloat16, enabled=common.cpu_has_bf16()):
                    output = block(hidden)  # H3 builds its kernels here too, which training does once an update.
                output.sum().backward()
                times.append(time.perf_counter() - started)
        ratios = [h3 / attention for h3, attention in zip(*seconds, strict=True)][1:]
        rows.append([length, *(common.spread(times[1:]) for times in seconds), common.spread(ratios)])
    common.print_table(["tokens", "H3, s", "attention, s", "H3 / attention"], rows)
    common.print_targets([common.target_row(f"H3 / attention at {lengths[-1]:,} tokens", ratios, 1)])


if __name__ == "__main__":
    main()
