"""Checks that a rank makes before it posts anything, so that a rank that does not belong disturbs nobody."""

import time

from highball.comm.control.liveness import Probe, probe
from highball.comm.control.topology import Topology
from highball.comm.membership.messages import Role, Status
from highball.comm.membership.status_store import StatusStore
from highball.common.errors import UsageError

_OBSERVATION_SECONDS = 1.2  # Three heartbeats.


def check_admissible(store: StatusStore, topology: Topology) -> None:
    """Raise UsageError if the live job at this store has another version, another layout, or this rank already."""
    _refuse_other_version(store)
    _refuse_other_layout(store, topology)
    # A frozen process gives up its rank: if it wakes, it finds that taken, and ends.
    if twin := _live_statuses(store, [topology.rank]).get(topology.rank):
        raise UsageError(
            f"The job on {store.where} already has a rank {topology.rank}, on {twin.listener[0]}. "
            "Give each process its own --rank, and each job its own --job-id or port."
        )


def _refuse_other_version(store: StatusStore) -> None:
    before = store.incompatible_ranks()
    if not before:
        return
    time.sleep(_OBSERVATION_SECONDS)
    for rank, (status, versions) in store.incompatible_ranks().items():
        if rank in before and before[rank][0] != status:
            raise UsageError(f"Rank {rank} on {store.where} runs {versions}. Install the same version everywhere.")


def _refuse_other_layout(store: StatusStore, topology: Topology) -> None:
    """Its ranks would be read as belonging to other replicas than they do, and would all count as gone."""
    quorum = store.read_quorum()
    shape = (topology.replicas, topology.replica_size)
    if quorum is None or quorum.shape == shape:
        return
    if any(quorum.has(rank, status.process_id) for rank, status in _live_statuses(store, list(quorum.ranks)).items()):
        raise UsageError(
            f"The job on {store.where} has {quorum.shape[0]} × {quorum.shape[1]} ranks, but rank {topology.rank} "
            f"expects {shape[0]} × {shape[1]}. Give it that job's --data-group-size, --pipeline-group-size and "
            "--tensor-group-size, or its own --job-id."
        )


def _live_statuses(store: StatusStore, ranks: list[int]) -> dict[int, Status]:
    """The statuses of those of these ranks that post again within a few heartbeats."""
    before = {}
    for rank in ranks:
        status = store.read_status(rank)
        if status and status.role not in (Role.LEFT, Role.FINISHED):
            before[rank] = status
    outcomes = probe({rank: status.listener for rank, status in before.items()}, 1)
    before = {rank: status for rank, status in before.items() if outcomes[rank] is not Probe.REFUSED}
    if before:
        time.sleep(_OBSERVATION_SECONDS)
    return {rank: status for rank, status in before.items() if store.read_status(rank) != status}
