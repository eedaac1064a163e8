"""Opening a host's run: its model, its data and its folder. A new run first writes its starting weights."""

import dataclasses
import json
import logging
import math
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from highball.comm.control.rendezvous import Rendezvous
from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import MAX_MESSAGE_BYTES
from highball.common.digests import digest_of_json
from highball.common.errors import UsageError
from highball.common.settings import flag_name
from highball.common.text import byte_size, counted
from highball.data.data import Data
from highball.data.rules import DataRules
from highball.data_parallel.outer.vectors import Segment
from highball.optimizer.stateful import CONSTANT, WEIGHTS, TensorShard
from highball.sites.config import DEFAULT_FLAGS, RUN_FLAGS, HostConfig
from highball.sites.host.folder import Damaged, HostFolder, read_record, with_trailer
from highball.sites.host.global_model import store_tensor
from highball.sites.host.sync_log import SyncLog, write_snapshot
from highball.sites.layout import MAX_FRAGMENTS, Layout
from highball.sites.model_files import MAX_FILE_BYTES
from highball.training.checkpoints.format import step_of
from highball.training.checkpoints.resume import ResumePlan
from highball.training.checkpoints.saver import Saver
from highball.training.checkpoints.search import best_checkpoint
from highball.training.config.run_config import Config
from highball.training.model.part import ModelPart, base_digests, open_model
from highball.training.run_data import open_data, record_data, total_steps
from highball.training.state import RunHistory, TrainState

log = logging.getLogger(__name__)

_LISTED_TENSOR_BYTES = 200  # More than a `StoredTensor` and a `Turn` take.


@dataclass(frozen=True)
class OpenRun:
    config: Config  # With --total-steps filled in.
    model: ModelPart  # Without memory.
    data: Data
    history: RunHistory
    layout: Layout
    log: SyncLog
    description: pb.Description  # Without the snapshots, which change.
    counts_tokens: bool  # The run's length was given in epochs or tokens, so a step is one batch of any site's.

    @property
    def total_steps(self) -> int:
        return self.config.batch.total_steps or 0

    @property
    def fixed_blobs(self) -> list[pb.Blob]:
        files = [getattr(self.description, name) for name in MAX_FILE_BYTES if self.description.HasField(name)]
        return files + [tensor.blob for tensor in self.layout.run.constants]


def open_run(config: Config, host: HostConfig, folder: HostFolder, saver: Saver, alone: Rendezvous) -> OpenRun:
    model = ModelPart(*open_model(config.model), config.model, config.data.seq_length)
    is_new = not folder.run.exists()
    resume = ResumePlan(config, alone, saver, None) if is_new else None
    with _advice_on_damage():
        stored_history = None if resume else json.loads(read_record(folder.run, pb.StoredRun).history)
    rules = resume.data_rules() if resume else DataRules.stored(stored_history and stored_history.get("data"))
    data = open_data(config, model, rules)
    is_given = config.batch.total_steps or config.batch.epochs or config.batch.total_tokens
    counts_tokens = bool(is_given) and not (config.batch.total_steps or host.lockstep)
    steps = config.batch.total_steps or _updates(config, data, 1 if counts_tokens else host.min_sites, bool(is_given))
    config = config.replace(total_steps=steps, epochs=None, total_tokens=None)
    identity = _identity(config, model, data)
    if resume:
        _create_run(config, folder, model, data, identity, resume, rules)
    elif not config.checkpoints.load_checkpoint:
        raise UsageError(f"--load-checkpoint is false, but {folder.root} holds a run. Use another --checkpoint-path.")
    model.prepare_files(rules.stop_tokens)
    with _advice_on_damage():
        stored = read_record(folder.run, pb.StoredRun)
        _check_same_run(config, folder, stored, identity)
        layout = Layout(stored.run)
        if damaged := [tensor for tensor in stored.run.constants if not folder.is_intact(tensor.blob)]:
            raise Damaged(f"{folder.blob(damaged[0].blob)} is missing or changed.")
        sync_log = SyncLog(folder, layout, config.data.seq_length)
    history = RunHistory(**json.loads(stored.history))
    config = config.replace(total_steps=steps if is_given else stored.total_steps or steps)
    if not is_new:
        _check_same_weights(config, model, stored, history)
        if saver.storage and config.checkpoints.keep_best and (best := best_checkpoint(saver.storage)):
            history.best = [step_of(best[1]), best[0]]
        _check_checkpoints(saver, history, sync_log.ledger.step)
        log.info(
            "Resuming from step %d, after %s.", sync_log.ledger.step, counted(sync_log.ledger.entries, "log record")
        )
    description = _describe(config, host, folder, model, stored.run)
    _check_description_fits(description, layout)
    return OpenRun(config, model, data, history, layout, sync_log, description, counts_tokens)


