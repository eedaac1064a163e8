"""Brings a host's folder of an earlier version to the current one, so that all other code reads one format.

In version 1, an entry's payload was the compressed mean of the contributions, and whoever read it took the outer step.
Tokens counted once for each fragment that they reached, and a site's own data had no sequence numbers.
"""

import json
import logging
import zlib
from collections.abc import Mapping
from functools import partial
from typing import IO, Any

from torch import Tensor

from highball.comm.rpc import sites_pb2 as pb
from highball.data.data import Data
from highball.data_parallel.outer.diloco import MOMENTUM, DiLoCo
from highball.data_parallel.outer.vectors import CompressedVector, Vector
from highball.optimizer.stateful import WEIGHTS
from highball.sites.config import HostConfig
from highball.sites.host.contributions import Part
from highball.sites.host.folder import VERSION, HostFolder, read_record, with_trailer
from highball.sites.host.global_model import GlobalModel, read_part
from highball.sites.host.ledger import Ledger, used_shares
from highball.sites.host.restore import Restored, Restorer
from highball.sites.host.sync_log import set_damage_aside, write_snapshot
from highball.sites.host.working_tensors import WorkingTensors
from highball.sites.layout import Layout
from highball.sites.ranges import RangeSet
from highball.sites.tensor_files import bytes_of
from highball.training.checkpoints.migrations import (
    NEW_OUTER_STEP,
    REPACKED,
    add_epochs_done,
    fill_in_history,
    has_first_packing,
    keep_linear_adapters,
    spell_out_data_rules,
    spell_out_sync_defaults,
)
from highball.training.config.run_config import Config

log = logging.getLogger(__name__)

_TOKENS = "the tokens of --task-name"


def migrate(
    folder: HostFolder, layout: Layout, seq_length: int, tensors: WorkingTensors, identity: dict[str, Any]
) -> None:
    """Replace an old log by one snapshot. Until the last write, the folder is a valid one of its old version.

    `identity` is that of the run as it starts now. Its tokens are stored if their packing has changed.
    """
    if folder.version == VERSION:
        return
    model = _Version1Model(folder, layout, tensors)
    restored = Restorer(folder, layout, model, partial(_Version1Ledger, seq_length=seq_length)).restore()
    set_damage_aside(folder, restored)
    base = restored.base
    state = _ledger_of(restored)
    position = json.loads(base.data_position)
    history = json.loads(read_record(folder.run, pb.StoredRun).history)
    if has_first_packing(history):
        add_epochs_done(position, history, seq_length)
        log.info(REPACKED)
    stored_tensors = model.store()
    if any(_outer_step_of(turn).HasField("momentum_weight") for turn in restored.ledger.turns.values()):
        stored_tensors = [tensor for tensor in stored_tensors if tensor.kind != MOMENTUM]
        log.info(NEW_OUTER_STEP)
    write_snapshot(folder, stored_tensors, state, (base.data_sequence, position))
    for entries in folder.numbers_in("snapshots")[:-1]:
        folder.snapshot(entries).unlink()
    for number in folder.numbers_in("log"):
        folder.entry(number).unlink()
    (folder.root / "step").unlink(missing_ok=True)
    stored = read_run(folder)
    stored.identity = json.dumps({_TOKENS: identity[_TOKENS]} | json.loads(stored.identity))
    folder.write(folder.run, with_trailer(stored))
    folder.write_version()
    log.info("%s now has format version %d.", folder.root, VERSION)


def read_run(folder: HostFolder) -> pb.StoredRun:
    """Return the folder's record of its run in the current form. Start-up needs it before it can call `migrate`."""
    stored = read_record(folder.run, pb.StoredRun)
    if folder.version == VERSION:
        return stored
    history = json.loads(stored.history)
    identity = json.loads(stored.identity)
    if has_first_packing(history):
        del identity[_TOKENS]
    spell_out_data_rules(history)
    spell_out_sync_defaults(history)
    fill_in_history(history)
    keep_linear_adapters(identity)
    stored.history = json.dumps(history)
    stored.identity = json.dumps(identity)
    return stored


def with_length_of_version_1(config: Config, host: HostConfig, data: Data, stored: pb.StoredRun) -> Config:
    """Version 1 stored only the steps. If they are the default ones, the run was meant to be one epoch."""
    per_step = config.sequences_per_update * host.min_sites * config.data.seq_length
    default_steps = data.tokens_per_epoch and max(1, data.tokens_per_epoch // per_step)
    is_default = stored.total_steps == default_steps and not host.lockstep
    return config if is_default else config.replace(total_steps=stored.total_steps or None)


def _ledger_of(restored: Restored) -> pb.LedgerState:
    """Version 1 could move past sequences that it had lost, and they can no longer be read."""
    state = restored.ledger.state()
    unreadable = RangeSet.of(0, restored.base.data_sequence)
    for record in state.fragments:
        record.covered[:] = (RangeSet(list(record.covered)) | unreadable).edges
    return state


class _Version1Model(GlobalModel):
    def _redo(self, sync: pb.Sync, part: Part, payload: IO[bytes]) -> int:
        segment = part.span.segment
        mean = CompressedVector(self._layout.codec(sync.turn), [(part.span, read_part(part, payload))])
        weights = self.tensors.read(WEIGHTS, segment)
        state = self._read_state(sync, segment)
        if self._layout.outer is DiLoCo:
            _take_tuned_step(sync, mean, weights, state)
        else:
            self._layout.outer.outer_step(self._outer_step(sync, mean), {segment: weights}, state)
        self._write_state({WEIGHTS: {segment: weights}, **state}, segment)
        return zlib.crc32(bytes_of(weights))


def _outer_step_of(turn: pb.Turn) -> pb.Version1OuterStep:
    return pb.Version1OuterStep.FromString(turn.settings.SerializeToString())


def _take_tuned_step(sync: pb.Sync, mean: CompressedVector, weights: Tensor, state: Mapping[str, Vector]) -> None:
    """Take the outer step of release 0.3 for one segment, bit for bit: m = μm + ŝ, and θ = θ + η(ŝ + w(1 − μ)m).

    Without a weight w it is Nesterov's step. The embeddings and the head may have a scale for η.
    """
    ((span, payload),) = mean.payloads
    step = _outer_step_of(sync.turn)
    rate = sync.lr
    if span.segment.name.startswith("embeddings") and step.HasField("embedding_scale"):
        rate *= step.embedding_scale
    elif span.segment.name.startswith("head") and step.HasField("head_scale"):
        rate *= step.head_scale
    mean.codec.add_decoded(span, payload, rate, weights)
    if not sync.momentum:
        return
    momentum = state[MOMENTUM][span.segment].mul_(sync.momentum)
    mean.add_to(state[MOMENTUM])
    factor = step.momentum_weight * (1 - sync.momentum) if step.HasField("momentum_weight") else sync.momentum
    weights.add_(momentum * (rate * factor))


class _Version1Ledger(Ledger):
    def __init__(self, state: pb.LedgerState, seq_length: int) -> None:
        """Sequences that only some fragments have are counted when they are committed, so they are taken back here.

        Who brought them is not known, so the sites with the most tokens give them up.
        """
        super().__init__(state, seq_length)
        excess = sum((covered - self.committed).size for covered in self.covered) * seq_length
        for name, tokens in self._fragment_tokens.most_common():
            self._fragment_tokens[name] -= min(tokens, excess)
            excess -= min(tokens, excess)

    def apply(self, entry: pb.Entry) -> None:
        super().apply(entry)
        for share in used_shares(entry):
            if share.own_data:
                self._fragment_tokens[share.name] += share.contribution.tokens
