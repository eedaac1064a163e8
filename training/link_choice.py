"""Settling --link-mbit among the ranks, once for a run: the choice is kept in its checkpoints."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import torch

from highball.comm.rendezvous import Rendezvous
from highball.data_parallel.link import Link, choose, measure_link
from highball.pipeline_parallel.executor import MicroBatch
from highball.settings import as_flags
from highball.training.run import Run

log = logging.getLogger(__name__)


def settle_link(run: Run, rendezvous: Rendezvous, batches: Sequence[Sequence[MicroBatch]]) -> None:
    if (chosen := run.lineage.chosen_for_link(run.config)) is not None:
        log.info("The compression stays as --link-mbit chose it: %s.", as_flags(chosen))
        return
    run.lineage.link = {"asked": run.config.link_question, "chosen": _choose(run, rendezvous, batches)}
    run.take_link_choice()


def _choose(run: Run, rendezvous: Rendezvous, batches: Sequence[Sequence[MicroBatch]]) -> dict[str, Any]:
    config, replicas = run.config, run.config.layout.data_group_size
    link = Link(config.replicas.mbit) if config.replicas.mbit else measure_link(run.groups.data, run.executor.device)
    passes = len(batches) * (len(batches[0]) + config.layout.pipeline_group_size - 1)
    own = [link, passes * _pass_seconds(run, batches[0][0]), [chunk.length for chunk in run.model.weights.chunks]]
    links, steps, lengths = zip(*rendezvous.gather("link", own), strict=True)
    link, step = Link(*min(links)), max(steps)
    choice = choose(config.replicas.dp_mode, config.sync_flags, max(lengths, key=sum), replicas, link, step)
    log.info(
        "At %.3g Mbit/s and %.2g s an update, the compression is %s: a sync takes %.2g s behind %.2g s of compute.",
        *(link.mbit, step, as_flags(choice.settings), choice.sync_seconds, choice.window_seconds),
    )
    if not choice.hides:
        log.warning("No compression hides this sync. Raise --batch-size or --sync-steps, or try --dp-mode diloco.")
    return choice.settings


def _pass_seconds(run: Run, micro_batch: MicroBatch) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        run.executor.rehearse(micro_batch)
        if run.executor.device.type == "cuda":
            torch.cuda.synchronize(run.executor.device)
        times.append(time.perf_counter() - started)
    return min(times)
