"""Opening a host's run: its model, its data and its folder, which must be of the same run as its flags."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from highball.comm.config import NetworkConfig
from highball.comm.control.rendezvous import Rendezvous
from highball.comm.rpc import sites_pb2 as pb
from highball.common.digests import digest_of_json
from highball.common.errors import UsageError
from highball.common.memory import usable_ram
from highball.common.settings import flag_name
from highball.common.text import byte_size, counted
from highball.data.data import Data
from highball.data.rules import DataRules
from highball.modules.revision import commits_to_store, is_other_commit, pinned, revision_advice
from highball.optimizer.schedule import rate_factor
from highball.pipeline_parallel.objective import Objective
from highball.sites.config import HostConfig
from highball.sites.host.control_state import ControlState, open_control_state
from highball.sites.host.description import describe
from highball.sites.host.folder import Damaged, HostFolder, read_record, with_trailer
from highball.sites.host.hub_base import HubBase
from highball.sites.host.length import length_flags, length_of, with_stored_length
from highball.sites.host.migrations import migrate, read_run
from highball.sites.host.new_run import choices_to_store, create_run
from highball.sites.host.newest_model import store_model, stored_reference, stored_source
from highball.sites.host.planning import Launch, plan_run
from highball.sites.host.results import EvaluationLog, history_with_results
from highball.sites.host.rules import Rules
from highball.sites.host.scoring import unscored_pairs
from highball.sites.host.starting_weights import mend_starting_weights
from highball.sites.host.sync_log import SyncLog
from highball.sites.host.working_tensors import WorkingFiles, WorkingTensors
from highball.sites.layout import MAX_FRAGMENTS, Layout
from highball.training.announce import announce_early_end
from highball.training.answers import Prompts, prompts_of
from highball.training.checkpoints.format import step_of
from highball.training.checkpoints.resume import ResumePlan
from highball.training.checkpoints.saver import Saver
from highball.training.checkpoints.search import best_checkpoint, find_checkpoint
from highball.training.choices import with_stored_choices
from highball.training.config.run_config import Config
from highball.training.model.part import ModelPart, base_digests, open_model
from highball.training.objectives import create_objective
from highball.training.reference import UnscoredPairs, keeps_table
from highball.training.run_data import open_data, with_masks_of
from highball.training.state import RunHistory

log = logging.getLogger(__name__)

_SHARE_OF_RAM = 1 / 3


@dataclass
class OpenRun:
    """`highball control` replaces `config`, `rules` and `control` while the host runs, so keep no copy of those."""

    config: Config  # With --total-steps filled in.
    model: ModelPart  # Without memory.
    data: Data
    history: RunHistory
    layout: Layout
    log: SyncLog
    rules: Rules
    description: pb.Description  # Without the snapshots, which change.
    fixed_blobs: list[pb.Blob]  # Those that no snapshot lists.
    hub_base: HubBase
    upload_memory: float  # The bytes of RAM that are left for uploads.
    earlier_rate: float  # The --lr before this start, at which sites may have trained since.
    launch: Launch
    control: ControlState
    evaluations: EvaluationLog
    prompts: Prompts | None
    unscored: UnscoredPairs | None  # The pairs that must be scored before training begins.

    @property
    def objective(self) -> Objective:
        return create_objective(self.config.data)

    @property
    def total_steps(self) -> int:
        return self.config.batch.total_steps or 0

    def rate_factor(self, update: int) -> float:
        settings = self.config.optimizer
        return rate_factor(
            settings, update, settings.total_scheduler_steps or self.total_steps, self.control.transition
        )

    def rate(self, update: int) -> float:
        """Return the sites' learning rate in an update. They are counted from 0."""
        return self.config.optimizer.lr * self.rate_factor(update)

    def results(self) -> RunHistory:
        """Return the run's history, with each site's `credits` and the first and last `validation` as they are now."""
        return history_with_results(self.history, self.log.ledger, self.evaluations.latest)


