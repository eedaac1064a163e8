"""From a Config to a trained model, on one rank."""

import dataclasses
import logging
import secrets
from contextlib import ExitStack

import highball
from highball.comm.reachability import check_reachable
from highball.comm.rendezvous import Rendezvous
from highball.comm.topology import build_groups
from highball.data_parallel.config import COMPRESSED_MODES
from highball.data_parallel.factory import create_mode
from highball.data_parallel.mode import Context
from highball.errors import PeerError, Stopped, UsageError
from highball.optimizer.loss_scale import LossScale
from highball.optimizer.offload import Offload
from highball.pipeline_parallel.executor import Executor
from highball.pipeline_parallel.schedules import SCHEDULES
from highball.tasks.data import Data, DataOpener
from highball.tasks.source import LocalSource
from highball.tasks.tokenizer import Tokenizer
from highball.training import compiling
from highball.training.announce import announce
from highball.training.batches import iterations, replica_share
from highball.training.beginning import Beginning
from highball.training.checkpoint.saver import Saver
from highball.training.clock import Clock
from highball.training.config import Config
from highball.training.evaluation import check_evaluable
from highball.training.hardware import keep_freed_memory, make_pools, settle_hardware
from highball.training.loop import train
from highball.training.model import ModelPart, open_model, share_of
from highball.training.plan.warning import warn_unless_it_fits
from highball.training.reporter import Reporter
from highball.training.run import Run
from highball.training.stopping import Stopper

log = logging.getLogger(__name__)


def run_rank(config: Config) -> None:
    layout = config.layout
    rendezvous = Rendezvous(config.network, layout.rank or 0, layout.ranks, config.environment.attempt)
    try:
        with ExitStack() as cleanup:
            run = assemble(config, rendezvous, cleanup)
            if run is not None:
                # Once a rank is past the barrier, every rank handles signals.
                stopper = cleanup.enter_context(Stopper(rendezvous, run.clock.update))
                rendezvous.gather("ready", None)
                startup_bytes = rendezvous.bytes_sent + run.groups.data.bytes_sent + run.groups.bytes_between_stages
                run.mode.resume(run.clock.update)
                with Reporter(config, run.clock, run.lineage.run_id, run.model.outline.flops_per_token) as reporter:
                    parameters = sum(chunk.length for chunk in run.model.weights.chunks)
                    reporter.event("start", {"startup_bytes": startup_bytes, "stage_parameters": parameters})
                    train(run, reporter, stopper)
    except Stopped:
        rendezvous.close()
        raise
    except PeerError as error:
        explained = rendezvous.explain(error)
        rendezvous.close(explained)
        raise explained from None
    except BaseException as error:
        rendezvous.close(error)
        raise
    rendezvous.close()


def assemble(config: Config, rendezvous: Rendezvous, cleanup: ExitStack) -> Run | None:
    """Cheap checks come first. None if the checkpoint is of a run that has already finished."""
    layout = config.layout
    rendezvous.agree("flags", {"Highball's version": highball.__version__, **config.shared_values()})
    hardware = settle_hardware(config, rendezvous)
    check_reachable(rendezvous)
    saver = cleanup.enter_context(Saver(config, rendezvous))
    beginning = Beginning(config, rendezvous, saver)

    architecture, tokenizer = open_model(config.model)
    settings = beginning.model_settings(architecture)
    model = ModelPart(architecture, tokenizer, settings, config.data.seq_length, share_of(config))
    beginning.check_model(model)
    warn_unless_it_fits(architecture, model.outline.parameters, dataclasses.replace(config, model=settings), hardware)
    data = open_data(config, tokenizer)
    # Another version of transformers may know more keys.
    identities = rendezvous.gather("identities", sorted(model.identity()))
    identity = {key: value for key, value in model.identity().items() if all(key in keys for keys in identities)}
    rendezvous.agree("contents", identity | data.digests())
    clock = Clock(_total_steps(config, data), config.batch.gradient_accumulate_step)
    beginning.set_position(clock, data, config.sequences_per_update)
    if clock.done and beginning.finished:
        log.info("This run has already finished, at step %d. Raise --total-steps to go on.", clock.step)
        return None

    network = config.network
    if config.replicas.dp_mode in COMPRESSED_MODES and network.dp_backend is None:
        # Their syncs are small, and two threads that drive NCCL at once can deadlock.
        network = dataclasses.replace(network, dp_backend="gloo")
    groups = build_groups(rendezvous, layout, network, hardware.device, model.outline.tied > 0, config.memory.where)
    lineage = beginning.fill(model.allocate(), groups, new_id=rendezvous.gather("run", secrets.token_hex(6))[0])
    pools = make_pools(config.memory, hardware)
    offload = Offload(model.weights, pools, hardware.dtype, config.memory.gpu_margin_mem_ratio)
    model.start(hardware, pools, offload.first_on_host())
    model.stage.runner.recompute = config.memory.activation_checkpointing
    scale = LossScale(config.precision, enabled=hardware.precision == "fp16")
    context = Context(
        model.weights,
        groups,
        scale,
        config.optimizer,
        config.compression,
        total_updates=clock.updates_at(clock.total_steps),
        exact_updates=clock.updates_at(config.replicas.train_warmup_steps),
        sync_updates=config.replicas.sync_steps,
        seed=config.data.seed,
        overlap=config.memory.overlap_communication,
        cache=offload.cache,
    )
    mode = create_mode(config.replicas.dp_mode, context)
    cleanup.callback(mode.close)
    beginning.restore(model, mode, clock)
    keep_freed_memory()

    schedule = SCHEDULES[config.pipeline.pp_mode]
    executor = Executor(model.stage, model.weights, groups, schedule, hardware.dtype, config.pipeline.bits)
    run = Run(config, lineage, clock, groups, model, data, scale, mode, executor, offload, saver)
    first = replica_share(data.train.peek(config.sequences_per_update), config)
    announce(run, hardware, first)
    lineage.trained = data.trained_after(lineage.trained)
    if saver.enabled:
        model.prepare_files()
    if _should_compile(run):
        by_size = {len(part.tokens): part for part in iterations(first, config, 0)[0]}
        compiling.choose_attention(hardware, config.data.seq_length)
        compiling.compile_blocks(model.stage, executor, list(by_size.values()))
    model.slices.group = groups.tensor  # Only now: compiling must wait for nobody.
    return run


def open_data(config: Config, tokenizer: Tokenizer) -> Data:
    data = DataOpener(config.data, tokenizer, config.cache_folder, config.network.timeout).open(config.batch.batch_size)
    if data.evaluation is not None:
        check_evaluable(data.evaluation)
    return data


def _total_steps(config: Config, data: Data) -> int:
    if config.batch.total_steps:
        return config.batch.total_steps
    local = [source for source in data.train.sources if isinstance(source, LocalSource)]
    if len(local) < len(data.train.sources):
        raise UsageError("--total-steps is needed, since the length of a streamed data set is not known.")
    return max(
        1, sum(len(source.rows) for source in local) // (config.batch.batch_size * config.layout.data_group_size)
    )


def _should_compile(run: Run) -> bool:
    if run.lineage.compiled is None:
        config, updates = run.config, run.clock.updates_at(run.clock.total_steps)
        tokens = config.sequences_per_update * config.data.seq_length
        flops = run.model.outline.flops_per_token * tokens / config.layout.ranks
        run.lineage.compiled = compiling.pays(run.model.stage, updates, flops)
    return {"true": True, "false": False, "auto": bool(run.lineage.compiled)}[run.config.precision.compile]
