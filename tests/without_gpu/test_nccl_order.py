"""The real NCCL backends, executor and modes, over a stand-in for NCCL that blocks."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from highball.comm.group import Group
from highball.comm.nccl import CupyNccl
from highball.comm.topology import Groups, build_group, prove
from highball.data_parallel.config import CompressionConfig
from highball.data_parallel.factory import MODES, create_mode
from highball.data_parallel.mode import Context
from highball.errors import PeerError
from highball.optimizer.config import OptimizerConfig, PrecisionConfig
from highball.optimizer.loss_scale import LossScale
from highball.pipeline_parallel.executor import Objective
from highball.pipeline_parallel.schedules import SCHEDULES
from tests.support.local import executor_for, load_part, micro_batches
from tests.support.ranks import on_ranks
from tests.without_gpu import nccl_stand_in

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nccl=nccl_stand_in))
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", nccl_stand_in.ProcessGroupNCCL, raising=False)


def train(models, backend, schedule, mode_name, stages, replicas, micro_batch_count):
    parts = [load_part(models(), stages, rank % stages) for rank in range(stages * replicas)]

    def rank_of(rendezvous):
        replica, stage = divmod(rendezvous.rank, stages)
        pipeline = range(replica * stages, (replica + 1) * stages)
        ends = [rendezvous.rank] if 0 < stage < stages - 1 else [pipeline[0], pipeline[-1]]
        members = {"pipeline": pipeline, "data": range(stage, stages * replicas, stages), "tied": ends}
        groups = Groups(*(build_group(rendezvous, name, ranks, backend) for name, ranks in members.items()))
        for name, group in (("pipeline", groups.pipeline), ("data", groups.data)):
            prove(group, CPU, as_chain=name == "pipeline")
        part = parts[rendezvous.rank]
        executor = executor_for(part, groups.pipeline, SCHEDULES[schedule])
        scale = LossScale(PrecisionConfig(), enabled=False)
        mode = create_mode(
            mode_name, Context(part.weights, groups, scale, OptimizerConfig(lr=1e-2), CompressionConfig(), 9, 1, 1, 0)
        )
        losses = []
        for update in range(4):
            batch = micro_batches(micro_batch_count + replica)[replica:]
            loss = executor.train([batch, batch], Objective(1e-2, 1, 1), mode.gradient_ready)
            losses.append(mode.finish_update(update, loss, 100).step.loss)
        mode.finish()
        losses.append(float(executor.evaluate(batch)))
        mode.close()
        return losses

    return on_ranks(stages * replicas, rank_of)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("stages", "replicas", "micro_batch_count"), [(2, 2, 3), (3, 2, 1), (3, 1, 4)])
def test_no_schedule_or_mode_deadlocks_and_the_results_are_gloos(
    models, schedule, mode, stages, replicas, micro_batch_count
):
    job = (schedule, mode, stages, replicas, micro_batch_count)
    assert train(models, "cupy_nccl", *job) == train(models, "nccl", *job) == train(models, "gloo", *job)


@pytest.mark.parametrize("identity", [bytes, lambda raw: tuple(memoryview(raw).cast("b"))], ids=["CuPy 14", "CuPy 13"])
def test_the_id_passes_through_the_store(monkeypatch, identity):
    monkeypatch.setattr(nccl_stand_in, "get_unique_id", lambda: identity(os.urandom(128)))
    on_ranks(3, lambda rendezvous: prove(build_group(rendezvous, "data", range(3), "cupy_nccl"), CPU, as_chain=True))


def test_the_stand_in_does_deadlock_when_both_sides_send_first(monkeypatch):
    monkeypatch.setattr(nccl_stand_in, "DEADLOCK_SECONDS", 2)
    monkeypatch.setattr(CupyNccl, "_watch", lambda self: None)

    def body(rendezvous):
        group = build_group(rendezvous, "data", range(2), "cupy_nccl")
        with pytest.raises(PeerError, match="deadlock"):
            group.send(torch.ones(1), 1 - group.index)

    on_ranks(2, body)


def test_an_operation_past_its_deadline_names_the_peer_and_ends_the_process(monkeypatch, caplog):
    ended = threading.Event()
    monkeypatch.setattr(os, "_exit", lambda status: ended.set() or threading.Event().wait())
    monkeypatch.setattr(nccl_stand_in, "DEADLOCK_SECONDS", 1)
    group = Group("pipeline", [4, 5], 4, None)
    group.transport = CupyNccl(torch.distributed.HashStore(), group, 0.2, CPU)
    with pytest.raises(PeerError):
        group.send(torch.ones(1), 1)
    assert ended.wait(5) and "rank 5 in the pipeline group: NCCL timed out" in caplog.text
