"""Dealing sequences out to replicas, iterations and micro-batches."""

import torch

from highball.comm.compression.mask import key_of
from highball.data.packing import Packed
from highball.data_parallel.mode import Mode
from highball.pipeline_parallel.executor import MicroBatch, Objective
from highball.training.config.run_config import Config


def counted_tokens(sequences: Packed) -> int:
    return int(sequences.counted[:, 1:].sum())  # Nothing predicts a sequence's first token.


def objective_of(sequences: Packed, share: Packed, mode: Mode) -> tuple[Objective, int]:
    """What makes the loss a mean, and over how many tokens."""
    elastic = mode.context.consensus.elastic
    pooled = sequences if mode.exact and not elastic else share
    tokens = counted_tokens(pooled)
    divisor = mode.context.nominal_tokens if mode.exact and elastic else max(1, tokens)  # The mode then rescales.
    sequence_weight = (tokens / divisor if tokens else 1) / len(pooled.tokens)
    return Objective(1 / divisor, sequence_weight, mode.context.scale.value), tokens


def rows_of(sequences: Packed, start: int, count: int) -> Packed:
    return Packed(sequences.tokens[start : start + count], sequences.counted[start : start + count])


def micro_batches(sequences: Packed, size: int, *dropout_key: int) -> list[MicroBatch]:
    parts = zip(
        torch.from_numpy(sequences.tokens).long().split(size),
        torch.from_numpy(sequences.counted).split(size),
        strict=True,
    )
    return [MicroBatch(tokens, counted, key_of(*dropout_key, number)) for number, (tokens, counted) in enumerate(parts)]


def replica_share(sequences: Packed, config: Config) -> Packed:
    share = len(sequences.tokens) // config.layout.data_group_size
    return rows_of(sequences, config.topology.replica * share, share)


def iterations(share: Packed, config: Config, update: int) -> list[list[MicroBatch]]:
    stage_in_job = (config.layout.rank or 0) // config.layout.tensor_group_size  # Its slices share their dropout.
    size, key = config.batch.batch_size, (config.data.seed, update, stage_in_job)
    starts = range(0, len(share.tokens), size)
    return [micro_batches(rows_of(share, start, size), config.batch.micro_batch_size, *key, start) for start in starts]
