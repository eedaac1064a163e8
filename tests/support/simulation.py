"""Pieces of the plain simulations that the compressed modes are held to."""

import torch
from torch import nn


def compress(values, bits, topk):
    """Top-k in blocks that keep 128 each, then rounding against each block's largest magnitude."""
    if bits == 32 and topk == 1:
        return values.clone()
    levels, length, result = 2 ** (bits - 1) - 1, round(128 / topk), torch.zeros_like(values)
    for block, out in zip(values.split(length), result.split(length), strict=True):
        kept = block.abs().argsort(descending=True, stable=True)[: -(-len(block) * 128 // length)]
        top = block[kept].abs().mean() if bits == 1 else block.abs().max()
        scale = (
            top.bfloat16() if top.bfloat16() >= top else top.bfloat16().nextafter(torch.tensor(torch.inf).bfloat16())
        )
        units = 1 - 2.0 * (block[kept] < 0) if bits == 1 else (block[kept] / scale * levels).round() / levels
        out[kept] = units * scale if top else 0
    return result


def flat_chunks(model):
    """Moves the model's weights into one vector for each chunk, laid out as docs/replicas.md says."""
    chunks = {}
    for name, parameter in model.named_parameters():
        block = f"block.{name.split('.')[2]}" if ".h." in name else None
        chunk = block or {"wte": "tied", "wpe": "embeddings", "ln_f": "head"}[name.split(".")[1]]
        chunks.setdefault(chunk, []).append((".ln_" in name, parameter))
    vectors = {}
    for chunk, members in chunks.items():
        parameters = [parameter for _, parameter in sorted(members, key=lambda member: member[0])]
        vectors[chunk] = nn.utils.parameters_to_vector(parameters).detach()
        nn.utils.vector_to_parameters(vectors[chunk], parameters)
    return vectors
