"""Saying, before a long load, that a rank is likely to run out of memory."""

import logging
import os

from transformers import PreTrainedConfig

from highball.common.errors import first_line
from highball.common.logs import ANY_RANK
from highball.common.text import byte_size
from highball.training.config.run_config import Config
from highball.training.hardware import Hardware, device_budget
from highball.training.plan.estimate import memory_of
from highball.training.plan.model_sizes import ModelSizes

log = logging.getLogger(__name__)

_SURELY_FITS = 1e7  # Parameters, on a host without a budget.


def warn_unless_it_fits(architecture: PreTrainedConfig, parameters: int, config: Config, hardware: Hardware) -> None:
    memory = config.memory
    on_gpu = hardware.device.type == "cuda"
    if parameters < _SURELY_FITS and not (on_gpu or memory.device_memory or memory.cpu_memory_limit):
        return
    try:
        device, host = memory_of(ModelSizes(architecture, config, hardware.dtype, on_gpu), config)
    except Exception as error:  # Any architecture's own code runs here, and training does not need the estimate.
        log.warning("The memory that this model needs cannot be estimated: %s", first_line(error))
        return
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / hardware.ranks_on_host
    budgets = (
        ("its device (--device-memory)", device, device_budget(memory, hardware)),
        ("the host (--cpu-memory-limit)", host, memory.host_bytes / hardware.ranks_on_host),
        ("the host", host if on_gpu else host + device, installed),
    )
    for where, kinds, budget in budgets:
        if kinds.total() > budget:
            log.warning(
                "This run may not fit: the rank needs about %s on %s, and has %s (%s). `highball plan` finds a layout.",
                byte_size(kinds.total()),
                where,
                byte_size(budget),
                ", ".join(f"{kind} {byte_size(size)}" for kind, size in kinds.most_common(3)),
                extra=ANY_RANK,
            )
