"""From a Config to everything that a rank trains with. Cheap checks come first."""

import dataclasses
import logging
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import highball
from highball.comm.control.messages import from_json, to_json
from highball.comm.control.reachability import check_reachable
from highball.comm.control.rendezvous import Rendezvous
from highball.comm.control.topology import Machine, this_machine
from highball.comm.membership.messages import StartingPoint
from highball.comm.membership.transactions import Transactions
from highball.comm.transport.groups import Groups, build_groups
from highball.common.errors import UsageError
from highball.common.logs import speak
from highball.data.data import Data, DataOpener
from highball.data.source import LocalSource
from highball.data.supplied import Batches, SuppliedSource
from highball.data.tokenizer import Tokenizer
from highball.data_parallel.config import COMPRESSED_MODES
from highball.data_parallel.factory import create_mode
from highball.data_parallel.mode import Context
from highball.optimizer.loss_scale import LossScale
from highball.optimizer.offload import Offload
from highball.pipeline_parallel.executor import Executor
from highball.pipeline_parallel.schedules import SCHEDULES
from highball.training.announce import announce
from highball.training.batches import iterations, replica_share
from highball.training.checkpoints.resume import ResumePlan
from highball.training.checkpoints.saver import Saver
from highball.training.config.run_config import Config
from highball.training.evaluation import check_evaluable
from highball.training.hardware import Hardware, keep_freed_memory, make_pools, settle_hardware
from highball.training.link_choice import settle_link
from highball.training.model import compiling
from highball.training.model.dropout import keep_dropout_alike
from highball.training.model.part import ModelPart, open_model, share_of
from highball.training.plan.warning import warn_unless_it_fits
from highball.training.run import Run, RunHistory
from highball.training.state import TrainState

log = logging.getLogger(__name__)


class Company(NamedTuple):
    """The ranks that start together: the whole job, or in an elastic one a replica."""

    rendezvous: Rendezvous
    consensus: Callable[[Groups, Hardware], Transactions] = lambda groups, hardware: Transactions(groups)
    job: str | None = None  # Of an elastic job: the same for all replicas that meet at one store.
    live_run: Callable[[Saver], StartingPoint | None] = lambda saver: None  # The run under way, if it is to join one.


def assemble(config: Config, company: Company, cleanup: ExitStack, batches: Batches | None) -> Run | None:
    """None if the checkpoint is of a run that has already finished."""
    rendezvous = company.rendezvous
    settings = {"Highball's version": highball.__version__, **config.shared_values()}
    rendezvous.agree("flags", settings)
    machines = tuple(from_json(Machine, machine) for machine in rendezvous.gather("hosts", to_json(this_machine())))
    topology = dataclasses.replace(config.company.topology, machines=machines)
    if not config.elastic.elastic and not config.environment.launched:
        speak(topology.is_first_on_machine)
    hardware = settle_hardware(config, rendezvous)
    check_reachable(rendezvous)
    saver = cleanup.enter_context(Saver(config, rendezvous, company.job))
    live_run = company.live_run(saver)
    beginning = ResumePlan(config, rendezvous, saver, live_run)

    architecture, tokenizer = open_model(config.model)
    model = ModelPart(
        architecture, tokenizer, beginning.model_settings(architecture), config.data.seq_length, share_of(config)
    )
    beginning.check_model(model)
    warn_unless_it_fits(
        architecture, model.summary.parameters, dataclasses.replace(config, model=model.settings), hardware
    )
    data = open_data(config, tokenizer, batches)
    settings |= _agreed_contents(model, data, rendezvous) | {"the precision": hardware.precision}
    progress = TrainState(_total_steps(config, data), config.batch.gradient_accumulate_step)
    beginning.set_position(progress, data, config.sequences_per_update)
    if progress.done and beginning.finished:
        log.info("This run has already finished, at step %d. Raise --total-steps to go on.", progress.step)
        return None
    if progress.done:
        log.warning("The checkpoint is at step %d already, so nothing is trained. Raise --total-steps.", progress.step)

    groups = _connect(config, rendezvous, hardware, model)
    history = beginning.fill(model.allocate(), groups, new_id=rendezvous.gather("run", secrets.token_hex(6))[0])
    settings |= {"the base model": sorted(history.origin.items())} if config.model.lora_rank else {}
    pools = make_pools(config.memory, hardware)
    offload = Offload(model.weights, pools, hardware.dtype, config.memory.gpu_margin_mem_ratio)
    model.start(hardware, pools, offload.first_on_host())
    model.stage.runner.recompute = config.memory.activation_checkpointing
    context = _context(config, model, groups, company.consensus(groups, hardware), hardware, progress, history, offload)
    mode = create_mode(config.replicas.dp_mode, context)
    cleanup.callback(mode.close)
    beginning.restore(model, mode, progress)
    keep_freed_memory()

    schedule = SCHEDULES[config.pipeline.pp_mode]
    executor = Executor(model.stage, model.weights, groups, schedule, hardware.dtype, config.pipeline.bits)
    run = Run(config, topology, settings, history, progress, groups, model, data, mode, executor, offload, saver)
    run.joins = live_run is not None
    _warm_up(run, rendezvous, hardware)
    model.tensor_parallel.group = groups.tensor  # Only now: a rehearsal must wait for nobody.
    return run