def _updates(config: Config, data: Data, sites: int, rounds_up: bool) -> int:
    """The updates in which this many sites, with the default batch, get through the run's data together."""
    updates = total_steps(config.replace(data_group_size=sites), data) / config.batch.gradient_accumulate_step
    return max(1, math.ceil(updates) if rounds_up else int(updates))


@contextmanager
def _advice_on_damage() -> Iterator[None]:
    try:
        yield
    except Damaged as damage:
        advice = "Restore it, or go on from the last checkpoint: give this path as --load-checkpoint-path to a new one."
        raise UsageError(f"{damage} {advice}") from None


def _identity(config: Config, model: ModelPart, data: Data) -> dict[str, Any]:
    """What decides the meaning of the log: the weights' layout, the update rule, and the numbers of the sequences."""
    values = config.public_values()
    names = ("dp_mode", "seq_length", "seed", "shuffle", "untie_embeddings", "lora_alpha")
    contents = {key: value for key, value in data.digests().items() if "--task-name" in key}
    return dict(json.loads(json.dumps(model.identity() | contents | {flag_name(n): values[n] for n in names})))


def _check_same_run(config: Config, folder: HostFolder, stored: pb.StoredRun, identity: dict[str, Any]) -> None:
    before = json.loads(stored.identity) | {"--sync-fragments": stored.run.fragments}
    fragments = config.replicas.sync_fragments or min(stored.run.fragments, config.replicas.sync_steps or MAX_FRAGMENTS)
    now = identity | {"--sync-fragments": fragments}
    if changed := [key for key in now if key in before and before[key] != now[key] and "drop" not in key]:
        lines = "".join(f"\n  {key}: {before[key]} there, but {now[key]} here" for key in changed[:8])
        raise UsageError(
            f"{folder.root} holds a run that differs in what a host cannot change:{lines}\n"
            "To go on from its last checkpoint, give this path as --load-checkpoint-path, with a new --checkpoint-path."
        )


def _check_same_weights(config: Config, model: ModelPart, stored: pb.StoredRun, history: RunHistory) -> None:
    """Reading them takes long, so they are compared only when the name has changed."""
    if not config.model.load_pretrained_model or stored.model_name == digest_of_json(config.model.model_name):
        return
    for parameters in model.first_values(history.seed):
        if any(history.origin.get(name, digest) != digest for name, digest in base_digests(parameters).items()):
            raise UsageError("--model-name has other weights than this run began with. Use another --checkpoint-path.")


def _check_checkpoints(saver: Saver, history: RunHistory, step: int) -> None:
    newest_step, run_id = saver.newest_checkpoint() or (0, history.run_id)
    if newest_step > step or run_id != history.run_id:
        raise UsageError(
            f"--checkpoint-path has a checkpoint at step {newest_step} that this host did not write. To go on from it, "
            "give this path as --load-checkpoint-path, with a new --checkpoint-path."
        )


def _create_run(
    config: Config,
    folder: HostFolder,
    model: ModelPart,
    data: Data,
    identity: dict[str, Any],
    resume: ResumePlan,
    rules: DataRules,
) -> None:
    """The file `run` is written last, so a start that is cut short simply happens again."""
    resume.check_model(model)
    progress = TrainState(config.batch.total_steps or 0, accumulation=1)
    resume.set_position(progress, data, config.sequences_per_update)
    new_id = secrets.token_hex(6)
    resumed = resume.history(new_id)
    history = resumed or RunHistory(new_id, {}, config.data.seed, tuned_defaults=True)
    record_data(history, data, rules)
    fragments = config.sync_settings().sync_fragments
    if fragments > MAX_FRAGMENTS:
        raise UsageError(f"--sync-fragments is {fragments}, but a host's limit is {MAX_FRAGMENTS}.")
    run = pb.Run(id=history.run_id, mode=config.replicas.dp_mode, seed=config.data.seed, fragments=fragments)
    _check_room(folder, model)
    weights = _StartingWeights(folder, model, run, resume)
    origin = weights.write(history.seed)
    if resumed and config.model.lora_rank and origin != history.origin:
        raise UsageError("--model-name is not the base that the checkpoint's adapters were trained on.")
    history.origin = history.origin or origin
    records = [pb.FragmentRecord(step=progress.update)] * fragments
    ledger = pb.LedgerState(step=progress.update, fragments=records, earlier_tokens=progress.tokens)
    write_snapshot(folder, weights.tensors, ledger, (0, data.train.position()))
    stored = pb.StoredRun(run=run, identity=json.dumps(identity), history=json.dumps(dataclasses.asdict(history)))
    stored.total_steps = config.batch.total_steps or 0
    stored.model_name = digest_of_json(config.model.model_name)
    folder.write(folder.run, with_trailer(stored))


