"""The training loop."""

import logging

from highball.common.errors import Stopped
from highball.common.state_lock import STATE_LOCK
from highball.common.text import byte_size
from highball.common.timeline import span
from highball.training.batches import iterations, objective_of, replica_share
from highball.training.coordinator import Crew
from highball.training.evaluation import held_out_loss
from highball.training.hardware import peak_memory
from highball.training.metrics.reporter import Reporter
from highball.training.run import Run

log = logging.getLogger(__name__)


def train(run: Run, reporter: Reporter, crew: Crew) -> None:
    progress, config = run.progress, run.config
    while not progress.done and crew.may_go_on():
        update(run, reporter)
        crew.updated()
        if progress.due(config.data.evaluation_steps):
            evaluate(run, reporter)
        if progress.due(config.checkpoints.checkpoint_steps):
            crew.save()
    if not progress.done:
        crew.leave()
        how = "The same command resumes it." if run.save(last=True) else "Without --checkpoint-path, nothing was saved."
        raise Stopped(f"The run was stopped by a signal at step {progress.step} of {progress.total_steps}. {how}")
    reporter.catch_up()
    if closing_bytes := run.mode.finish():
        log.info("The closing average of the replicas sent %s from this rank.", byte_size(closing_bytes))
    crew.save_last()
    evaluate(run, reporter)
    reporter.ended(closing_bytes)


def update(run: Run, reporter: Reporter) -> None:
    config, mode, progress = run.config, run.mode, run.progress
    run.data_position = run.data.train.position()
    with span("data"), STATE_LOCK.released():
        sequences = run.data.train.take(config.sequences_per_update)
        share = replica_share(sequences, config)
        batches = iterations(share, config, progress.update)
        objective, tokens = objective_of(sequences, share, mode)
    with run.offload.measuring(mode.updater.rules), reporter.counting(run.groups):
        if mode.begin_update(progress.update):
            loss = run.executor.train(batches, objective, mode.gradient_ready)
            run.saver.release_state()
            outcome = mode.finish_update(progress.update, loss, tokens)
        else:
            run.saver.release_state()
            outcome = mode.sit_out(progress.update)
    progress.tick(round(share.tokens.size * mode.replicas_at_work))
    run.data_position = {}
    reporter.updated(outcome, mode.context.consensus.members, peak_memory(run.executor.device))


def evaluate(run: Run, reporter: Reporter) -> None:
    if run.data.evaluation is not None:
        with span("evaluation"), run.mode.shared_model():
            reporter.evaluated(held_out_loss(run.executor, run.data.evaluation, run.config, run.groups))
