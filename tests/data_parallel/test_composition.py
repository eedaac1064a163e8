"""The parts of a mode can be combined freely, and a new outer sync needs only one file and one line."""

from functools import partial

import pytest
import torch

from highball.comm.membership.transactions import Transactions
from highball.comm.transport.group import Group
from highball.comm.transport.groups import Groups, build_group
from highball.comm.transport.streams import CPU
from highball.data_parallel.data_parallel import DataParallel, LocalUpdates
from highball.data_parallel.factory import MODES, create_gradient_sync
from highball.data_parallel.outer.diloco import DiLoCo
from highball.data_parallel.outer.outer_sync import StateKind
from highball.data_parallel.outer.peer_aggregator import PeerAggregator
from highball.data_parallel.outer.settings import SyncSettings
from highball.optimizer.config import OptimizerConfig, PrecisionConfig
from highball.optimizer.loss_scale import LossScale
from highball.optimizer.sharding import Sharding
from highball.optimizer.stateful import LOCAL, WEIGHTS
from highball.optimizer.step import OptimizerStep
from highball.pipeline_parallel.executor import Executor
from highball.pipeline_parallel.objective import LossWeights
from highball.pipeline_parallel.schedules import gpipe
from highball.training.hardware import Hardware
from tests.support import toy_modes
from tests.support.jobs import layout, stored_tensors
from tests.support.local import load_part, micro_batches
from tests.support.ranks import on_ranks

WORKERS = 2
UPDATES = 9


def diloco_between_workers(folder, shards, zero_level):
    """Each worker is `shards` ranks under ZeRO. Returns each worker's local and global weights, by parameter."""
    settings = MODES["diloco"].sync_settings(quant_bits=32, sync_steps=4, sync_fragments=2, sync_delay=1)
    parts = [
        load_part(folder, sharding=Sharding(zero_level, shards, rank % shards)) for rank in range(WORKERS * shards)
    ]

    def rank_of(rendezvous):
        worker, shard = divmod(rendezvous.rank, shards)
        within = build_group(rendezvous, "data", range(worker * shards, (worker + 1) * shards))
        between = Transactions(build_group(rendezvous, "workers", range(shard, WORKERS * shards, shards)))
        groups = Groups(Group.alone("pipeline"), within, Group.alone("tied"))
        part = parts[rendezvous.rank]
        part.start(Hardware(CPU, "fp32"))
        no_scale = LossScale(PrecisionConfig(), False)
        optimizer = OptimizerStep(OptimizerConfig(lr=1e-2, adam_eps=1e-2), 20, no_scale, groups, part.weights.chunks)
        inner = create_gradient_sync(MODES["allreduce"], part.weights, optimizer, groups, Transactions(within))
        local = LocalUpdates(DiLoCo, settings, PeerAggregator(between, settings, 0, CPU, 1e-2), inner)
        data_parallel = DataParallel(part.weights, optimizer, inner, between, local, worker)
        executor = Executor(part.stage, part.weights, groups, gpipe, torch.float32)
        data_parallel.prepare(0)
        everyones = micro_batches(UPDATES * WORKERS * 2)
        for update in range(UPDATES):
            first = 2 * (update * WORKERS + worker)
            data_parallel.begin_update()
            (loss,) = executor.train(
                [everyones[first : first + 2][shard::shards]], LossWeights(1 / 60, 1), inner.gradient_ready
            )
            data_parallel.finish_update(update, loss, 60)
        data_parallel.close()
        return data_parallel.tensor_shards()

    by_rank = on_ranks(WORKERS * shards, rank_of)
    ranges = {}
    for rank, tensor_shards in enumerate(by_rank):
        for piece in (piece for piece in tensor_shards if piece.kind in (LOCAL, WEIGHTS)):
            ranges.setdefault((rank // shards, piece.kind, piece.name), {})[piece.start] = piece.tensor
    return {key: torch.cat([pieces[start] for start in sorted(pieces)]) for key, pieces in ranges.items()}


def test_diloco_between_zero_sharded_workers_matches_unsharded_workers(models):
    unsharded = diloco_between_workers(models(), shards=1, zero_level=0)
    name = "transformer.h.0.mlp.c_fc.weight"
    assert torch.equal(unsharded[0, WEIGHTS, name], unsharded[1, WEIGHTS, name])
    assert (unsharded[0, LOCAL, name] - unsharded[1, LOCAL, name]).abs().max() > 1e-4, "The workers must differ."
    for zero_level in (1, 2, 3):
        torch.testing.assert_close(diloco_between_workers(models(), 2, zero_level), unsharded, rtol=0, atol=2e-6)


def test_a_new_outer_sync_trains_and_resumes_with_its_own_state(job):
    flags = [*layout(1, 2, "averaged"), "--total-scheduler-steps", 8]
    add_mode = partial(toy_modes.add_outer_mode, "averaged")
    whole = job.variant("whole")
    whole.run(*flags, "--total-steps", 8, fault=add_mode).ok()
    job.run(*flags, "--total-steps", 5, fault=add_mode).ok()
    job.run(*flags, "--total-steps", 8, fault=add_mode).ok()
    stored = stored_tensors(job.saved()[8])
    assert any(kind == "running_mean" and tensor.any() for (_, kind, _), tensor in stored.items())
    torch.testing.assert_close(stored, stored_tensors(whole.saved()[8]), rtol=0, atol=0)


def test_state_that_a_checkpoint_would_mistake_for_the_optimizers_is_refused():
    class Clashing(toy_modes.Averaged):
        @classmethod
        def state_kinds(cls, settings):
            return [StateKind("exp_avg", is_global=True)]

    with pytest.raises(ValueError, match="exp_avg"):
        Clashing(SyncSettings(), {})
