"""The training loop."""

import logging

from highball.errors import Stopped
from highball.pipeline_parallel.executor import Objective
from highball.text import byte_size
from highball.training.batches import counted_tokens, iterations, replica_share
from highball.training.evaluation import held_out_loss
from highball.training.hardware import peak_memory
from highball.training.reporter import Reporter
from highball.training.run import Run
from highball.training.stopping import Stopper

log = logging.getLogger(__name__)


def train(run: Run, reporter: Reporter, stopper: Stopper) -> None:
    clock, config = run.clock, run.config
    while not clock.done and stopper.may_begin(clock.update):
        update(run, reporter)
        if clock.due(config.data.evaluation_steps):
            evaluate(run, reporter)
        if clock.due(config.checkpoints.checkpoint_steps):
            reporter.catch_up()
            run.save()
    reporter.catch_up()
    if clock.done:
        finish(run, reporter)
    else:
        saved = run.save(last=True)
        how = "The same command resumes it." if saved else "Without --checkpoint-path, nothing was saved."
        raise Stopped(f"The run was stopped by a signal at step {clock.step} of {clock.total_steps}. {how}")


def update(run: Run, reporter: Reporter) -> None:
    config, mode, clock = run.config, run.mode, run.clock
    sequences = run.data.train.take(config.sequences_per_update)
    share = replica_share(sequences, config)
    pooled = sequences if mode.exact else share
    tokens = counted_tokens(pooled)
    objective = Objective(1 / max(1, tokens), 1 / len(pooled.tokens), run.scale.value)

    mode.begin_update(clock.update)
    with run.offload.measuring(mode.updater.rules), reporter.counting(run.groups):
        loss = run.executor.train(iterations(share, config, clock.update), objective, mode.gradient_ready)
        run.saver.release_state()
        outcome = mode.finish_update(clock.update, loss, tokens)

    clock.tick(sequences.tokens.size)
    reporter.updated(outcome, peak_memory(run.executor.device))


def evaluate(run: Run, reporter: Reporter) -> None:
    if run.data.evaluation is not None:
        with run.mode.shared_model():
            reporter.evaluated(held_out_loss(run.executor, run.data.evaluation, run.config.batch, run.groups))


def finish(run: Run, reporter: Reporter) -> None:
    closing_bytes = run.mode.finish()
    if closing_bytes:
        log.info("The closing average of the replicas sent %s from this rank.", byte_size(closing_bytes))
    run.save(last=True)
    evaluate(run, reporter)
    reporter.event("end", {"closing_bytes": closing_bytes})
