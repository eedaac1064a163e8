"""Where a run begins: afresh, from one of our checkpoints, or from one of CocktailSGD's."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from highball.comm.control.rendezvous import Rendezvous
from highball.comm.membership.messages import StartingPoint
from highball.comm.transport.groups import Groups
from highball.common.digests import digest_of_json
from highball.common.errors import UsageError
from highball.common.settings import flag_name
from highball.common.text import abbreviated_list, without_credentials
from highball.data.data import Data
from highball.data.rules import DataRules
from highball.data.source import OrderSettings
from highball.data.tokenizer import Tokenizer
from highball.modules import cocktail_files
from highball.modules.config import ModelConfig
from highball.modules.revision import commits_to_store, is_other_commit, pinned, revision_advice
from highball.optimizer.stateful import FILE, WEIGHTS, TensorShard
from highball.training.checkpoints.finished_run import check_finished_run
from highball.training.checkpoints.migrations import REPACKED, is_repacked
from highball.training.checkpoints.reader import CheckpointReader
from highball.training.checkpoints.restore import restore
from highball.training.checkpoints.saver import Saver
from highball.training.checkpoints.search import Checkpoint, find_checkpoint
from highball.training.checkpoints.storage import Storage
from highball.training.choices import with_new_choices, with_stored_choices
from highball.training.config.run_config import Config
from highball.training.model.origin import agreed_origin
from highball.training.model.part import ModelPart
from highball.training.model.source import WEIGHTS_FILE, Source
from highball.training.reference import CHECKPOINT, TABLE_FILE, ReferenceTable, reference_of_new_run
from highball.training.state import RunHistory, RunState, TrainState
from highball.training.unsynced import position_after_restart

log = logging.getLogger(__name__)

_PLACEMENT = {"rank", "cuda_id", "dist_url", "world_size"}  # These change all the time, and change nothing.


class ResumePlan:
    """Finds what the run begins from. The start-up then calls the public methods, in the order in which they stand."""

    def __init__(self, config: Config, rendezvous: Rendezvous, saver: Saver, live_run: StartingPoint | None) -> None:
        """A replica that joins a `live_run` reads no checkpoint."""
        self._config = config
        self._keeps_place_in_data = False
        self._rendezvous = rendezvous
        self._live_run = live_run
        own = config.checkpoints.folder
        other = config.checkpoints.load_checkpoint_path
        self._found: Checkpoint | None = None
        self._imported: Path | None = None
        if saver.storage and not live_run:
            self._found = find_checkpoint([saver.storage], rendezvous, saver.disk)
        if self._found and not config.checkpoints.load_checkpoint:
            raise UsageError(
                f"--load-checkpoint is false, but {without_credentials(str(own))} holds a checkpoint at step "
                f"{self._found.step}. Give the new run another --checkpoint-path, or remove the old one."
            )
        self._is_in_place = self._found is not None
        self.finished = bool(self._found and self._found.state["finished"])  # And saved where this job saves.
        saver.saved_step = self._found.step if self._found else 0
        if self._found and other:
            log.info("--checkpoint-path has a checkpoint, so --load-checkpoint-path is not needed.")
        if not self._found and config.checkpoints.load_checkpoint and not live_run:
            self._look_elsewhere(other, own)
        self._state: dict[str, Any] = self._found.state if self._found else {}
        self.model_commits: dict[str, str] = {}  # What this launch adds to the run's.
        # Pairs after text, or text after pairs, make a new run, which takes only the checkpoint's weights.
        had_pairs = bool(self._found and self._state["lineage"]["reference"])
        self.begins_anew = self._found is not None and had_pairs != config.data.takes_pairs
        if self.begins_anew and self._is_in_place:
            trained_on = "pairs" if had_pairs else "text"
            raise UsageError(
                f"--checkpoint-path holds a run with another --objective, which trained on {trained_on}. "
                "To begin from its weights, give it as --load-checkpoint-path, with a new --checkpoint-path."
            )
        if self._imported and config.data.takes_pairs:
            raise UsageError(f"Pairs cannot begin from {self._imported}. Export it, and give that as --model-name.")

    def _look_elsewhere(self, other: str | None, own: str | None) -> None:
        self._imported = cocktail_files.find_checkpoint(path) if (path := other or own) else None
        self._rendezvous.agree("import", {"CocktailSGD's checkpoint": self._imported and self._imported.name})
        if not self._imported and any(self._rendezvous.gather("elsewhere", bool(other))):
            storages = [Storage("--load-checkpoint-path", other, self._rendezvous.timeout)] if other else []
            self._found = find_checkpoint(storages, self._rendezvous)
            if not self._found:
                raise UsageError(f"--load-checkpoint-path {without_credentials(str(other))} holds no checkpoint.")

    def pinned_model(self) -> ModelConfig:
        """Return the model's flags, with a Hub model's commit: the run's, or else the first rank's that names it."""
        given = self._config.model
        stored = None
        if self._live_run:
            stored = self._live_run.model_commits or {}
        elif self._found:
            stored = self._state["lineage"]["model_commits"]
        own = commits_to_store(given, pinned(given, stored))
        for commits in reversed(self._rendezvous.gather("commits", own)):
            self.model_commits |= commits
        return pinned(given, self.model_commits)

    def model_settings(self, settings: ModelConfig, architecture: PreTrainedConfig) -> ModelConfig:
        """CocktailSGD trains a tied head untied, so a run that began from its checkpoint stays untied."""
        was_untied = self._imported or (self._found and self._state["lineage"]["imported"])
        was_untied = was_untied or (self._live_run and self._live_run.imported)
        settings = settings.continuing(self.lora_identity)
        if was_untied and getattr(architecture, "tie_word_embeddings", False):
            return dataclasses.replace(settings, untie_embeddings=True)
        return settings

    @property
    def lora_identity(self) -> dict[str, Any] | None:
        """That of the run which this one continues or joins."""
        if self._live_run:
            return self._live_run.lora_identity
        return self._state.get("model")

    def choose_settings(
        self, architecture: PreTrainedConfig, tokenizer: Tokenizer, settings: ModelConfig, rules: DataRules
    ) -> Config:
        """Return the run's config. What was left out is as the run has had it, or else is chosen for the job."""
        if self._live_run:
            self._config = with_stored_choices(self._config, self._live_run.choices)
        elif self._found and not self.begins_anew:
            self._config = with_stored_choices(self._config, self._state["settings"])
        else:
            self._config = with_new_choices(self._config, architecture, tokenizer, settings, rules)
        return self._config

    def check_model(self, model: ModelPart) -> None:
        if not self._found:
            return
        saved = self._state["model"]
        now = model.identity()
        changed = [key for key in now if key in saved and saved[key] != now[key]]
        if refused := [key for key in changed if "drop" not in key]:
            lines = [f"  {key}: {saved[key]} there, but {now[key]} here" for key in refused[:8]]
            raise self._another_model("\n" + "\n".join(lines) + "\n")
        if self.begins_anew:
            log.info("Beginning a new run from the weights of the checkpoint at step %d.", self._found.step)
            return
        before = saved | self._state["settings"]
        after = now | self._config.public_values()
        before["model_revision"] = self._state["lineage"]["model_commits"].get(before["model_name"])
        after["model_revision"] = model.settings.model_revision
        changed += [
            key for key in self._state["settings"].keys() & after.keys() - _PLACEMENT if before[key] != after[key]
        ]
        log.info("Resuming from step %d.", self._found.step)
        if notice := self._state.get("notice"):  # From a migration.
            log.info("%s", notice)
        if self._found.emergency:
            log.info(
                "That is an emergency checkpoint. It holds one replica and not the others' local progress, "
                "so the run does not continue bit for bit."
            )
        if changed:
            names = {key: key if key in now else flag_name(key) for key in sorted(changed)}
            log.warning(
                "Changed since the checkpoint: %s.",
                "; ".join(f"{n} {before[k]} → {after[k]}" for k, n in names.items()),
            )

    @property
    def has_checkpoint(self) -> bool:
        return self._found is not None

    @property
    def own_tokens(self) -> int:
        """Those of a host's checkpoint that were of its sites' own data."""
        return int(self._state["own_tokens"]) if self._found and not self.begins_anew else 0

    @property
    def reference(self) -> str | None:
        """What the reference of the run is, if it trains on pairs."""
        if not self._config.data.takes_pairs:
            return None
        if self.begins_anew:
            return CHECKPOINT
        return self._state["lineage"]["reference"] if self._found else reference_of_new_run(self._config.model)

    def reference_table(self) -> ReferenceTable:
        """Return the table that the checkpoint has kept, or an empty one. All ranks must call this together."""
        if not self._found or self.begins_anew:
            return ReferenceTable()
        reader = CheckpointReader(self._found)
        stored = torch.empty(reader.sizes(FILE).get(TABLE_FILE, 0), dtype=torch.uint8)
        if len(stored):
            reader.request(TensorShard(FILE, TABLE_FILE, 0, stored))
        reader.read("reference")
        return ReferenceTable(stored.numpy().tobytes())

    def data_rules(self) -> DataRules:
        """A new run takes the first rank's, since the ranks' clocks may differ."""
        if (self._found and not self.begins_anew) or self._live_run:
            return DataRules.stored(self._live_run.data_rules if self._live_run else self._state["lineage"]["data"])
        own = DataRules(mixes_by_size=self._config.batch.length_in_epochs is not None)
        if self.begins_anew:
            own.stop_tokens = DataRules.stored(self._state["lineage"]["data"]).stop_tokens
        return DataRules(**self._rendezvous.gather("data rules", dataclasses.asdict(own))[0])

    def set_position(self, progress: TrainState, data: Data, sequences_per_update: int) -> None:
        if self._found and not self.begins_anew:
            progress.load_state_dict(self._state["clock"])
            before = OrderSettings(*(self._state["settings"][key] for key in ("seq_length", "shuffle", "seed")))
            now = OrderSettings(self._config.data.seq_length, self._config.data.shuffle, self._config.data.seed)
            position = dict(self._state["data"])
            if "epochs_done" in position:
                log.info(REPACKED)
                if not is_repacked(self._state, data):
                    del position["epochs_done"]
            is_elastic = self._config.elastic.elastic
            # A finished run has all work in its closing average, but an elastic one goes on from its local weights.
            is_of_one_replica = self._state["settings"]["elastic"] and (is_elastic or not self._state["finished"])
            lacks_others_work = is_of_one_replica or self._found.emergency
            if lacks_others_work:
                position, given_back = position_after_restart(position, self._state["unsynced"], is_elastic)
                progress.tokens -= given_back * before.seq_length
                if not self._config.batch.total_steps:
                    progress.lag += given_back / sequences_per_update
            data.train.seek(position, None if before == now else before)
            is_same_place = before == now and digest_of_json(data.train.position()) == digest_of_json(position)
            self._keeps_place_in_data = is_same_place and not lacks_others_work
            data.warn_if_trained_on(self._state["lineage"]["trained"])
            self._warn_if_accumulation_changed(progress)
        elif self._imported:
            progress.step = cocktail_files.step_of(self._imported)
            progress.update = progress.step // progress.accumulation
            progress.tokens = progress.update * sequences_per_update * self._config.data.seq_length
            log.warning(
                "Importing the weights of %s, at step %d. Its optimizer state and place in the data are not imported.",
                self._imported,
                progress.step,
            )

    def check_finished_run(self, progress: TrainState, data: Data) -> None:
        if self._found and not self.begins_anew and self._state["finished"]:
            check_finished_run(self._state, self._config, progress, data)

    def fill(self, model: ModelPart, groups: Groups, new_id: str, has_pairs_to_score: bool = False) -> RunHistory:
        """Load the weights that the run began with, unless the checkpoint makes them needless."""
        config = self._config
        settings = model.settings
        if self._found:
            history = self.history(new_id)
            assert history is not None
            saved = self._state["settings"]
            both_loaded = settings.load_pretrained_model and saved["load_pretrained_model"] and not history.imported
            is_elsewhere = settings.model_name != saved["model_name"] or is_other_commit(
                settings, history.model_commits
            )
            needs_reference = has_pairs_to_score and not self.begins_anew
            if settings.lora_rank or needs_reference or (both_loaded and is_elsewhere):
                digests = model.fill(history.seed, portable=history.portable_seed)
                if differing := [name for name, digest in digests.items() if history.origin.get(name) != digest]:
                    raise self._another_model(f" it began with other values of {abbreviated_list(differing, 2)}. ")
            return history
        if self._imported and settings.lora_rank:
            raise UsageError("--lora-rank needs its base in --model-name. Export CocktailSGD's checkpoint first.")
        files = cocktail_files.open_checkpoint(self._imported, model.stage.model) if self._imported else None
        is_random = not (settings.load_pretrained_model or settings.lora_rank or self._imported)
        origin = agreed_origin(model, model.fill(config.data.seed, files), is_random, self._rendezvous, groups)
        return RunHistory.begin(config, new_id, origin, imported=bool(self._imported))

    def read_model(self, shards: list[TensorShard]) -> None:
        """Overwrite these weights with the checkpoint's model, if there is one. A host needs no more than that."""
        if self._imported:
            raise UsageError(f"A host cannot begin from {self._imported}. Export it, and give that as --model-name.")
        if self._found:
            reader = CheckpointReader(self._found)
            for shard in shards:
                if shard.kind != WEIGHTS:
                    reader.request(shard, allow_missing=True)
                else:
                    reader.request_model(shard)
            reader.read()

    def history(self, new_id: str) -> RunHistory | None:
        """Return the checkpoint's history, if there is one. A run that branches from it is tracked as `new_id`."""
        if not self._found:
            return None
        if self.begins_anew:
            earlier = RunHistory(**self._state["lineage"])
            inherited = {name: getattr(earlier, name) for name in ("seed", "portable_seed", "model_commits")}
            new = RunHistory.begin(self._config, new_id, earlier.origin, earlier.imported)
            return dataclasses.replace(new, reference=self.reference, **inherited)
        return RunHistory(**self._state["lineage"] | ({} if self._is_in_place else {"branch_id": new_id}))

    def restore(self, state: RunState) -> None:
        model = state.model
        data_parallel = state.data_parallel
        if self._found:
            # The source's weight files may be gone, or were never on this machine.
            layouts = [
                TensorShard(FILE, name, 0, torch.empty(size, dtype=torch.uint8))
                for name, size in CheckpointReader(self._found).sizes(FILE).items()
                if name.endswith(f"/{WEIGHTS_FILE}")
            ]
            if self.begins_anew:
                weights = [shard for shard in data_parallel.tensor_shards() if shard.kind == WEIGHTS]
                self.read_model(weights + model.constants() + layouts)
            else:
                constants = model.constants() + layouts
                has_local_work = restore(self._found, self._config, data_parallel, state.progress.update, constants)
                if has_local_work and self._keeps_place_in_data:  # The next crash must know what to train again.
                    state.unsynced.load_state_dict(self._state["unsynced"])
            model.source = Source.from_stored({shard.name: shard.tensor.numpy().tobytes() for shard in layouts})
            data_parallel.publish()

    def _warn_if_accumulation_changed(self, progress: TrainState) -> None:
        saved = self._state["settings"]
        accumulation = saved["gradient_accumulate_step"]
        if accumulation == progress.accumulation or not saved["total_steps"]:
            return
        updates_left = max(0, math.ceil((saved["total_steps"] - progress.step) / accumulation))
        same_length = progress.step + updates_left * progress.accumulation
        if updates_left and same_length != progress.total_steps:
            log.warning(
                "--total-steps counts iterations, and the accumulation has changed. "
                "To keep the run's %d remaining updates and its schedule, pass --total-steps %d.",
                updates_left,
                same_length,
            )

    def _another_model(self, difference: str) -> UsageError:
        assert self._found is not None
        return UsageError(
            f"The checkpoint at step {self._found.step} is of another model:{difference}"
            "Check --model-name, or give the new run another --checkpoint-path."
            f"{revision_advice(self._config.model)}"
        )
