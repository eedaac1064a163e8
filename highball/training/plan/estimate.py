"""A whole job's estimate, and the search for the best layout."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from highball.common.errors import UsageError
from highball.data_parallel.outer.link import BYTES_PER_MBIT, Link, choose
from highball.modules.build import nothing_to_train
from highball.training.config.run_config import Config
from highball.training.model.part import share_of
from highball.training.plan.config import PlanConfig
from highball.training.plan.memory import Memory, estimate_memory, micro_batch_sizes
from highball.training.plan.model_sizes import ModelSizes, Sized
from highball.training.plan.traffic import estimate_traffic

_HOST_BYTES_A_SECOND = 12e9  # Between a GPU and its host.
_HOST_WEIGHTS_A_SECOND = 1e9  # Stepped on the host.
_FULL_SPEED_TOKENS = 512  # A smaller micro-batch leaves a device partly idle.


class RankEstimate(NamedTuple):
    memory: Memory
    traffic: dict[str, int]


def _parts(model_sizes: ModelSizes, config: Config) -> tuple[list[Sized], list[int]]:
    layout = config.layout
    places = model_sizes.places(layout.pipeline_group_size, layout.topology.stage)
    chunks = model_sizes.chunks(layout.tensor_group_size, share_of(config).sharding)
    own = [entry for entry in chunks if not entry.chunk.places.isdisjoint(places)]
    if not any(entry.chunk.trainable for entry in own):
        raise nothing_to_train(layout.topology.stage)
    return own, places


def memory_of(model_sizes: ModelSizes, config: Config) -> Memory:
    return estimate_memory(model_sizes, config, *_parts(model_sizes, config))


def estimate_rank(model_sizes: ModelSizes, config: Config) -> RankEstimate:
    return RankEstimate(
        memory_of(model_sizes, config), estimate_traffic(model_sizes, config, *_parts(model_sizes, config))
    )


def device_bytes(model_sizes: ModelSizes, memory: Memory) -> int:
    """On a CPU, offloading saves nothing."""
    return memory.device.total() + (0 if model_sizes.on_gpu else memory.host.total())


def stages_of(config: Config) -> Iterator[Config]:
    return (
        config.replace(rank=rank) for rank in range(0, config.topology.replica_size, config.layout.tensor_group_size)
    )


def step_seconds(model_sizes: ModelSizes, config: Config, machines: PlanConfig) -> dict[str, float]:
    """For one update: the slowest stage's compute, and what each kind of traffic adds to it."""
    stages = config.layout.pipeline_group_size
    micro_batches = len(micro_batch_sizes(config))
    iterations = config.batch.gradient_accumulate_step
    latency = machines.latency / 1e3
    rate = machines.bandwidth * BYTES_PER_MBIT
    each = [_stage_seconds(model_sizes, stage, machines) for stage in stages_of(config)]
    times = dict(max(each, key=lambda stage: sum(stage[0].values()))[0])
    busy = sum(times.values())
    sent = max(stage[1]["pp_bytes"] for stage in each) / rate
    if stages > 1:
        bubble = (stages - 1) / micro_batches * (1 / 3 if config.pipeline.pp_mode == "zero_bubble" else 1)
        waves = 1 if config.pipeline.pp_mode == "gpipe" else max(1, micro_batches / stages)
        hops = 2 * (stages - 1) * iterations * waves
        link = 2 * sent / (1 if stages == 2 else 2)  # Both directions, which a schedule takes in turn.
        times["pipeline"] = busy * bubble + max(link - busy, link * (stages - 1) / micro_batches) + hops * latency
    traffic = max(stage[1]["dp_bytes"] for stage in each) / rate
    level = config.sharding_level
    if traffic and config.mode.outer:
        sync = config.sync_settings()
        hidden_seconds = config.mode.outer_class().overlap_updates(sync) * times["compute"]
        syncs_per_update = sync.sync_fragments / sync.sync_steps
        times["replicas"] = max(0, traffic + (3 * latency - hidden_seconds) * syncs_per_update)
    elif traffic:
        behind = times["compute"] * (1 if level >= 2 else 2 / 3 / (micro_batches * iterations))
        calls = max(model_sizes.cut(stages)) * (level * micro_batches * iterations if level >= 2 else 2)
        exposed = traffic + calls * latency - behind * config.memory.overlap_communication
        times["replicas"] = max(exposed, traffic / 10)
    return times


def with_link_choice(model_sizes: ModelSizes, config: Config, machines: PlanConfig) -> tuple[Config, dict[str, Any]]:
    """Apply --link-mbit as a run would. Returns the config with the chosen flags in its place, and those flags."""
    if not config.replicas.link_mbit or config.layout.data_group_size == 1:
        return config, {}
    stages = [_parts(model_sizes, stage)[0] for stage in stages_of(config)]
    lengths = max(([entry.chunk.length for entry in sized if entry.chunk.trainable] for sized in stages), key=sum)
    link = Link(config.replicas.mbit or machines.bandwidth)
    seconds = sum(value for kind, value in step_seconds(model_sizes, config, machines).items() if kind != "replicas")
    chosen = choose(config.mode, config.sync_flags, lengths, config.layout.data_group_size, link, seconds).settings
    return config.replace(**chosen, link_mbit=None), chosen


