"""Finds the model that `export`, `sample` or `eval` is given, in a checkpoint or in a model's own files."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from highball.comm.config import NetworkConfig
from highball.comm.control.rendezvous import Rendezvous
from highball.common.errors import UsageError
from highball.common.in_use import temporary_folder
from highball.data.tokenizer import Tokenizer
from highball.modules import cocktail_files
from highball.modules.architecture import has_own_files
from highball.modules.config import ModelConfig
from highball.modules.revision import pinned
from highball.modules.source_layout import unused_keys
from highball.optimizer.stateful import CONSTANT, FILE, WEIGHTS, TensorShard
from highball.training.checkpoints.reader import PieceReader
from highball.training.checkpoints.search import Checkpoint, best_checkpoint, find_checkpoint
from highball.training.checkpoints.storage import Storage
from highball.training.model.part import ModelPart, open_model
from highball.training.model.source import CONFIG, Source
from highball.training.model.stored import StoredModel
from highball.training.reference import TABLE_FILE, ReferenceTable, keeps_table

log = logging.getLogger(__name__)

_PROBE_LENGTH = 2


def best_paths(paths: Sequence[str]) -> list[str]:
    """Return the folders, among those of a run, that hold its checkpoint with the lowest validation loss."""
    storages = [Storage("--checkpoint-path", path) for path in paths]
    best = min(filter(None, map(best_checkpoint, storages)), default=None)
    if best is None:
        raise UsageError(f"--best needs a run with --keep-best, but {storages[0].url} has no checkpoint of one.")
    loss, name = best
    log.info("The lowest validation loss is %.4f.", loss)
    return [
        f"{path.rstrip('/')}/{name}" for path, storage in zip(paths, storages, strict=True) if name in storage.list()
    ]


def open_stored_model(paths: Sequence[str], settings: ModelConfig) -> StoredModel:
    """Return the model of the newest checkpoint in `paths`. Without paths, return the one that `settings` names."""
    storages = [Storage("--checkpoint-path", path) for path in paths]
    for storage in storages:
        if storage.local and not os.path.isdir(storage.root):
            raise UsageError(f"--checkpoint-path is {storage.url}, but there is no such folder.")
    if found := find_checkpoint(storages, Rendezvous(NetworkConfig(), 0, 1), model_only=True):
        return _from_checkpoint(found, settings)
    imported = cocktail_files.find_checkpoint(paths[0]) if paths else None
    if paths and not imported:
        raise UsageError(f"--checkpoint-path {' '.join(storage.url for storage in storages)} holds no checkpoint.")
    if imported and not settings.model_name:
        raise UsageError(f"{imported} is CocktailSGD's, and has no config. Give its model with --model-name.")
    settings = pinned(settings, None)
    model = ModelPart(
        *open_model(settings), dataclasses.replace(settings, untie_embeddings=bool(imported)), _PROBE_LENGTH
    )
    if has_own_files(settings):
        model.read_generation_config(str(settings.model_name))
    return StoredModel(model, files=cocktail_files.open_checkpoint(imported, model.stage.model) if imported else None)


def skeleton_of_run(state: dict[str, Any], files: Mapping[str, bytes], given: ModelConfig) -> ModelPart:
    """Build a run's model, without memory, from a checkpoint's state and its files."""
    saved, history = state["settings"], state["lineage"]
    has_own_tokenizer = saved["tokenizer_name"] in (None, saved["model_name"])
    settings = ModelConfig(
        model_name=given.model_name or saved["model_name"],
        model_revision=given.model_revision,
        tokenizer_name=None if has_own_tokenizer else saved["tokenizer_name"],
        untie_embeddings=saved["untie_embeddings"] or history["imported"],
        **{key: saved[key] for key in ("load_pretrained_model", "lora_rank", "lora_alpha", "lora_targets")},
        **{key: saved[key] for key in ("lora_dropout", "lora_train", "base_bits")},
    ).continuing(state["model"])
    settings = pinned(settings, history["model_commits"])
    with temporary_folder() as path:
        _write_files(files, path)
        folder = str(path)
        architecture = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model = ModelPart(architecture, Tokenizer(folder, given.chat_template), settings, _PROBE_LENGTH)
        model.read_generation_config(folder)
    model.source = Source.from_stored(files)
    if keeps_table(history["reference"]):
        model.reference = ReferenceTable(files.get(TABLE_FILE))
    if given.tokenizer_name or ((given.model_name or given.model_revision) and not _may_need_source(model)):
        log.warning(
            "The checkpoint holds its own model and tokenizer, so --model-name, --model-revision and --tokenizer-name "
            "have no effect."
        )
    return model


def _may_need_source(model: ModelPart) -> bool:
    """Return whether the source has weights, or a layout, that the checkpoint lacks."""
    settings = model.settings
    if settings.lora_rank or model.reference or CONFIG not in model.source.files:
        return True
    weights = model.source.weights
    return settings.load_pretrained_model and bool(not weights or unused_keys(model.stage.model, weights))


def _from_checkpoint(found: Checkpoint, given: ModelConfig) -> StoredModel:
    if lost := found.lost_replicas():
        log.warning("The own weights of replica %s are missing. The global model stands in.", ", ".join(map(str, lost)))
    reader = PieceReader(found)
    model = skeleton_of_run(found.state, _read_files(reader), given)
    log.info("Read the model at step %d.", found.step)
    found.state["lineage"]["validation"] = found.last_validation()
    return StoredModel(model, found.state, _CheckpointWeights(reader))


class _CheckpointWeights:
    """The `RunWeights` of a checkpoint."""

    def __init__(self, reader: PieceReader) -> None:
        self._reader = reader

    def read_trained(self, name: str, start: int, target: Tensor) -> None:
        self._reader.request_model(TensorShard(WEIGHTS, name, start, target))
        self._reader.read()

    def read_constant(self, name: str, target: Tensor) -> None:
        self._reader.request(TensorShard(CONSTANT, name, 0, target), allow_missing=True)
        self._reader.read()


def _read_files(reader: PieceReader) -> dict[str, bytes]:
    files = [
        TensorShard(FILE, name, 0, torch.empty(size, dtype=torch.uint8)) for name, size in reader.sizes(FILE).items()
    ]
    for shard in files:
        reader.request(shard)
    reader.read()
    return {shard.name: shard.tensor.numpy().tobytes() for shard in files}


def _write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise UsageError(f"The checkpoint holds a file named {name!r}, which points outside its folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
