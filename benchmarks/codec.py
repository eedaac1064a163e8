"""The fused CPU kernels against the torch reference, on one thread, at the size of the `small` model."""

import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks import common
from highball.comm.compression import fused, reference
from highball.comm.compression.format import Format
from highball.comm.compression.mask import choose_mask

LENGTH = 3_545_856
SETTINGS = {
    "defaults": (Format(4, 0.2), "random_rolling", 0.1),
    "4 bits, top 0.5, mask 0.4": (Format(4, 0.5), "random_rolling", 0.4),
    "3 bits, top 0.01, no mask": (Format(3, 0.01), "random_rolling", 1.0),
    "stochastic, random mask": (Format(4, 0.2, stochastic=True), "random_wo_replacement", 0.1),
}


def milliseconds(job: Callable[[], None]) -> float:
    started = time.perf_counter()
    job()
    return (time.perf_counter() - started) * 1000


def main() -> None:
    torch.set_num_threads(1)
    x, base, target = torch.randn(3, LENGTH)
    rows, targets = [], []
    for name, (format, method, ratio) in SETTINGS.items():
        mask = choose_mask(method, ratio, LENGTH, "weights", 0, 0)
        payload = torch.empty(format.size(mask.count), dtype=torch.uint8)
        jobs = [partial(kernels.encode, x, base, mask, format, 0, payload) for kernels in (fused, reference)]
        jobs += [partial(kernels.add_decoded, payload, mask, format, 1.0, target) for kernels in (fused, reference)]
        rounds = [[milliseconds(job) for job in jobs] for _ in range(12)][1:]
        rows.append([name, *(common.spread(times) for times in zip(*rounds, strict=True))])
        targets.append(
            common.target_row(f"encoding, reference / fused: {name}", [r[1] / r[0] for r in rounds], 5, False)
        )
    common.print_table(["ms", "encode, fused", "encode, reference", "decode, fused", "decode, reference"], rows)
    common.print_targets(targets)


if __name__ == "__main__":
    main()
