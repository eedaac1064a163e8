"""Makes sure that all ranks of a new run begin with the same weights."""

from highball.comm.control.rendezvous import Rendezvous
from highball.comm.transport.groups import Groups
from highball.common.errors import UsageError
from highball.training.model.part import ModelPart


def agreed_origin(
    model: ModelPart, own: dict[str, str], is_random: bool, rendezvous: Rendezvous, groups: Groups
) -> dict[str, str]:
    """Return the digest of each of the whole model's weights, given those of this rank's. All ranks call this together.

    A family may draw its random weights by an inexact operation. If those differ, the ranks take the first one's, and
    the run keeps no digests.
    """
    origin: dict[str, tuple[int, str]] = {}
    for rank, digests in enumerate(rendezvous.gather("origin", own)):
        for name, digest in digests.items():
            first, expected = origin.setdefault(name, (rank, digest))
            if digest == expected:
                continue
            if not is_random:
                raise UsageError(
                    f"The ranks have different weights under --model-name: {name} has the digest {expected} "
                    f"on rank {first}, but {digest} on rank {rank}."
                )
            _take_first_ranks_weights(model, groups)
            return {}
    return {name: digest for name, (_, digest) in origin.items()}


def _take_first_ranks_weights(model: ModelPart, groups: Groups) -> None:
    for chunk in model.weights.chunks:
        if not chunk.tensor_sharded:
            groups.tensor.broadcast_from_first(chunk.master)
        if not model.weights.sharding.level:
            groups.data.broadcast_from_first(chunk.master)