def disk_bytes_needed(model: ModelPart) -> int:
    """The working files take 12 bytes for each trained weight, three snapshots 24, and the log 16."""
    summary = model.summary
    return 52 * summary.trainable + 4 * (summary.parameters - summary.trainable)


def _check_room(folder: HostFolder, model: ModelPart) -> None:
    free = shutil.disk_usage(folder.root).free
    needed = disk_bytes_needed(model)
    found = f"The host's files grow to {byte_size(needed)}, and {folder.root} has {byte_size(free)} free"
    if free < needed / 3:
        raise UsageError(f"{found}. Make room, or use another --checkpoint-path.")
    if free < needed:
        log.warning("%s. The run pauses when the disk is full.", found)


class _StartingWeights:
    """Loads or initializes the model a block at a time, stores each, and adds its layout to `run`."""

    def __init__(self, folder: HostFolder, model: ModelPart, run: pb.Run, resume: ResumePlan) -> None:
        self.tensors: list[pb.StoredTensor] = []
        self._folder = folder
        self._model = model
        self._run = run
        self._resume = resume

    def write(self, seed: int) -> dict[str, str]:
        """Returns the digests of the weights as --model-name gives them."""
        model = self._model
        origin: dict[str, str] = {}
        for parameters in model.first_values(seed):
            origin |= base_digests(parameters)
            frozen: dict[str, Tensor] = dict(parameters)
            for chunk in model.weights.chunks:
                names = [weight.name for weight in chunk.spans]
                if names[0] in parameters:
                    self._add(WEIGHTS, chunk.name, Segment.of(chunk.whole()).place, {n: frozen.pop(n) for n in names})
            self._add(CONSTANT, "frozen", 0, frozen)
        for name, buffer in model.stage.stored_buffers().items():
            self._add(CONSTANT, "buffer", 0, {name: buffer})
        return origin

    def _add(self, kind: str, name: str, place: int, parameters: dict[str, Tensor]) -> None:
        flat = {key: tensor.detach().reshape(-1) for key, tensor in parameters.items() if tensor.numel()}
        if not flat:
            return
        self._resume.read_model([TensorShard(kind, key, 0, values) for key, values in flat.items()])
        values = torch.cat(list(flat.values())) if len(flat) > 1 else next(iter(flat.values()))
        if kind == WEIGHTS and not math.isfinite(sum(float(part.sum()) for part in values.split(1 << 20))):
            raise UsageError(f"The starting weights of {name} hold NaN or infinity. Check --model-name.")
        segments = self._run.segments if kind == WEIGHTS else self._run.constant_segments
        stored = store_tensor(self._folder, kind, len(segments), values)
        (self.tensors if kind == WEIGHTS else self._run.constants).append(stored)
        listed = [pb.Parameter(name=key, length=len(values)) for key, values in flat.items()]
        segments.add(name=name, place=place, parameters=listed)


def _check_description_fits(description: pb.Description, layout: Layout) -> None:
    """It travels as one message, together with two snapshots."""
    tensors = 2 * len(layout.segments) * (1 + len(layout.global_kinds))
    if description.ByteSize() + _LISTED_TENSOR_BYTES * tensors > MAX_MESSAGE_BYTES:
        raise UsageError(f"--model-name has too many tensors: their list must fit in {byte_size(MAX_MESSAGE_BYTES)}.")


def _describe(config: Config, host: HostConfig, folder: HostFolder, model: ModelPart, run: pb.Run) -> pb.Description:
    values = config.public_values()
    settings = {name: str(values[name]) for name in sorted(RUN_FLAGS | DEFAULT_FLAGS) if values[name] is not None}
    files = {shard.name: shard.tensor.numpy().tobytes() for shard in model.files}
    contents = {
        "config": files["config.json"],
        "tokenizer": files.get("tokenizer.json"),
        "tokenizer_config": files.get("tokenizer_config.json"),
        "chat_template": files.get("chat_template.jinja"),
    }
    blobs = {}
    for name, data in contents.items():
        if data and len(data) > MAX_FILE_BYTES[name]:
            limit = byte_size(MAX_FILE_BYTES[name])
            raise UsageError(f"The model's {name} has {byte_size(len(data))}, but a site accepts at most {limit}.")
        if data:
            blobs[name] = folder.add_blob(data)
    # When this changes, the sites start again and the syncs are planned anew.
    schedule = [config.sync_flags, host.lockstep and host.min_sites]
    digest = digest_of_json([run.id, settings, schedule])
    return pb.Description(run=run, settings=settings, settings_digest=digest, lockstep=host.lockstep, **blobs)  # type: ignore[arg-type]
