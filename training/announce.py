"""What a run says about itself before it trains."""

import logging

from highball.tasks.packing import Packed
from highball.text import byte_size, counted
from highball.training.hardware import Hardware
from highball.training.run import Run

log = logging.getLogger(__name__)


def announce(run: Run, hardware: Hardware, first_batch: Packed) -> None:
    config, outline, clock = run.config, run.model.outline, run.clock
    stages, replicas = config.layout.pipeline_group_size, config.layout.data_group_size
    trainable = f", {outline.trainable:,} of them trained" if outline.trainable < outline.parameters else ""
    log.info("%s: %s%s.", type(run.model.stage.model).__name__, counted(outline.parameters, "parameter"), trainable)
    cut = f" ({'+'.join(map(str, outline.cut))} layers)" if stages > 1 else ""
    agreement = f" under {config.replicas.dp_mode}" if replicas > 1 else ""
    layout = f"{counted(stages, 'stage')}{cut} × {counted(replicas, 'replica')}{agreement}"
    if config.layout.tensor_group_size > 1:
        layout = f"{config.layout.tensor_group_size} slices × {layout}"
    log.info("%s, in %s on %s.", layout, hardware.precision, hardware.device.type)
    if outline.tied:
        log.info(
            "The embeddings are tied to the head, so the first and last stage each send %s at every update. "
            "On a slow link between them, pass --untie-embeddings.",
            byte_size(4 * outline.tied),
        )
    if (run.groups.unlike_replicas and config.replicas.dp_mode == "allreduce") or run.groups.unlike_ends:
        log.info("The ranks' devices round differently, so copies of a weight are made equal after each step.")
    updates = clock.updates_at(clock.total_steps)
    each = config.sequences_per_update * config.data.seq_length
    total = clock.tokens + (updates - clock.update) * each
    log.info("%s of %s: %s in all.", counted(updates, "update"), counted(each, "token"), counted(total, "token"))
    if idle := config.idle_flags(hardware.precision):
        log.warning("These have no effect with the other settings: %s.", ", ".join(idle))
    if run.mode.context.rule.quant_stochastic and run.mode.context.rule.quant_bits <= 2:
        log.warning("--quant-stochastic at 1 or 2 bits can add more noise than it sends signal, and then diverges.")
    if config.data.show_data:
        for number, tokens in enumerate(first_batch.tokens[: config.batch.batch_size]):
            log.info("--- sequence %d ---\n%s", number, run.model.tokenizer.decode(tokens))
