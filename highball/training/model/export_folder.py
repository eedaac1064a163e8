"""Writes an export, a tensor at a time: the source's folder, with only what training has changed."""

import json
import logging
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from highball.common.errors import UsageError, refuse_missing_folder
from highball.common.text import abbreviated_list
from highball.data.tokenizer import Tokenizer
from highball.modules import config_file
from highball.modules.architecture import read_config
from highball.modules.export import cast, peft_adapter, plain_model
from highball.modules.lora import base_name
from highball.modules.revision import revision_advice
from highball.modules.safetensors_pieces import SafetensorsWriter
from highball.modules.slices import sliced
from highball.modules.source_layout import (
    OBSOLETE_BUFFERS,
    Layout,
    StoredForm,
    choose_files,
    float_type,
    unused_keys,
    usual_type,
    write_index,
)
from highball.modules.weight_files import file_on_disk, open_hub_files
from highball.training.model.part import ModelPart, defining_values
from highball.training.model.source import CONFIG, GENERATION_CONFIG, Source, read_source
from highball.training.model.source_card import CARD
from highball.training.model.stored import StoredModel
from highball.training.model.tokenizer_files import save_tokenizer

log = logging.getLogger(__name__)


def write_export(
    model: StoredModel, folder: Path, adapter_only: bool, dtype: torch.dtype | None, allow_incomplete: bool = False
) -> None:
    """Write all but the card to an empty folder. Without `dtype`, each tensor gets the type that the source gave it.

    An export that needs something of a source which is gone is refused, unless `allow_incomplete`.
    """
    part = model.part
    source = _whole_source(model, allow_incomplete)
    part.source = source  # The card takes the licence from it, which the runs of earlier releases have not stored.
    is_new_model = not part.settings.load_pretrained_model
    source_dtype = usual_type(source.weights) or part.architecture.dtype or torch.float32
    if is_new_model:
        dtype = dtype or torch.float32
    other_files = {name: data for name, data in source.files.items() if name not in (CONFIG, GENERATION_CONFIG, CARD)}
    save_tokenizer(part.tokenizer, other_files, folder, is_new_model)

    if adapter_only:
        _write_adapter(model, folder, dtype or source_dtype)
    else:
        plain = plain_model(part.stage.model)
        unused = _unused_weights(part, plain, source.weights, allow_incomplete)
        if not source.weights:  # This writes transformers' own config, and H3's code.
            plain_model(part.stage.model).to(dtype or source_dtype).save_pretrained(folder, state_dict={})
        _write_weights(model, plain, source.weights, unused, folder, dtype, source_dtype)
        stated_dtype = part.architecture.dtype or usual_type(source.weights)
        _write_config(part, source, folder / CONFIG, None if dtype == stated_dtype else dtype)
    model.check_base()
    _write_generation_config(part, source, folder / GENERATION_CONFIG)


def _write_adapter(model: StoredModel, folder: Path, dtype: torch.dtype) -> None:
    config, tensors = peft_adapter(model.part.stage.model, model.part.settings)
    config.save_pretrained(folder)
    planned = {
        key: tensor.to("meta", dtype if isinstance(tensor, nn.Parameter) else None) for key, tensor in tensors.items()
    }
    writer = SafetensorsWriter(planned, dict.fromkeys(planned, folder / "adapter_model.safetensors"))
    for key, tensor in tensors.items():
        writer.write(key, (cast(key, values, planned[key].dtype) for values in model.slices(tensor)))
    writer.finish()


def _write_weights(
    model: StoredModel,
    plain: PreTrainedModel,
    layout: Layout,
    unused: dict[str, Tensor],
    folder: Path,
    dtype: torch.dtype | None,
    source_dtype: torch.dtype,
) -> None:
    """Write the merged model and the `unused` weights. `dtype` is for the parameters, and not for the buffers."""
    form = StoredForm(plain, layout)

    def type_of(key: str) -> torch.dtype:
        tensor = form.tensors[key]
        if not tensor.is_floating_point() or (form.is_buffer(key) and not layout):
            return tensor.dtype
        if dtype and not form.is_buffer(key):
            return dtype
        return float_type(layout.get(key)) or source_dtype

    planned = {key: tensor.to("meta", type_of(key)) for key, tensor in form.tensors.items()} | unused
    files = choose_files(planned, layout)
    write_index(planned, files, folder)
    writer = SafetensorsWriter(planned, {key: folder / file for key, file in files.items()})
    tensors = {base_name(name): tensor for name, tensor in model.part.stage.model.state_dict(keep_vars=True).items()}
    for key, slices in form.values(lambda name: model.merged_slices(tensors[name])):
        if key not in unused:
            writer.write(key, (cast(key, values, planned[key].dtype) for values in slices))
    for key, tensor in unused.items():
        writer.write(key, sliced(tensor))
    writer.finish()


