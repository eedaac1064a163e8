"""Groups a stage's parameters into chunks, which are the units that the optimizer flattens, shards and syncs."""

from collections import defaultdict

from torch import Tensor

from highball.modules import build
from highball.modules.stage import Stage
from highball.modules.tensor_parallel_plan import TensorParallelPlan
from highball.optimizer.chunks import Chunk, Weight


def castable_weights(stage: Stage, level: int) -> set[Tensor]:
    """Return the parameters of which forward may read a 16-bit copy, at the ZeRO `level` given.

    Without sharding, an embedding lookup reads the master weights directly. With sharding it needs a copy in any case,
    so that copy may as well have 16 bits.
    """
    tables: set[Tensor] = {table.weight for table in build.lookup_tables(stage)}
    return build.castable_parameters(stage) | (tables if level else set())


def make_chunks(stage: Stage, plan: TensorParallelPlan, level: int, lora: bool) -> list[Chunk]:
    """Return the stage's chunks, in the order of the forward pass. `level` is the ZeRO stage.

    Parameters that tensor parallelism splits are kept apart from replicated ones, so that every tensor-parallel rank
    compresses the replicated ones identically.
    """
    matrices = build.block_matrices(stage)
    limits = build.max_learning_rates(stage)
    castable = castable_weights(stage, level)
    tables = {table.weight for table in build.lookup_tables(stage)}
    head = set(stage.head.linear.parameters())
    places = stage.probe.places
    grouped: dict[str, list[Weight]] = defaultdict(list)
    for name, parameter in stage.parameters().items():
        if not parameter.requires_grad and not (lora and level == 3 and parameter in places):
            continue
        # Checkpoints store chunk names, so these suffixes must not change.
        chunk_name = build.chunk_name(stage.probe, parameter)
        if parameter in plan.shard_specs:
            chunk_name += ".sliced"
        if not parameter.requires_grad:
            chunk_name += ".frozen"
        grouped[chunk_name].append(
            Weight(
                name,
                parameter,
                decays=parameter.ndim >= 2 and parameter not in limits,
                matrix=parameter in matrices,
                castable=parameter in castable,
                table=parameter in tables,
                in_head=parameter in head,
                from_autograd=parameter not in head or (stage.first and len(places[parameter]) > 1),
                max_lr=limits.get(parameter),
                shard_spec=plan.shard_specs.get(parameter),
                partial=parameter in plan.partial,
            )
        )
    has_several_stages = not (stage.first and stage.last)
    chunks = []
    for name, weights in grouped.items():
        tied_across_stages = has_several_stages and name == build.TIED
        used_at = set.union(*(places[weight.parameter] for weight in weights))
        chunks.append(Chunk(name, weights, tied_across_stages, used_at))
    return sorted(chunks, key=lambda chunk: min(chunk.places))
