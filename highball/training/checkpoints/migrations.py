"""Brings a checkpoint's manifest of an earlier version to the current one, so that all other code reads one format.

A manifest is migrated in memory as it is read, and the files stay as they are. Each step fills in what its version did
not store, with the value that describes how such a run behaved.
"""

import datetime
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from highball.optimizer.sharded_optimizer import empty_8bit_form, unpack_8bit_form
from highball.optimizer.stateful import TensorShard

if TYPE_CHECKING:
    from highball.data.data import Data
    from highball.training.checkpoints.reader import CheckpointReader

from highball.modules.config import LINEAR_ONLY

Manifest = dict[str, Any]

REPACKED = (
    "Version 0.2 packed this run's data. From here on the corrected packing applies, so the loss may shift. "
    "A file whose tokens change goes on from the same share of its epoch. If it is shuffled, some of that may repeat."
)
NEW_OUTER_STEP = (
    "Version 0.3 gave this run its tuned outer step, which was removed. The run goes on with Nesterov's step, "
    "whose momentum starts from zero."
)
_DILOCO_DEFAULTS = {"sync_steps": 36, "outer_momentum": 0.4, "error_decay": 0.6}  # For Nesterov's step, up to 0.3.


def _from_version_1(manifest: Manifest) -> None:
    """Version 1 had no tensor parallelism and no ZeRO, and synced the whole model at once."""
    _fill_in(manifest, slices=1, sharded=False)
    state = manifest["state"]
    _fill_in(state["settings"], tensor_group_size=1)
    if state["mode"] is not None:
        _fill_in(state["mode"], tokens=[], fragment=[0, 1], due_in=1)


def _from_version_2(manifest: Manifest) -> None:
    """Version 2 had no rules for the data, and fewer settings of LoRA."""
    state = manifest["state"]
    _fill_in(state["lineage"], data=None)
    _fill_in(
        state["settings"], elastic=False, document_masks="auto", lora_dropout=None, lora_train=None, base_bits=None
    )


def _from_version_3(manifest: Manifest) -> None:
    """Version 3 did not count a host's tokens apart from those of its sites' own data."""
    _fill_in(manifest, prunable=False)  # Its runs kept every checkpoint unless told otherwise.
    state = manifest["state"]
    _fill_in(state, has_optimizer=True, own_tokens=0)
    _fill_in(state, unsynced=None)  # Nor did it train lost work again.
    _fill_in(state["clock"], lag=0.0)
    _fill_in(state["settings"], long_samples=None)
    if has_first_packing(state["lineage"]):
        add_epochs_done(state["data"], state["lineage"], state["settings"]["seq_length"])
    spell_out_data_rules(state["lineage"])
    if _has_tuned_outer_step(state):
        _leave_tuned_outer_step(manifest)
    spell_out_sync_defaults(state["lineage"])
    fill_in_history(state["lineage"])
    keep_linear_adapters(state["model"])


def fill_in_history(history: dict[str, Any]) -> None:
    """Up to version 3, a run pinned no commit of its model, and its random weights came from torch's generator."""
    _fill_in(history, model_commits={}, portable_seed=False, reference=None, validation=None)


def keep_linear_adapters(identity: dict[str, Any]) -> None:
    """Record in a model's identity that, as up to version 3, LoRA and --base-bits reach linear layers alone."""
    if identity.get("--lora-rank"):
        identity["--lora-targets"] = sorted({LINEAR_ONLY, *(identity["--lora-targets"] or ())})
        identity["--quantize-experts"] = False


def _has_tuned_outer_step(state: dict[str, Any]) -> bool:
    """Release 0.3 took it for a momentum weight, and by default unless the outer rate or momentum was given."""
    settings = state["settings"]
    if settings["dp_mode"] != "diloco" or state["mode"] is None:
        return False
    is_default = settings["outer_lr"] is None and settings["outer_momentum"] is None
    return settings.get("outer_momentum_weight") is not None or (is_default and state["lineage"].get("tuned_defaults"))


def _leave_tuned_outer_step(manifest: Manifest) -> None:
    """Its momentum sums about 300 inner steps. Nesterov's step would apply much of that sum at once."""
    files = manifest["files"]
    manifest["files"] = {name: entry for name, entry in files.items() if entry["kind"] != "outer_momentum"}
    manifest["state"]["settings"].update(outer_lr=None, outer_momentum=None)
    manifest["state"]["notice"] = NEW_OUTER_STEP


def spell_out_sync_defaults(history: dict[str, Any]) -> None:
    """Replace the mark of a run's release by the defaults that it goes on with."""
    history.pop("tuned_defaults", None)
    _fill_in(history, sync_defaults={"diloco": dict(_DILOCO_DEFAULTS)})


def has_first_packing(history: dict[str, Any]) -> bool:
    """Return whether release 0.2 began this run. Release 0.3 went on packing its data as 0.2 had."""
    return not history.get("data") or history["data"].get("version") == 1


def add_epochs_done(position: dict[str, Any], history: dict[str, Any], seq_length: int) -> None:
    """Give a place in the data in epochs too, since the sequences that it counts are no longer the same ones.

    A stream needs none, as its place is that of a document.
    """
    position["epochs_done"] = []
    for digest, taken in position["sources"]:
        sequences = history["trained"].get(digest, 0) // seq_length
        position["epochs_done"].append(taken / sequences if sequences else None)


def is_repacked(state: dict[str, Any], data: "Data") -> bool:
    """Return whether this is a checkpoint's data in another packing. Only the sources' names can tell."""
    sources = data.train.sources
    if "epochs_done" not in state["data"] or len(state["data"]["sources"]) != len(sources):
        return False
    return all(Path(source.name).name in (state["settings"]["task_name"] or "") for source in sources)


def spell_out_data_rules(history: dict[str, Any]) -> None:
    """Replace the version number of a run's rules for the data by the settings that it stood for."""
    rules = history["data"] = history.get("data") or {}
    version = rules.pop("version", 1)
    _fill_in(rules, date=datetime.datetime.now(datetime.UTC).date().isoformat())
    if version <= 2:
        rules.update(long_samples="truncate", whole_epochs=False)
    if version == 2:  # Such a run keeps its tokens, and so its exact place in them.
        rules.update(isolates_samples=False, sanitizes=False)


_STEPS: dict[int, Callable[[Manifest], None]] = {1: _from_version_1, 2: _from_version_2, 3: _from_version_3}
VERSION = max(_STEPS) + 1


def migrate(manifest: Manifest) -> None:
    """Change a manifest of any earlier version into one of the current version."""
    for version in range(manifest["version"], VERSION):
        _STEPS[version](manifest)
    manifest["version"] = VERSION


def request_optimizer_state(reader: "CheckpointReader", shard: TensorShard) -> None:
    """Like `reader.request`. Up to version 3, `8bit-adam` stored the embeddings' moments in 8 bits too."""
    if not reader.has(f"{shard.kind}_codes", shard.name):
        reader.request(shard)
        return
    codes, scales = empty_8bit_form(shard)
    reader.request(codes)
    reader.request(scales)
    reader.after_reading.append(partial(unpack_8bit_form, codes, scales, shard))


def _fill_in(stored: dict[str, Any], **values: Any) -> None:
    for key, value in values.items():
        stored.setdefault(key, value)
