"""The training loop. It is the same for every mode, schedule, model family and kind of job."""

import logging
from functools import partial

from torch import Tensor

from highball.comm.transport.groups import Groups
from highball.common import accelerator
from highball.common.accelerator import peak_memory
from highball.common.errors import Stopped
from highball.common.state_lock import STATE_LOCK
from highball.common.text import byte_size
from highball.common.timeline import span
from highball.data.packing import Packed
from highball.data_parallel.data_parallel import UpdateResult
from highball.data_parallel.gradient.gradient_sync import GradientSync
from highball.optimizer.offload import Offload
from highball.pipeline_parallel.executor import Executor
from highball.training.answers import Prompts, answer_on_ranks, samples_of
from highball.training.batches import iterations, loss_weights
from highball.training.checkpoints.checkpointer import Checkpointer
from highball.training.checkpoints.last_good import LastGoodState
from highball.training.coordinator import Coordinator, Update
from highball.training.evaluation import held_out_means
from highball.training.memory_guard import MemoryGuard
from highball.training.metrics.reporter import Reporter, Sample
from highball.training.state import RunState

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        state: RunState,
        executor: Executor,
        groups: Groups,
        offload: Offload,
        held_out: Packed | None,
        checkpointer: Checkpointer,
        reporter: Reporter,
        coordinator: Coordinator,
        guard: MemoryGuard,
        last_good: LastGoodState | None,
        prompts: Prompts | None = None,
    ) -> None:
        self.state = state
        self.config = state.config
        self.progress = state.progress
        self.data_parallel = state.data_parallel
        self.executor = executor
        self.groups = groups
        self.offload = offload
        self.held_out = held_out
        self.checkpointer = checkpointer
        self.reporter = reporter
        self.coordinator = coordinator
        self.guard = guard
        self.last_good = last_good
        self.prompts = prompts

    def train(self) -> None:
        closing_bytes = self._train_to_the_end()
        while not self.coordinator.is_done:  # The closing average lacked a replica, whose work is done again.
            closing_bytes += self._train_to_the_end()
        if closing_bytes:
            log.info("The closing average of the replicas sent %s from this rank.", byte_size(closing_bytes))
        if self.config.checkpoints.keep_best:  # The last checkpoint must know its loss.
            self.evaluate()
            self.coordinator.finish()
        else:
            self.coordinator.finish()
            self.evaluate()
        self.reporter.ended(closing_bytes)

    def _train_to_the_end(self) -> int:
        """Take the remaining updates and the closing average. Returns the bytes that the latter sent."""
        while not self.coordinator.is_done and self.coordinator.before_update():
            with self.coordinator.attempt():
                self.update()
                self.coordinator.after_update()
            is_best = self.progress.due(self.config.data.evaluation_steps) and self.evaluate()
            if is_best or self.progress.due(self.config.checkpoints.checkpoint_steps):
                self.coordinator.save()
        if not self.coordinator.is_done:
            raise Stopped(self.coordinator.stop_early())
        self.reporter.catch_up()
        closing_bytes = self.data_parallel.finish()
        self.coordinator.after_closing_average()
        return closing_bytes

    def update(self) -> None:
        """Take one optimizer step, with the gradients of all its iterations and micro-batches."""
        data_parallel = self.data_parallel
        data_parallel.optimizer.schedule_lag = self.progress.lag
        if self.last_good:
            self.last_good.before_update()
        with self.checkpointer.during_update():
            with span("data"), STATE_LOCK.released():
                update = self.coordinator.next_update()
            with self.offload.measuring(data_parallel.optimizer.sharded_optimizer), self.reporter.counting(self.groups):
                if len(update.share.tokens):
                    result = self._step(update)
                else:
                    self.checkpointer.release_state()
                    result = data_parallel.skip_update(update.number)
            self.coordinator.count_update(update, result)
        memory = peak_memory(self.executor.device)
        tokens = len(update.sequences.tokens) * self.config.data.seq_length
        self.reporter.updated(result, tokens, data_parallel.replicas, update.batch_share, memory)
        if self.last_good and not result.step.left_to_others:
            self.last_good.after_update(result.step.loss, result.step.lr)

    def _step(self, update: Update) -> UpdateResult:
        """An update is taken again if it has run out of memory, or if it has overflowed and may not be skipped."""
        data_parallel = self.data_parallel
        gradient_sync = data_parallel.gradient_sync
        while True:
            micro_batch_size = self.guard.micro_batch_size(update.micro_batch_size)
            batches = iterations(
                self.state.model.with_reference(update.share), self.config, update.number, micro_batch_size
            )
            loss_scale = data_parallel.optimizer.loss_scale.value
            weights, tokens = loss_weights(update.sequences, update.share, gradient_sync, loss_scale)
            data_parallel.begin_update(len(update.share.tokens))
            with self.guard.stepping_down():
                means = self.guard.train(batches, weights)
                metrics = self._replica_metrics(means[1:], weights.mean * max(1, tokens))
                self.checkpointer.release_state()
                result = data_parallel.finish_update(update.number, means[0], tokens, update.retries_overflow)
                if not (update.retries_overflow and result.step.overflowed):
                    return result._replace(metrics=self._pooled_metrics(metrics, gradient_sync))

    def _replica_metrics(self, shares: Tensor, total_weight: float) -> Tensor:
        """Sum the stages' shares of the metrics. A chain may send nothing once it has stepped, so this comes first."""
        if len(shares):
            shares = accelerator.to_fp64(shares) / total_weight  # That is not 1 in an elastic job.
            self.groups.pipeline.all_reduce(shares).wait()
        return shares

    def _pooled_metrics(self, shares: Tensor, gradient_sync: GradientSync) -> dict[str, float]:
        """Sum the shares of the replicas that step together. Only after the step is it sure that all of them call."""
        if not len(shares):
            return {}
        if gradient_sync.pools_tokens:
            self.groups.data.all_reduce(shares).wait()
        return dict(zip(self.executor.objective.metrics, shares.tolist(), strict=True))

    def evaluate(self) -> bool:
        """Returns whether --keep-best calls for a checkpoint."""
        if self.held_out is None:
            return False
        with span("evaluation"), self.data_parallel.global_model():
            means = self.guard.evaluate(
                partial(
                    held_out_means, self.executor, self.state.model.with_reference(self.held_out), groups=self.groups
                )
            )
            self.reporter.evaluated(means, self._samples())
        loss = means["loss"]
        self.state.history.note_evaluation(self.progress.step, loss, self.held_out.digest())
        self.checkpointer.note_loss(loss)
        return self.config.checkpoints.keep_best and self.state.history.note_validation(self.progress.step, loss)

    def _samples(self) -> list[Sample]:
        if self.prompts is None:
            return []
        answers = self.guard.evaluate(partial(answer_on_ranks, self.executor, self.prompts, groups=self.groups))
        return samples_of(self.config.data.sample_prompt, answers, self.state.model.tokenizer)
