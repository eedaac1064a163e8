"""What a run says about itself before it trains."""

import logging

from highball.common.text import byte_size, counted, named_ranks
from highball.data.packing import Packed
from highball.training.hardware import Hardware
from highball.training.run import Run

log = logging.getLogger(__name__)


def announce(run: Run, hardware: Hardware, first_batch: Packed) -> None:
    config, summary, progress = run.config, run.model.summary, run.progress
    stages, replicas = config.layout.pipeline_group_size, config.layout.data_group_size
    trainable = f", {summary.trainable:,} of them trained" if summary.trainable < summary.parameters else ""
    log.info("%s: %s%s.", type(run.model.stage.model).__name__, counted(summary.parameters, "parameter"), trainable)
    cut = f" ({'+'.join(map(str, summary.cut))} layers)" if stages > 1 else ""
    agreement = f" under {config.replicas.dp_mode}" if replicas > 1 else ""
    layout = f"{counted(stages, 'stage')}{cut} × {counted(replicas, 'replica')}{agreement}"
    if config.layout.tensor_group_size > 1:
        layout = f"{config.layout.tensor_group_size} slices × {layout}"
    log.info("%s, in %s on %s.", layout, hardware.precision, hardware.device.type)
    if summary.tied:
        log.info(
            "The embeddings are tied to the head, so the first and last stage each send %s at every update. "
            "On a slow link between them, pass --untie-embeddings.",
            byte_size(4 * summary.tied),
        )
    if (run.groups.heterogeneous_replicas and config.replicas.dp_mode == "allreduce") or run.groups.heterogeneous_ends:
        log.info("The ranks' devices round differently, so copies of a weight are made equal after each step.")
    updates = progress.updates_at(progress.total_steps)
    each = config.sequences_per_update * config.data.seq_length
    total = progress.tokens + (updates - progress.update) * each
    log.info("%s of %s: %s in all.", counted(updates, "update"), counted(each, "token"), counted(total, "token"))
    machines = run.topology.ranks_by_machine()
    if len(machines) > 1 and not config.elastic.elastic:
        log.info("In the run: %s.", "; ".join(f"{named_ranks(ranks)} on {m.name}" for m, ranks in machines.items()))
    _announce_checkpoints(run)
    if idle := config.idle_flags(hardware.precision):
        log.warning("These have no effect with the other settings: %s.", ", ".join(idle))
    if run.mode.context.rule.quant_stochastic and run.mode.context.rule.quant_bits <= 2:
        log.warning("--quant-stochastic at 1 or 2 bits can add more noise than it sends signal, and then diverges.")
    if config.data.show_data:
        for number, tokens in enumerate(first_batch.tokens[: config.batch.batch_size]):
            log.info("--- sequence %d ---\n%s", number, run.model.tokenizer.decode(tokens))


def _announce_checkpoints(run: Run) -> None:
    checkpoints, progress = run.config.checkpoints, run.progress
    if run.saver.storage is None:
        log.info("There is no --checkpoint-path, so the trained model will not be saved.")
        return
    intervals = [counted(checkpoints.checkpoint_steps, "step")] if checkpoints.checkpoint_steps else []
    if seconds := checkpoints.seconds_between_saves:
        intervals.append(f"{seconds / 60:g} minutes")
    planned = 1 + (progress.total_steps - progress.step - 1) // (checkpoints.checkpoint_steps or progress.total_steps)
    planned = min(planned, checkpoints.keep_checkpoints + 1) if checkpoints.keep_checkpoints else planned
    size = run.saver.check_room(run.tensor_shards(), planned)
    when = "".join(f"every {interval} and " for interval in intervals) + "at the end"
    log.info("Saving to %s %s. A checkpoint takes %s there.", run.saver.storage.url, when, byte_size(size))
