"""Settling --link-mbit among the ranks, once for a run: the choice is kept in its checkpoints."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import torch

from highball.comm.control.rendezvous import Rendezvous
from highball.common.settings import as_flags
from highball.data_parallel.outer.link import Link, choose, measure_link
from highball.pipeline_parallel.executor import MicroBatch
from highball.training.run import Run

log = logging.getLogger(__name__)


def settle_link(run: Run, rendezvous: Rendezvous, batches: Sequence[Sequence[MicroBatch]]) -> str:
    """Choose the compression, unless the run has done so before. Returns what to tell the user."""
    if (chosen := run.history.chosen_for_link(run.config)) is not None:
        return kept_choice(chosen)
    chosen, explanation = _choose(run, rendezvous, batches)
    run.history.link = {"asked": run.config.link_question, "chosen": chosen}
    run.take_link_choice()
    return explanation


def kept_choice(chosen: dict[str, Any]) -> str:
    return f"The compression stays as --link-mbit chose it: {as_flags(chosen)}."


def _choose(run: Run, rendezvous: Rendezvous, batches: Sequence[Sequence[MicroBatch]]) -> tuple[dict[str, Any], str]:
    config, replicas = run.config, run.config.layout.data_group_size
    link = Link(config.replicas.mbit) if config.replicas.mbit else measure_link(run.groups.data, run.executor.device)
    passes = len(batches) * (len(batches[0]) + config.layout.pipeline_group_size - 1)
    own = [link, passes * _pass_seconds(run, batches[0][0]), [chunk.length for chunk in run.model.weights.chunks]]
    links, steps, lengths = zip(*rendezvous.gather("link", own), strict=True)
    link, step = Link(*min(links)), max(steps)
    choice = choose(config.replicas.dp_mode, config.sync_flags, max(lengths, key=sum), replicas, link, step)
    explanation = (
        f"At {link.mbit:.3g} Mbit/s and {step:.2g} s an update, the compression is {as_flags(choice.settings)}: "
        f"a sync takes {choice.sync_seconds:.2g} s behind {choice.window_seconds:.2g} s of compute."
    )
    if not choice.hides:
        log.warning("No compression hides this sync. Raise --batch-size or --sync-steps, or try --dp-mode diloco.")
    return choice.settings, explanation


def _pass_seconds(run: Run, micro_batch: MicroBatch) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        run.executor.rehearse(micro_batch)
        if run.executor.device.type == "cuda":
            torch.cuda.synchronize(run.executor.device)
        times.append(time.perf_counter() - started)
    return min(times)
