"""What a rank sends for one update, in bytes, under the names of the metrics."""

from collections import Counter
from collections.abc import Sequence

from highball.comm.compression.activations import field_sizes
from highball.data_parallel.config import COMPRESSED_MODES
from highball.data_parallel.gradient.parameter_coordinator import access_order
from highball.data_parallel.outer.peer_aggregator import bytes_an_update
from highball.modules.build import TIED
from highball.modules.tensor_parallel_plan import COLUMN, GATHERED, ROW, SCATTERED, base_layer
from highball.optimizer.chunks import Chunk
from highball.optimizer.flat import Pass
from highball.optimizer.working import Working
from highball.pipeline_parallel.schedules import SCHEDULES, Do
from highball.training.config.run_config import Config
from highball.training.plan.memory import micro_batch_sizes
from highball.training.plan.model_sizes import ModelSizes, Sized


def estimate_traffic(
    model_sizes: ModelSizes, config: Config, sized: Sequence[Sized], places: Sequence[int]
) -> dict[str, int]:
    layout = config.layout
    trained = [entry for entry in sized if entry.chunk.trainable]
    tensor_size = layout.tensor_group_size
    stages = layout.pipeline_group_size
    iterations = config.batch.gradient_accumulate_step
    ahead, behind = layout.topology.stage < stages - 1, layout.topology.stage > 0
    between_stages = sum(
        _boundary_bytes(-(-size * config.data.seq_length // tensor_size), model_sizes.width, bits) * count * iterations
        for size, count in Counter(micro_batch_sizes(config)).items()
        for bits, sends in zip(config.pipeline.bits, (ahead, behind), strict=True)
        if sends
    )
    tied = sum(4 * entry.own for entry in trained if entry.chunk.name == TIED and stages > 1)
    tokens = config.batch.batch_size * iterations * config.data.seq_length
    unsharded = sum(4 * entry.own for entry in trained if not entry.chunk.tensor_sharded)
    shares = (ahead + behind) * 4 * model_sizes.width * (tensor_size - 1) / tensor_size
    within_stage = tokens * (_split_layers_bytes(model_sizes, config, places) + shares) + _ring(tensor_size) * unsharded
    if config.optimizer.optimizer == "muon":
        matrices = (
            span for e in trained for shard in e.chunk.own for w, _, span in shard.spans() if w.matrix and w.shard_spec
        )
        within_stage += sum(4 * (tensor_size - 1) * (span.stop - span.start) for span in matrices)
    return {
        "dp_bytes": round(_between_replicas(model_sizes, config, sized, places)),
        "pp_bytes": between_stages + tied,
        "tp_bytes": round(within_stage),
    }


def _ring(members: int) -> float:
    return 2 * (members - 1) / members


def _boundary_bytes(rows: int, width: int, bits: int | None) -> int:
    return sum(field_sizes(bits, rows, width)) if bits else 4 * rows * width


def _split_layers_bytes(model_sizes: ModelSizes, config: Config, places: Sequence[int]) -> float:
    """For each token."""
    tensor_size, blocks = config.layout.tensor_group_size, model_sizes.stage.probe.blocks
    regions = model_sizes.tensor_parallel_plan(tensor_size).regions
    if not regions:
        return 0
    forward = backward = 0.0
    for layers in (
        regions[m] for place in places if 0 <= place < len(blocks) for m in blocks[place].modules() if m in regions
    ):
        backward += _ring(tensor_size) * 4 * model_sizes.width * bool({COLUMN, GATHERED} & set(layers.values()))
        for layer, style in layers.items():
            share = (
                base_layer(layer).weight.numel()
                / model_sizes.width
                * model_sizes.dtype.itemsize
                * (tensor_size - 1)
                / tensor_size
            )
            forward += _ring(tensor_size) * 4 * model_sizes.width * (style in (ROW, SCATTERED)) + share * (
                style == GATHERED
            )
            backward += share * (style == SCATTERED)
    own_blocks = sum(0 <= place < len(blocks) for place in places)
    spared = model_sizes.footprint.ends_in_sum * _ring(tensor_size) * 4 * model_sizes.width * own_blocks
    return forward + backward + (forward - spared) * config.memory.activation_checkpointing


def _between_replicas(model_sizes: ModelSizes, config: Config, sized: Sequence[Sized], places: Sequence[int]) -> float:
    replicas, level, narrow = config.layout.data_group_size, config.sharding_level, model_sizes.dtype.itemsize == 2
    trained = [entry for entry in sized if entry.chunk.trainable]
    if replicas == 1:
        return 0
    if config.replicas.dp_mode in COMPRESSED_MODES:
        lengths = [entry.chunk.length for entry in trained]
        return bytes_an_update(lengths, config.sync_rule(), replicas)
    if not level:
        return _ring(replicas) * 4 * sum(entry.chunk.length for entry in trained)
    gradients = sum(4 * (entry.chunk.length - entry.own) for entry in trained)
    returned = {e.chunk: (replicas - 1) * Working.size(narrow * e.own_castable, e.own) for e in sized}
    iterations = config.batch.gradient_accumulate_step
    sends = iterations * len(micro_batch_sizes(config)) if level >= 2 else 1
    gathers = _gathers(config, list(returned), places) if level == 3 else dict.fromkeys(returned, 1 / iterations)
    return gradients * sends + iterations * sum(returned[chunk] * count for chunk, count in gathers.items())


def _gathers(config: Config, chunks: list[Chunk], places: Sequence[int]) -> dict[Chunk, float]:
    """In one iteration. A chunk is gathered again unless the visit before read it too."""
    layout = config.layout
    actions = SCHEDULES[config.pipeline.pp_mode](
        layout.pipeline_group_size, layout.topology.stage, len(micro_batch_sizes(config))
    )
    kinds = {Do.FORWARD: Pass.FORWARD, Do.BACKWARD: Pass.BACKWARD}
    reads = {do: [set(access.reads) for access in access_order(chunks, places, kind)] for do, kind in kinds.items()}
    accesses = [needed for do, _ in actions if do in reads for needed in reads[do]]
    counts, held = Counter[Chunk](), set[Chunk]()
    for needed, ahead in zip(accesses, [*accesses[1:], set()], strict=True):
        keep = needed | ahead if config.memory.overlap_communication else needed
        counts.update(keep - held)
        held = keep
    return dict(counts)