def _stage_seconds(
    model_sizes: ModelSizes, config: Config, machines: PlanConfig
) -> tuple[dict[str, float], dict[str, int]]:
    sized, places = _parts(model_sizes, config)
    summary = model_sizes.summary
    tensor_size = config.layout.tensor_group_size
    traffic = estimate_traffic(model_sizes, config, sized, places)
    passes = (4 if config.model.lora_rank else 6) + 2 * config.memory.activation_checkpointing
    blocks = sum(summary.block_costs[place] for place in places if 0 <= place < model_sizes.back) / tensor_size
    sizes = micro_batch_sizes(config)
    iterations = config.batch.gradient_accumulate_step
    tokens = iterations * sum(max(size * config.data.seq_length, _FULL_SPEED_TOKENS) for size in sizes)
    flops = tokens * (passes * blocks + 6 * summary.head_cost * (model_sizes.back in places))
    times = {"compute": flops / machines.device_tflops / 1e12}
    if tensor_size > 1:
        times["slices"] = traffic["tp_bytes"] / ((machines.tensor_bandwidth or machines.bandwidth) * BYTES_PER_MBIT)
    if config.memory.where != "cuda" and model_sizes.on_gpu:
        own = sum(entry.own for entry in sized)
        moves = iterations * len(sizes) if config.sharding_level >= 2 else 1
        paged = 4 * moves * (config.sharding_level == 3 and config.memory.where == "auto")
        times["offload"] = own * ((4 * moves + 2 + paged) / _HOST_BYTES_A_SECOND + 1 / _HOST_WEIGHTS_A_SECOND)
    return times, traffic


def fits(model_sizes: ModelSizes, config: Config) -> bool:
    """Every rank is taken to be on one host, for the host's limit."""
    on_host = 0
    for stage in stages_of(config):
        memory = memory_of(model_sizes, stage)
        on_host += memory.host.total() * config.layout.data_group_size * config.layout.tensor_group_size
        if device_bytes(model_sizes, memory) > config.memory.device_bytes or on_host > config.memory.host_bytes:
            return False
    return True


def best_layout(
    model_sizes: ModelSizes, config: Config, machines: PlanConfig, fixed: Collection[str]
) -> dict[str, Any] | None:
    """The settings with the most tokens a second among those that fit. Those in `fixed` stay as they are."""
    devices = machines.devices or 1
    batch = config.batch.batch_size
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    options: dict[str, list[Any]] = {
        "tensor_group_size": divisors,
        "pipeline_group_size": divisors,
        "dp_mode": ["allreduce", "zero1", "zero2", "zero3"],
        "pp_mode": ["1f1b"],
        "placement": ["cuda", "cpu", "auto"]
        if model_sizes.on_gpu and "use_offload" not in fixed
        else [config.memory.where],
        "activation_checkpointing": [False, True],
    }
    values = config.public_values()
    options |= {name: [values[name]] for name in options if name in fixed}
    sizes = [values["micro_batch_size"]] if "micro_batch_size" in fixed else [1 << n for n in range(batch.bit_length())]
    best: tuple[float, dict[str, Any]] | None = None
    for choice in itertools.product(*options.values()):
        settings = dict(zip(options, choice, strict=True))
        replicas, rest = divmod(devices, settings["tensor_group_size"] * settings["pipeline_group_size"])
        if rest or ("data_group_size" in fixed and replicas != config.layout.data_group_size):
            continue
        if settings["placement"] == "auto" and settings["dp_mode"] != "zero3" and "placement" not in fixed:
            continue  # At its least, this is `cpu`.
        with contextlib.suppress(UsageError):  # The model cannot be cut so, or the settings clash.
            for size in sizes:
                trial = settings | {"data_group_size": replicas, "micro_batch_size": size}
                candidate = config.replace(**trial, world_size=None, rank=None)
                if best and _speed_limit(model_sizes, candidate, machines) <= best[0] * 1.01:
                    continue
                if not fits(model_sizes, candidate):
                    break
                speed = candidate.sequences_per_update / sum(step_seconds(model_sizes, candidate, machines).values())
                if not best or speed > best[0] * 1.01:  # The options go from plain to elaborate.
                    best = speed, trial
    return best[1] if best else None


def _speed_limit(model_sizes: ModelSizes, config: Config, machines: PlanConfig) -> float:
    """An upper bound on the sequences a second. It looks at the last stage alone, which is quick."""
    times, traffic = _stage_seconds(model_sizes, config.replace(rank=config.topology.replica_size - 1), machines)
    sending = (traffic["dp_bytes"] + traffic["pp_bytes"]) / (machines.bandwidth * BYTES_PER_MBIT) / 2
    return config.sequences_per_update / max(sum(times.values()), sending)
