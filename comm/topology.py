"""Building the groups that a rank belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from highball.comm.config import LayoutConfig, NetworkConfig
from highball.comm.group import Group, link_error
from highball.comm.rendezvous import Rendezvous
from highball.errors import UsageError


@dataclass
class Groups:
    pipeline: Group  # The stages of this replica.
    data: Group  # This stage in every replica.
    tied: Group  # The first and last stage of this replica, if this rank is one and they share weights.

    @property
    def bytes_between_stages(self) -> int:
        return self.pipeline.bytes_sent + self.tied.bytes_sent


def build_group(
    rendezvous: Rendezvous, name: str, ranks: Sequence[int], backend: str = "gloo", device: torch.device | None = None
) -> Group:
    if len(ranks) == 1:
        return Group.alone(name, rendezvous.rank)
    store = rendezvous.store.for_group(f"group/{name}/{ranks[0]}")
    index, timeout = ranks.index(rendezvous.rank), timedelta(seconds=rendezvous.timeout)
    options: Any
    try:
        if backend == "nccl":
            assert device is not None
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            return Group(name, ranks, rendezvous.rank, dist.ProcessGroupNCCL(store, index, len(ranks), options), device)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = timeout
        options._devices = [gloo.create_device(hostname=rendezvous.address)]
        return Group(name, ranks, rendezvous.rank, gloo(store, index, len(ranks), options), torch.device("cpu"))
    except RuntimeError as error:
        raise link_error(name, [rank for rank in ranks if rank != rendezvous.rank], error) from None


def choose_backend(flag: str, requested: str | None, gpus: Sequence[str | None]) -> str:
    """`gpus` identifies each member's card, with None for a CPU. NCCL needs a separate card for each."""
    separate_cards = None not in gpus and len(set(gpus)) == len(gpus)
    if requested == "nccl" and not separate_cards:
        found = "some run on a CPU" if None in gpus else "some share a GPU"
        raise UsageError(f"{flag} nccl needs a GPU for each rank of the group, but {found}. Use {flag} gloo.")
    return requested or ("nccl" if separate_cards and dist.is_nccl_available() else "gloo")


def build_groups(
    rendezvous: Rendezvous, layout: LayoutConfig, network: NetworkConfig, device: torch.device, tied: bool
) -> Groups:
    gpus = rendezvous.gather(
        "gpus", str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    )

    def build(name: str, ranks: Sequence[int], flag: str, requested: str | None) -> Group:
        backend = choose_backend(flag, requested, [gpus[rank] for rank in ranks])
        return build_group(rendezvous, name, ranks, backend, device)

    stages = layout.pipeline_group_size
    pipeline = range(layout.replica * stages, (layout.replica + 1) * stages)
    ends = sorted({pipeline[0], pipeline[-1]})
    sharing = ends if tied and rendezvous.rank in ends else [rendezvous.rank]
    return Groups(
        pipeline=build("pipeline", pipeline, "--dist-backend", network.dist_backend),
        data=build("data", range(layout.stage, layout.ranks, stages), "--dp-backend", network.dp_backend),
        tied=build("tied-weights", sharing, "--dist-backend", network.dist_backend),
    )
