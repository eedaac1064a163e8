"""Putting a checkpoint's state into a DP mode, whatever layout and mode it was saved from."""

import logging
from typing import Any

from highball.data_parallel.custom import MODE_STATE
from highball.data_parallel.mode import ERROR, LOCAL, OUTER_MOMENTUM, RESIDUAL, SNAPSHOT, WEIGHTS, Mode
from highball.optimizer.chunks import Piece
from highball.training.checkpoint.reader import Reader
from highball.training.checkpoint.search import Found
from highball.training.config import Config

log = logging.getLogger(__name__)


def _state_of(settings: dict[str, Any]) -> object:
    """What the optimizer's state depends on. 8-bit moments share their scales with their neighbours in a slice."""
    kinds = {"muon": "muon", "8bit-adam": ("8 bits", settings.get("tensor_group_size", 1))}
    return kinds.get(settings["optimizer"], "adam")


def restore_mode(found: Found, config: Config, mode: Mode, update: int, constants: list[Piece]) -> None:
    saved = found.state["settings"]
    replica = config.company.replica
    lost = found.lost_replicas()
    # An elastic checkpoint is of one replica, and any number go on from it.
    before = (saved["dp_mode"], saved.get("elastic", False), found.manifest["replicas"])
    same_replicas = before == (config.replicas.dp_mode, config.elastic.elastic, config.company.data_group_size)
    carries_on = found.compressed and same_replicas and update >= mode.context.exact_updates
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
    for piece in constants:
        reader.want(piece, partly=True)
    for piece in mode.pieces():
        if piece.kind == WEIGHTS:
            if carries_on:
                reader.want(piece)
            else:
                reader.want_model(piece)
        elif piece.kind == OUTER_MOMENTUM:
            reader.want(piece, partly=True)
        elif piece.kind in (RESIDUAL, MODE_STATE):
            if replica not in lost and saved["dp_mode"] == config.replicas.dp_mode:
                reader.want(piece, partly=True)
        elif piece.kind in (LOCAL, SNAPSHOT):
            reader.want(piece._replace(kind=WEIGHTS, replica=None) if replica in lost else piece)
        elif piece.kind == ERROR:
            reader.want(piece, partly=bool(lost))
        elif keeps_moments:
            reader.want(piece._replace(replica=donor if found.compressed else None))
    reader.read()
    mode.updater.restore(state["updater"] | ({} if keeps_moments else {"steps_taken": 0}))
