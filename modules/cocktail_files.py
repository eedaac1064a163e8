"""Reads CocktailSGD's per-layer model folders and its checkpoints, under transformers' parameter names."""

import json
import re
from pathlib import Path

from transformers import PreTrainedModel

from highball.common.errors import UsageError
from highball.modules.probe import find_blocks
from highball.modules.weight_files import WeightFiles, keys_in

_EMBEDDINGS = "pytorch_embs.pt"
_HEAD = "pytorch_lm_head.pt"


def is_layer_folder(folder: str) -> bool:
    """Return whether a folder holds a model in CocktailSGD's format, which has one file for each layer."""
    return any(Path(folder, file).exists() for file in (_EMBEDDINGS, _HEAD, "pytorch_0.pt"))


def open_layer_folder(folder: str, model: PreTrainedModel) -> WeightFiles:
    names = _NameTranslator(model)
    files: dict[str, int | None] = {_EMBEDDINGS: None, _HEAD: None}
    files |= {f"pytorch_{block}.pt": block for block in range(names.depth)}
    present = {file: block for file, block in files.items() if Path(folder, file).exists()}
    locations = {
        names.translate(key, block): (file, key)
        for file, block in present.items()
        for key in keys_in(str(Path(folder, file)))
    }
    # A machine needs only its own stage's files, so an absent one is an error only once it is read.
    for name in model.state_dict():
        block = names.block_of(name)
        if block is not None:
            file = f"pytorch_{block}.pt"
        elif _EMBEDDINGS in present:
            file = _HEAD
        else:
            file = _EMBEDDINGS
        if file not in present:
            locations.setdefault(name.replace(".base_layer", ""), (file, name))
    return WeightFiles(folder, locations)


def find_checkpoint(path: str) -> Path | None:
    """Return `path` if it is a CocktailSGD checkpoint, the latest one if it is a run's folder, and otherwise None."""
    folder = Path(path)
    if (folder / "prank_0_checkpoint.pt").exists():
        return folder
    if not (folder / "latest").is_file():
        return None
    folder /= f"checkpoint_{(folder / 'latest').read_text(errors='replace').strip()}"
    if not (folder / "prank_0_checkpoint.pt").exists():
        raise UsageError(f"{path}/latest points at {folder}, which has no prank_0_checkpoint.pt.")
    return folder


def step_of(folder: Path) -> int:
    """Return a checkpoint's step, from its meta.json or else from its folder's name."""
    try:
        return int(json.loads((folder / "meta.json").read_bytes())["step"])
    except (OSError, ValueError, KeyError, TypeError):
        if named := re.fullmatch(r"checkpoint_(\d+)", folder.resolve().name):
            return int(named[1])
    raise UsageError(f"{folder} has no meta.json that gives its step.")


def open_checkpoint(folder: Path, model: PreTrainedModel) -> WeightFiles:
    """Open a CocktailSGD checkpoint, which has one file for each stage.

    Its keys are `<position in the stage>.<name>`. Over all stages, the embeddings come first and the head comes last.
    """
    if model.config.model_type == "h3":
        raise UsageError(f"{folder} is CocktailSGD's, and its H3 checkpoints cannot be imported. Use another path.")
    stages = sorted(int(path.name.split("_")[1]) for path in folder.glob("prank_[0-9]*_checkpoint.pt"))
    layers: dict[tuple[int, int], list[tuple[str, str, str]]] = {}  # (stage, position) to (file, key, name).
    for stage in stages:
        file = f"prank_{stage}_checkpoint.pt"
        for key in keys_in(str(folder / file)):
            if not (parts := re.fullmatch(r"(\d+)\.(.+)", key)):
                raise UsageError(f"{folder / file} holds {key!r}, but CocktailSGD's keys start with a position.")
            layers.setdefault((stage, int(parts[1])), []).append((file, key, parts[2]))
    names = _NameTranslator(model)
    if len(layers) != names.depth + 2 or stages != list(range(len(stages))):
        raise UsageError(
            f"{folder} has the files of stages {stages}, with {len(layers)} layers, but the model has embeddings, "
            f"{names.depth} blocks and a head. Put every stage's prank_N_checkpoint.pt there, and check --model-name."
        )
    blocks = [None, *range(names.depth), None]
    locations = {
        names.translate(name, block): (file, key)
        for block, position in zip(blocks, sorted(layers), strict=True)
        for file, key, name in layers[position]
    }
    return WeightFiles(str(folder), locations)


class _NameTranslator:
    """Translates between CocktailSGD's keys, which are relative to a layer, and a model's parameter names."""

    def __init__(self, model: PreTrainedModel) -> None:
        blocks = find_blocks(model)
        modules = {module: name for name, module in model.named_modules()}
        self.depth = len(blocks)
        self._blocks = modules[blocks]
        self._head = modules[model.get_output_embeddings()]

    def translate(self, key: str, block: int | None) -> str:
        """Return the parameter name for a key. `block` is None for the embeddings and the head."""
        if block is not None:
            return f"{self._blocks}.{block}.{key}"
        module, _, parameter = key.partition(".")
        if module in ("lm_head", "embed_out"):
            return f"{self._head}.{parameter}"
        return f"{self._blocks.rpartition('.')[0]}.{key}"

    def block_of(self, name: str) -> int | None:
        found = re.match(rf"{re.escape(self._blocks)}\.(\d+)\.", name)
        return int(found[1]) if found else None