def open_run(
    config: Config, host: HostConfig, flags: dict[str, Any], folder: HostFolder, saver: Saver, alone: Rendezvous
) -> OpenRun:
    """`flags` has those settings that the user has given."""
    is_new = not folder.run.exists()
    resume = ResumePlan(config, alone, saver, None) if is_new else None
    with _advice_on_damage(saver):
        stored_history = {} if resume else json.loads(read_run(folder).history)
        stored_identity = resume.lora_identity if resume else json.loads(read_run(folder).identity)
    settings = resume.pinned_model() if resume else pinned(config.model, stored_history["model_commits"])
    settings = settings.continuing(stored_identity)
    architecture, tokenizer = open_model(settings)
    data_rules = resume.data_rules() if resume else DataRules.stored(stored_history["data"])
    if resume:
        config = resume.choose_settings(architecture, tokenizer, settings, data_rules)
    else:
        config = with_stored_choices(config, json.loads(read_run(folder).choices or "{}"))
    # The sites get these from here.
    config = config.replace(lora_targets=settings.lora_targets, quantize_experts=settings.quantize_experts)
    model = ModelPart(architecture, tokenizer, settings, config.data.seq_length)
    _check_memory(config, model)
    data = open_data(config, model, data_rules)
    prompts = prompts_of(config, model, data, data_rules)
    identity = _identity(config, model, data)
    if resume:
        steps = length_of(config, host, data).total_steps
        create_run(config, steps, folder, model, data, identity, resume, data_rules)
    elif not config.checkpoints.load_checkpoint:
        raise UsageError(f"--load-checkpoint is false, but {folder.root} holds a run. Use another --checkpoint-path.")
    stored = read_run(folder)
    history = RunHistory(**json.loads(stored.history))
    model.source = stored_source(folder)
    if keeps_table(history.reference):
        with _advice_on_damage(saver):
            model.reference = resume.reference_table() if resume else stored_reference(folder)
    model.prepare_files(data_rules.stop_tokens)
    layout = Layout(stored.run)
    if not is_new:
        _check_same_run(config, folder, stored, identity)
        _check_same_weights(config, model, stored, history)
    tensors, upload_memory = _working_tensors(config, folder, layout)
    with _advice_on_damage(saver):
        if not is_new:
            mend_starting_weights(folder, model, stored, history)
        migrate(folder, layout, config.data.seq_length, tensors, identity)
        sync_log = SyncLog(folder, layout, config.data.seq_length, tensors)
    _store_commits(folder, history, commits_to_store(config.model, settings))
    _store_choices(folder, config)
    ledger = sync_log.ledger
    if not is_new:
        if saver.storage and config.checkpoints.keep_best and (best := best_checkpoint(saver.storage)):
            history.best = [step_of(best[1]), best[0]]
        _check_checkpoints(saver, history, ledger.step)
        log.info("Resuming from step %d, after %s.", ledger.step, counted(ledger.entries, "log record"))
    launch = Launch(with_stored_length(config, host, data, stored), host)
    control = open_control_state(folder, flags, *launch)
    given, config, rules, plan = plan_run(launch, control, data, ledger)
    if rules.length.total_steps == ledger.step and not ledger.plan.is_end:
        announce_early_end(given, ledger.step)
        if ledger.partly_synced:
            log.info("Its last work has reached only a part of the model, so it first needs a site to complete that.")
    description = describe(config, folder, model, layout, stored.recipe, plan if host.lockstep else None)
    description.skips_overflows = host.lockstep and not given.batch.length_in_epochs  # As a fixed job does.
    description.reference = history.reference or ""
    description.has_document_masks = with_masks_of(config, data).may_mask_documents
    rules = replace(rules, settings_digest=description.settings_digest)
    earlier_rate = max(_stored_rate(folder), control.earlier_rate)
    blobs = store_model(folder, config, history, model) + [tensor.blob for tensor in stored.run.constants]
    hub_base = HubBase(folder, layout, stored.recipe, model)
    evaluations = EvaluationLog(folder, data.evaluation.digest() if data.evaluation else "", ledger.step)
    return OpenRun(
        config,
        model,
        data,
        history,
        layout,
        sync_log,
        rules,
        description,
        blobs,
        hub_base,
        upload_memory,
        earlier_rate,
        launch,
        control,
        evaluations,
        prompts,
        unscored_pairs(model.reference, data, ledger),
    )


def _check_memory(config: Config, model: ModelPart) -> None:
    """Refuse what surely does not fit. Beyond a container's limit, the system would kill the host without a word."""
    usable = usable_ram()
    largest_trained = max(chunk.length for chunk in model.weights.chunks)
    needed = 4 * max(2 * largest_trained, *(parameter.numel() for parameter in model.stage.parameters().values()))
    if needed > usable:
        raise UsageError(
            f"A host holds one block of --model-name at a time, which takes at least {byte_size(needed)} of memory, "
            f"but it may use {byte_size(usable)}. Give it more, or use a smaller model."
        )


def _working_tensors(config: Config, folder: HostFolder, layout: Layout) -> tuple[WorkingTensors, float]:
    """Also return the RAM that is left for uploads. The default leaves most of it to a site on the same machine."""
    budget = config.memory.cpu_bytes if config.memory.cpu_memory_limit else _SHARE_OF_RAM * usable_ram()
    needed = 4 * layout.trainable * (2 + len(layout.global_kinds))
    if config.memory.cpu_memory_limit:  # Frozen copies may come to this. The default has room for them anyway.
        needed += 4 * layout.trainable * (1 + len(layout.global_kinds))
    if needed <= budget:
        return WorkingTensors(), budget - needed
    log.info(
        "The global model and its outer state take %s, so they are kept on disk, and are written at every sync. "
        "If there is room, --cpu-memory-limit keeps them in RAM.",
        byte_size(needed),
    )
    return WorkingFiles(folder), 0


