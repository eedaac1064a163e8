"""Which of a stage's weights go into which chunk."""

from collections import defaultdict

from torch import Tensor

from highball.modules import build
from highball.modules.stage import Stage
from highball.modules.tensor_parallel_plan import TensorParallelPlan
from highball.optimizer.chunks import Chunk, Weight


def castable_weights(stage: Stage, level: int) -> set[Tensor]:
    """Unsharded, a lookup reads the master itself. Sharded, it needs a copy, and that may as well have 16 bits."""
    tables: set[Tensor] = {table.weight for table in build.lookup_tables(stage)}
    return build.castable_parameters(stage) | (tables if level else set())


def make_chunks(stage: Stage, plan: TensorParallelPlan, level: int, lora: bool) -> list[Chunk]:
    """In the order of the forward pass. What all slices hold alike has chunks of its own, and is compressed alike."""
    matrices = build.block_matrices(stage)
    limits = build.max_learning_rates(stage)
    castable = castable_weights(stage, level)
    tables = {table.weight for table in build.lookup_tables(stage)}
    head, places = set(stage.head.linear.parameters()), stage.probe.places
    grouped: dict[str, list[Weight]] = defaultdict(list)
    for name, parameter in stage.parameters().items():
        if not parameter.requires_grad and not (lora and level == 3 and parameter in places):
            continue
        traits = ".sliced" * (parameter in plan.shard_specs) + ".frozen" * (not parameter.requires_grad)
        grouped[build.chunk_name(stage.probe, parameter) + traits].append(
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
    split = not (stage.first and stage.last)
    chunks = [
        Chunk(name, weights, split and name == build.TIED, set.union(*(places[w.parameter] for w in weights)))
        for name, weights in grouped.items()
    ]
    return sorted(chunks, key=lambda chunk: (min if stage.first else max)(chunk.places))