def open_data(config: Config, tokenizer: Tokenizer, batches: Batches | None = None) -> Data:
    data = DataOpener(config.data, tokenizer, config.cache_folder, config.network.timeout).open(config.batch.batch_size)
    if data.evaluation is not None:
        check_evaluable(data.evaluation)
    return data.trained_on(SuppliedSource(batches, config.data.seq_length, tokenizer.size)) if batches else data


def _agreed_contents(model: ModelPart, data: Data, rendezvous: Rendezvous) -> dict[str, Any]:
    identities = rendezvous.gather("identities", sorted(model.identity()))  # Another transformers may know more keys.
    contents = {key: value for key, value in model.identity().items() if all(key in keys for keys in identities)}
    rendezvous.agree("contents", contents | data.digests())
    return contents | data.digests()


def _total_steps(config: Config, data: Data) -> int:
    if config.batch.total_steps:
        return config.batch.total_steps
    local = [source for source in data.train.sources if isinstance(source, LocalSource)]
    if len(local) < len(data.train.sources):
        raise UsageError("--total-steps is needed, since streamed or supplied data has no known length.")
    return max(
        1, sum(len(source.rows) for source in local) // (config.batch.batch_size * config.layout.data_group_size)
    )


def _connect(config: Config, rendezvous: Rendezvous, hardware: Hardware, model: ModelPart) -> Groups:
    network = config.network
    if config.replicas.dp_mode in COMPRESSED_MODES and network.dp_backend is None:
        # Their syncs are small, and two threads that drive NCCL at once can deadlock.
        network = dataclasses.replace(network, dp_backend="gloo")
    return build_groups(
        rendezvous, config.company, network, hardware.device, model.summary.tied > 0, config.memory.where
    )


def _context(
    config: Config,
    model: ModelPart,
    groups: Groups,
    consensus: Transactions,
    hardware: Hardware,
    progress: TrainState,
    history: RunHistory,
    offload: Offload,
) -> Context:
    return Context(
        model.weights,
        groups,
        consensus,
        LossScale(config.precision, enabled=hardware.precision == "fp16"),
        config.optimizer,
        config.sync_rule(history.chosen_for_link(config)),
        total_updates=progress.updates_at(progress.total_steps),
        exact_updates=progress.updates_at(config.replicas.train_warmup_steps),
        seed=config.data.seed,
        replica=config.company.topology.replica,
        nominal_tokens=config.sequences_per_update // config.layout.data_group_size * config.data.seq_length,
        overlap=config.memory.overlap_communication,
        uneven=config.replicas.uneven_steps,
        cache=offload.cache,
    )


def _warm_up(run: Run, rendezvous: Rendezvous, hardware: Hardware) -> None:
    config, history = run.config, run.history
    first = replica_share(run.data.train.peek(config.sequences_per_update), config)
    history.trained = run.data.trained_after(history.trained)
    if run.saver.enabled:
        run.model.prepare_files()
    announce(run, hardware, first)
    batches = iterations(first, config, 0)
    if history.compiled is None:
        flops = run.model.summary.flops_per_token * config.sequences_per_update * config.data.seq_length
        updates = run.progress.updates_at(run.progress.total_steps)
        history.compiled = compiling.pays(run.model.stage, updates, flops / config.layout.ranks)
    compiled = {"true": True, "false": False, "auto": history.compiled}[config.precision.compile]
    if compiled:
        compiling.choose_attention(hardware, config.data.seq_length)
        one_of_each_size = list({len(part.tokens): part for part in batches[0]}.values())
        compiled = compiling.compile_blocks(run.model.stage, run.executor, one_of_each_size)
    if config.layout.tensor_group_size > 1:
        keep_dropout_alike(run, rendezvous, hardware, compiled)
    if config.replicas.link_mbit and config.layout.data_group_size > 1:
        run.link_message = settle_link(run, rendezvous, batches)