def _stored_rate(folder: HostFolder) -> float:
    try:
        return float(json.loads(read_record(folder.model, pb.StoredModel).state)["settings"]["lr"])
    except Damaged:  # The file is about to be written.
        return 0.0


@contextmanager
def _advice_on_damage(saver: Saver) -> Iterator[None]:
    try:
        yield
    except Damaged as damage:
        advice = "Restore it, or start anew with another --checkpoint-path."
        if saved := saver.newest_checkpoint():
            advice = (
                f"Restore it, or go on from the checkpoint at step {saved[0]}: "
                "give this path as --load-checkpoint-path, with a new --checkpoint-path."
            )
        raise UsageError(f"{damage} {advice}") from None


def _identity(config: Config, model: ModelPart, data: Data) -> dict[str, Any]:
    """What decides the meaning of the log: the weights' layout, the update rule, and the numbers of the sequences."""
    values = config.public_values()
    names = ("dp_mode", "seq_length", "seed", "shuffle", "untie_embeddings", "lora_alpha", "base_bits")
    contents = {key: value for key, value in data.digests().items() if "--task-name" in key}
    return dict(json.loads(json.dumps(model.identity() | contents | {flag_name(n): values[n] for n in names})))


def _check_same_run(config: Config, folder: HostFolder, stored: pb.StoredRun, identity: dict[str, Any]) -> None:
    before = json.loads(stored.identity) | {"--sync-fragments": stored.run.fragments}
    fragments = config.replicas.sync_fragments or min(stored.run.fragments, config.replicas.sync_steps or MAX_FRAGMENTS)
    now = identity | ({"--sync-fragments": fragments} if "sync_fragments" in config.mode.defaults else {})
    if changed := [key for key in now if key in before and before[key] != now[key] and "drop" not in key]:
        lines = "".join(f"\n  {key}: {before[key]} there, but {now[key]} here" for key in changed[:8])
        raise UsageError(
            f"{folder.root} holds a run that differs in what a host cannot change:{lines}\n"
            "To go on from its last checkpoint, give this path as --load-checkpoint-path, with a new --checkpoint-path."
            f"{revision_advice(config.model)}"
        )


def _check_same_weights(config: Config, model: ModelPart, stored: pb.StoredRun, history: RunHistory) -> None:
    """Reading them takes long, so they are compared only when the name or the commit has changed."""
    is_same_name = stored.model_name == digest_of_json(config.model.model_name)
    is_same_source = is_same_name and not is_other_commit(model.settings, history.model_commits)
    if not config.model.load_pretrained_model or is_same_source:
        return
    for parameters in model.first_values(history.seed):
        if any(history.origin.get(name, digest) != digest for name, digest in base_digests(parameters).items()):
            raise UsageError(
                "--model-name has other weights than this run began with. Use another --checkpoint-path."
                f"{revision_advice(config.model)}"
            )


def _store_commits(folder: HostFolder, history: RunHistory, commits: dict[str, str]) -> None:
    """Keep a commit that --model-revision has given to a run which is under way."""
    if not commits.items() <= history.model_commits.items():
        history.model_commits |= commits
        stored = read_run(folder)
        stored.history = json.dumps(asdict(history))
        folder.write(folder.run, with_trailer(stored))


def _store_choices(folder: HostFolder, config: Config) -> None:
    """Keep what a later start takes over if it leaves those flags out."""
    stored = read_run(folder)
    choices = choices_to_store(config)
    length = json.dumps(length_flags(config)) if length_flags(config) else stored.length
    if (stored.choices, stored.length) != (choices, length):
        stored.choices = choices
        stored.length = length
        folder.write(folder.run, with_trailer(stored))


def _check_checkpoints(saver: Saver, history: RunHistory, step: int) -> None:
    """The host's own checkpoint is ahead of its log if that was damaged, or restored from a backup."""
    newest_step, run_id = saver.newest_checkpoint() or (0, history.run_id)
    if newest_step <= step and run_id == history.run_id:
        return
    assert saver.storage is not None
    found = find_checkpoint([saver.storage], Rendezvous(NetworkConfig(), 0, 1), model_only=True)
    advice = "To go on from it, give this path as --load-checkpoint-path, with a new --checkpoint-path."
    if run_id != history.run_id or (found and found.state["has_optimizer"]):
        raise UsageError(
            f"--checkpoint-path has a checkpoint at step {newest_step} that this host did not write. {advice}"
        )
    log.warning(
        "The checkpoint at step %d is ahead of the host's log, which ends at step %d. %s", newest_step, step, advice
    )
