"""Vectors that are hard on a codec, and the comparison of an implementation with the reference."""

import random

import torch

from highball.comm.compression import reference
from highball.comm.compression.format import Format
from highball.comm.compression.mask import choose_mask

KINDS = ["normal", "zeros", "sparse", "ties", "huge", "denormal", "wide", "broken"]
METHODS = ["random_rolling", "random_w_replacement", "random_wo_replacement"]
BITS = [1, 2, 3, 4, 5, 6, 7, 8, 32]


def vector(kind, length, seed):
    generator = torch.Generator().manual_seed(seed)
    normal = torch.randn(length, generator=generator)
    rare = torch.rand(length, generator=generator) < 0.01
    return {
        "normal": normal,
        "zeros": torch.zeros(length),
        "sparse": normal * rare,
        "ties": (normal * 2).round() / 2,
        "huge": (normal * 2e38).clamp(-3.4e38, 3.4e38),
        "denormal": normal * 1e-42,
        "wide": normal * 10 ** (torch.rand(length, generator=generator) * 60 - 30),
        "broken": torch.where(rare, torch.where(normal > 0, torch.nan, -torch.inf), normal),
    }[kind]


def assert_like_reference(kernels, kind, length, format, method, ratio, subtract, seed, device="cpu"):
    mask, results = choose_mask(method, ratio, length, "block", seed, seed % 100), []
    for implementation, where in ((kernels, device), (reference, "cpu")):
        x, base = (vector(kind, length, seed + n).to(where) for n in range(2))
        payloads = torch.full((2, format.size(mask.count)), 0xAA, dtype=torch.uint8, device=where)
        implementation.encode(x, base if subtract else None, mask, format, seed, payloads[0])
        implementation.encode(base, None, mask, format, seed // 2, payloads[1])
        targets = [vector("normal", length, n).to(where) for n in range(2)]
        implementation.add_decoded(payloads, mask, format, -1 / 3, *targets[: 1 + subtract])
        results.append([tensor.cpu() for tensor in (payloads, *targets)])
    torch.testing.assert_close(
        *results, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{kind}, {format}, {mask}: {text}"
    )


def seeded_cases(count, most_blocks):
    """Arguments for `assert_like_reference` that cover every pair of kind and bits within 72 cases."""
    generator = random.Random(0)
    for number in range(count):
        topk, bucket = generator.choice([0.01, 0.2, 0.3, 0.5, 0.99, 1.0]), generator.choice([1, 3, 40, 64, 128])
        format = Format(BITS[number % 9], topk, min(bucket, 40) if topk < 0.1 else bucket, generator.random() < 0.4)
        ratio = generator.choice([0.1, 0.4, 0.77, 1.0])
        length = generator.randint(1, int(most_blocks * format.block_length / ratio))
        yield (
            KINDS[number % 8],
            length,
            format,
            generator.choice(METHODS),
            ratio,
            generator.random() < 0.5,
            generator.getrandbits(32),
        )
