"""Everything that one rank trains with."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from highball.comm.control.topology import Topology
from highball.comm.transport.groups import Groups
from highball.comm.transport.streams import SideStream
from highball.common.errors import HighballError
from highball.common.state_lock import STATE_LOCK
from highball.data.data import Data
from highball.data_parallel.config import DEFAULTS
from highball.data_parallel.gradient.custom import MODE_STATE
from highball.data_parallel.mode import ERROR, FINAL, SNAPSHOT, Mode
from highball.optimizer.offload import Offload
from highball.optimizer.stateful import TensorShard
from highball.pipeline_parallel.executor import Executor
from highball.training.checkpoints.saver import Saver
from highball.training.config.run_config import Config
from highball.training.model.part import CONSTANT, ModelPart
from highball.training.state import TrainState

log = logging.getLogger(__name__)


@dataclass
class RunHistory:
    """What a run keeps through every resume."""

    run_id: str
    origin: dict[str, str]  # A digest of each weight as the run began.
    seed: int  # Of random first weights.
    trained: dict[str, float] = field(default_factory=dict)  # By content: up to which token it was trained on.
    imported: bool = False  # It began from a checkpoint of CocktailSGD's.
    compiled: bool | None = None  # What --compile auto chose. Another choice would round differently.
    link: dict[str, Any] | None = None  # What --link-mbit was "asked", and the settings that it has "chosen".

    def chosen_for_link(self, config: Config) -> dict[str, Any] | None:
        return self.link["chosen"] if self.link and self.link["asked"] == config.link_question else None


@dataclass
class Run:
    config: Config
    topology: Topology  # Of the ranks that started together.
    settings: dict[str, Any]  # All that must be the same on every rank.
    history: RunHistory
    progress: TrainState
    groups: Groups
    model: ModelPart
    data: Data
    mode: Mode
    executor: Executor
    offload: Offload
    saver: Saver
    joins: bool = False
    link_message: str | None = None
    data_position: dict[str, Any] = field(default_factory=dict)  # As the update under way found it.

    def take_link_choice(self) -> None:
        rule = self.config.sync_rule(self.history.chosen_for_link(self.config))
        self.mode.context = dataclasses.replace(self.mode.context, rule=rule)

    def resolved_settings(self) -> dict[str, Any]:
        """With what this launch chose filled in, and without where it ran: these give the same run again."""
        config, rule = self.config, self.mode.context.rule
        chosen = {name: getattr(rule, name) for name in DEFAULTS.get(config.replicas.dp_mode, {})}
        chosen |= {
            "precision": self.settings["the precision"],
            "total_steps": self.progress.total_steps,
            "link_mbit": None,
        }
        if config.precision.compile == "auto":
            chosen["compile"] = str(bool(self.history.compiled)).lower()
        placed = dict.fromkeys(("rank", "cuda_id", "dist_url", "net_interface", "world_size"))
        return {name: value for name, value in (config.public_values() | chosen | placed).items() if value is not None}

    def save(self, last: bool = False) -> bool:
        """Save in the background; or, if `last`, before returning. False if there is nowhere to save."""
        updater = self.mode.updater
        # While updates are being skipped, the state may be beyond repair. Only a run's last chance is worth that risk.
        sound = not updater.failures or (last and not updater.diverged and self.model.weights.finite())
        if self.saver.enabled:
            saved = self.tensor_shards() if sound else None
            self.saver.start(self.progress.step, saved, self._state(), self.executor.device, updater.failures > 0)
        if last:
            trouble = self.saver.wait() if sound else "the loss is NaN or infinite. Try a lower --lr"
            if trouble:
                self.saver.wait()
                raise HighballError(f"The run ended at step {self.progress.step} without a new checkpoint: {trouble}.")
        return self.saver.enabled

    def tensor_shards(self) -> list[TensorShard]:
        """The tensors of a regular checkpoint."""
        tensor_shards = self.model.files + self.model.constants() + self.mode.tensor_shards()
        tensor_shards = [
            tensor_shard
            for tensor_shard in tensor_shards
            if tensor_shard.shard_spec or not self.config.topology.tensor_rank
        ]
        if self.config.elastic.elastic:  # It is one replica's, and what that shares with its peers is of no use.
            return [tensor_shard for tensor_shard in tensor_shards if tensor_shard.kind not in (ERROR, SNAPSHOT)]
        return tensor_shards

    def emergency_save(self, occasion: str, on_progress: Callable[[], None]) -> None:
        """Save this rank's state without any other rank, unless it is already saved or is not finite.

        Any thread may call this. It runs on a stream of its own, since a dead peer may be holding up the usual one.
        """
        device = self.executor.device
        with STATE_LOCK.borrowed(self.config.network.timeout), SideStream(device).after(None):
            if not self.saver.enabled or self.progress.step <= self.saver.saved_step or self.mode.updater.failures > 1:
                return
            self.saver.release_state()
            self.mode.prepare_emergency_save(exiting=occasion == "exit")
            tensor_shards = [
                tensor_shard._replace(replica=None if tensor_shard.replica is None else 0)
                for tensor_shard in self.tensor_shards()
                if tensor_shard.kind not in (ERROR, SNAPSHOT, FINAL, MODE_STATE)
            ]
            if self.config.topology.stage:  # The two copies of tied weights may be a sync apart, so only one is kept.
                tied = {weight.name for chunk in self.model.weights.chunks if chunk.tied for weight in chunk.spans}
                tensor_shards = [tensor_shard for tensor_shard in tensor_shards if tensor_shard.name not in tied]
            if all(
                tensor_shard.tensor.isfinite().all() for tensor_shard in tensor_shards if tensor_shard.kind != CONSTANT
            ):
                state: dict[str, Any] = self._state() | {"finished": False}
                state["data"] = self.data_position or state["data"]
                state["mode"] = state["mode"] and state["mode"] | {"pending": None}
                self.saver.save_alone(self.progress.step, tensor_shards, state, device, occasion, on_progress)

    def _state(self) -> dict[str, Any]:
        progress, mode = self.progress, self.mode.state()
        return {
            "lineage": dataclasses.asdict(self.history),
            "clock": {"step": progress.step, "update": progress.update, "tokens": progress.tokens},
            "settings": self.config.public_values(),
            "model": self.model.identity(),
            "data": self.data.train.position(),
            "updater": self.mode.updater.state(),
            "mode": mode and mode | {"pending": None} if self.config.elastic.elastic else mode,
            "finished": progress.done,
        }