def _whole_source(model: StoredModel, allow_incomplete: bool) -> Source:
    """Return what the run has stored of the source. What it lacks is read from the source, if that is still there."""
    part = model.part
    stored = part.source
    settings = part.settings
    if not settings.model_name or (CONFIG in stored.files and (stored.weights or not settings.load_pretrained_model)):
        return stored
    try:
        found = defining_values(read_config(settings.model_name, settings.model_revision))
        for key, value in defining_values(part.architecture).items():
            if found.get(key, value) != value and "drop" not in key:
                raise UsageError(f"{settings.model_name} is another model now: its {key} differs.")
        source = read_source(settings, _same_tokenizer(part), stored)
        if source.lacks_weights:
            stored = Source(source.files | stored.files, lacks_weights=stored.lacks_weights)
            raise UsageError(f"The weight files of {settings.model_name} cannot be read.")
    except UsageError as error:
        advice = f"{error}{revision_advice(settings)}"
        # Earlier releases and CocktailSGD recorded no layout, and promised none.
        if stored.lacks_weights and not (allow_incomplete or (model.state and model.state["lineage"]["imported"])):
            raise UsageError(
                f"This run has not recorded the layout of its source's weights. {advice} Give the source's place as "
                "--model-name, or pass --allow-incomplete for transformers' usual layout, without any weights that "
                "training does not use."
            ) from None
        if settings.load_pretrained_model:
            log.warning(
                "The export is in transformers' usual layout, and lacks any weights that training does not use. For "
                "the source's layout, export again with its place as --model-name. %s",
                advice,
            )
        return stored
    return Source(source.files | stored.files, source.weights)


def _same_tokenizer(model: ModelPart) -> Tokenizer | None:
    """Return the tokenizer at the place that the run took it from, unless it has gone or changed."""
    settings = model.settings
    with suppress(UsageError):
        tokenizer = Tokenizer(settings.tokenizer_name or str(settings.model_name), revisions=settings.revisions)
        if (tokenizer.vocabulary_digest, tokenizer.end) == (model.tokenizer.vocabulary_digest, model.tokenizer.end):
            return tokenizer
    return None


def _unused_weights(
    model: ModelPart, plain: PreTrainedModel, layout: Layout, allow_incomplete: bool
) -> dict[str, Tensor]:
    """Return the source's tensors that the model has no place for, as views of the source's files."""
    name = str(model.settings.model_name)
    revision = model.settings.model_revision
    # No loader needs an obsolete buffer, so one is worth neither a download nor a refusal.
    unused = unused_keys(plain, layout)
    needed = [key for key in unused if not key.endswith(OBSOLETE_BUFFERS)]
    at_hand = [key for key in unused if file_on_disk(name, layout[key].file, revision)]
    if not needed and not at_hand:
        return {}
    try:
        refuse_missing_folder("--model-name", name)
        files = open_hub_files(name, revision)
        if missing := [key for key in needed if key not in files.locations]:
            raise UsageError(f"The weight files of {name} lack {abbreviated_list(missing, 2)}.")
        return {key: files.read(key) for key in {*needed, *at_hand} & files.locations.keys()}
    except UsageError as error:
        if not needed:
            return {}
        listed = abbreviated_list(needed, 2)
        if not allow_incomplete:
            raise UsageError(
                f"The export needs {listed}, which training does not use, and which only the source has. {error} "
                "Give the source's place as --model-name, or pass --allow-incomplete to export without them."
            ) from None
        log.warning("The export lacks %s, which only the source has. %s", listed, error)
        return {}


def _write_config(model: ModelPart, source: Source, path: Path, new_dtype: torch.dtype | None) -> None:
    """Write the source's config. Where the weights are not in the source's layout, `path` has transformers' own."""
    is_whole_model = type(model.stage.model.config) is type(model.architecture)  # And not a wrapper's text model.
    if CONFIG not in source.files or not (source.weights or is_whole_model):
        _write_json(path, config_file.for_transformers_4(json.loads(path.read_bytes())))
        return
    config = json.loads(source.files[CONFIG])
    config.pop("quantization_config", None)
    if new_dtype:
        config = config_file.with_dtype(config, new_dtype)
    if model.stage.untied:
        config = config_file.untied(config)
    if not model.settings.load_pretrained_model:
        saved = json.loads(path.read_bytes())
        config |= {key: saved[key] for key in ("architectures", "auto_map") if key in saved}
        config = config_file.for_transformers_4(config)
    _write_json(path, config, source.files[CONFIG])


def _write_generation_config(model: ModelPart, source: Source, path: Path) -> None:
    """Write the source's generation settings, with the tokens at which the model was taught to stop."""
    trained = model.stage.model.generation_config
    try:
        settings = json.loads(source.files[GENERATION_CONFIG])
    except (KeyError, ValueError):  # Training has gone without it too.
        trained.to_json_file(path)  # Some published settings fail the checks of `save_pretrained`.
        return
    if np.ravel(settings.get("eos_token_id")).tolist() != np.ravel(trained.eos_token_id).tolist():
        settings["eos_token_id"] = trained.eos_token_id
    _write_json(path, settings, source.files[GENERATION_CONFIG])


def _write_json(path: Path, content: config_file.Json, original: bytes | None = None) -> None:
    """Write `content`, as the very bytes of `original` if that has the same content."""
    if original and json.loads(original) == content:
        path.write_bytes(original)
    else:
        path.write_text(json.dumps(content, indent=2) + "\n")
