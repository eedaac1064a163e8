"""The slices of a stage each hold the whole activation, so they must draw the same dropout from one seed."""

import logging

import torch
import torch.nn.functional as F

from highball.comm.control.rendezvous import Rendezvous
from highball.comm.transport.streams import generator_of
from highball.common.digests import checksum
from highball.common.errors import UsageError
from highball.common.logs import ANY_RANK
from highball.training.hardware import Hardware
from highball.training.model import compiling
from highball.training.run import Run

log = logging.getLogger(__name__)


def keep_dropout_alike(run: Run, rendezvous: Rendezvous, hardware: Hardware, compiled: bool) -> None:
    """Compiled and eager code draw different masks, and so may unlike devices."""
    config, tensor_size = run.config, run.model.tensor_parallel
    sequences = min(config.batch.micro_batch_size, config.batch.batch_size)
    shape = (sequences, config.data.seq_length, *run.model.stage.boundary_shape)
    own = [compiled, _masks(shape, hardware) if tensor_size.has_dropout else None]
    first = rendezvous.rank - tensor_size.number
    all_compiled, masks = zip(*rendezvous.gather("slices", own)[first : first + tensor_size.tensor_size], strict=True)
    ranks = run.groups.tensor.ranks
    if len(set(masks)) > 1:
        raise UsageError(
            f"Ranks {ranks[0]} to {ranks[-1]} are the slices of one stage, but their devices draw different dropout "
            "from one seed. Put them on devices of one kind, set the model's dropout to 0 in its config.json, or leave "
            "out --tensor-group-size."
        )
    if compiled and not all(all_compiled):
        compiling.run_eagerly(run.model.stage)
        log.warning(
            "Rank %d, another slice of this stage, does not compile its blocks, so they run eagerly here too.",
            ranks[all_compiled.index(False)],
            extra=ANY_RANK,
        )


def _masks(shape: tuple[int, ...], hardware: Hardware) -> str:
    """At the activation's own size and types, since a GPU shares out the draws among its threads by both."""
    generator_of(hardware.device).manual_seed(0)
    ones = (torch.ones(shape, dtype=dtype, device=hardware.device) for dtype in (torch.float32, hardware.dtype))
    return checksum(torch.stack([F.dropout(tensor, 0.5).bool().cpu() for tensor in ones]).numpy().data)
