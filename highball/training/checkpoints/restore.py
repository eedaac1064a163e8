"""Putting a checkpoint's state into a DP mode, whatever layout and mode it was saved from."""

import logging
from typing import Any

from highball.data_parallel.gradient.custom import MODE_STATE
from highball.data_parallel.mode import ERROR, LOCAL, OUTER_MOMENTUM, RESIDUAL, SNAPSHOT, WEIGHTS, Mode
from highball.optimizer.stateful import TensorShard
from highball.training.checkpoints.reader import Reader
from highball.training.checkpoints.search import Checkpoint
from highball.training.config.run_config import Config

log = logging.getLogger(__name__)


def _state_of(settings: dict[str, Any]) -> object:
    """What the optimizer's state depends on. 8-bit moments share their scales with their neighbours in a slice."""
    kinds = {"muon": "muon", "8bit-adam": ("8 bits", settings.get("tensor_group_size", 1))}
    return kinds.get(settings["optimizer"], "adam")


def restore_mode(found: Checkpoint, config: Config, mode: Mode, update: int, constants: list[TensorShard]) -> None:
    saved = found.state["settings"]
    replica = config.company.topology.replica
    lost = found.lost_replicas()
    # An elastic checkpoint is of one replica, and any number go on from it.
    before = (saved["dp_mode"], saved.get("elastic", False), found.manifest["replicas"])
    same_replicas = before == (config.replicas.dp_mode, config.elastic.elastic, config.company.data_group_size)
    same_mode = (
        found.compressed and saved["dp_mode"] == config.replicas.dp_mode and update >= mode.context.exact_updates
    )
    carries_on = same_mode and (same_replicas or found.emergency)
    if found.emergency:
        replica = 0  # Every replica goes on from the one that was saved.
    if lost:
        log.warning(
            "The own state of replica %s is gone. It restarts from the shared model.", ", ".join(map(str, lost))
        )
    if found.compressed and not carries_on:
        log.info("What each replica still owed is folded into the model.")
    # Where a replica has no state of its own, it takes another's. Replicas that step together must take the same.
    donor = replica if carries_on and replica not in lost else next(iter(found.whole_replicas()), None)
    state = found.state if donor is None else found.parts[found.ranks_of(donor)[0]].manifest["state"]
    keeps_moments = _state_of(saved) == _state_of(config.public_values())
    keeps_moments = keeps_moments and (donor is not None or not found.compressed)
    if not keeps_moments:
        log.warning("The checkpoint has no state for this optimizer, so that starts from zero.")

    mode.prepare_resume(state["mode"] if carries_on else None)
    reader = Reader(found)
    for shard in constants:
        reader.want(shard, partly=True)
    for shard in mode.tensor_shards():
        if shard.kind == WEIGHTS:
            if carries_on:
                reader.want(shard)
            else:
                reader.want_model(shard)
        elif shard.kind == OUTER_MOMENTUM:
            reader.want(shard, partly=True)
        elif shard.kind in (RESIDUAL, MODE_STATE):
            if replica not in lost and saved["dp_mode"] == config.replicas.dp_mode:
                reader.want(shard._replace(replica=replica), partly=True)
        elif shard.kind in (LOCAL, SNAPSHOT):
            reader.want(
                shard._replace(kind=WEIGHTS, replica=None) if replica in lost else shard._replace(replica=replica)
            )
        elif shard.kind == ERROR:
            reader.want(shard, partly=bool(lost) or found.emergency)
        elif keeps_moments:
            reader.want(shard._replace(replica=donor if found.compressed else None))
    reader.read()
    mode.updater.restore(state["updater"] | ({} if keeps_moments else {"steps_taken": 0}))
    if same_mode and not carries_on:
        _carry_outer_state_over(found, mode, update)


def _carry_outer_state_over(found: Checkpoint, mode: Mode, update: int) -> None:
    """For another number of replicas: keep the outer momentum, and give each replica the mean of the residuals."""
    mode.resume(update)
    reader = Reader(found)
    replicas = found.whole_replicas()
    for shard in mode.tensor_shards():
        if shard.kind == OUTER_MOMENTUM:
            reader.want(shard, partly=True)
        elif shard.kind == RESIDUAL:
            for replica in replicas:
                reader.want(shard._replace(replica=replica), 1 / len(replicas), partly=True)
    reader.read("outer state")
