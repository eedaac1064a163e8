"""Tells a command that continues a finished run from one that means another run, and has kept the same folder."""

import dataclasses
from typing import Any

from highball.common.errors import UsageError
from highball.common.settings import flag_name
from highball.data.data import Data
from highball.data.locate import weights_in
from highball.optimizer.config import OptimizerConfig
from highball.training.checkpoints.migrations import is_repacked
from highball.training.config.run_config import Config
from highball.training.config.sections import LENGTH_FLAGS, BatchConfig
from highball.training.state import TrainState

# With another value of one of these, a command asks for another model than the one that a finished run has trained.
_RECIPE = (
    *(field.name for field in dataclasses.fields(OptimizerConfig) if field.name != "stop_on_divergence"),
    *("batch_size", "gradient_accumulate_step", "seq_length", "seed", "shuffle", "document_masks", "dp_mode"),
    *("objective", "dpo_beta"),
    *("load_pretrained_model", "lora_alpha", "lora_dropout", "base_bits"),
)


def check_finished_run(state: dict[str, Any], config: Config, progress: TrainState, data: Data) -> None:
    """Raise if the flags ask for another run than the finished one of this checkpoint, and not for a longer one.

    The steps of the finished run would count as the new one's, so that little or nothing would be trained.
    With the length that it had, a finished run stays finished.
    """
    saved = state["settings"]
    now = config.public_values()
    saved_batch = BatchConfig(**{key: saved.get(key) for key in LENGTH_FLAGS})
    has_same_length = _length_of(saved_batch) == _length_of(config.batch)
    has_other_data = _has_other_data(state, now["task_name"], data)
    counts_other_epochs = config.batch.length_in_epochs and has_other_data
    if not (progress.done or has_same_length or counts_other_epochs):
        return
    differences = [
        f"{flag_name(key)}: {saved[key]} there, but {now[key]} here"
        for key in _RECIPE
        if key in saved and saved[key] != now[key]
    ]
    if has_other_data:
        before, after = saved["task_name"], now["task_name"]
        change = f"{after} gives other tokens now" if before == after else f"{before} there, but {after} here"
        differences.insert(0, f"--task-name: {change}")
    if differences:
        lines = "".join(f"\n  {difference}" for difference in differences)
        raise UsageError(
            f"The checkpoint is of a run that finished at step {progress.step}, and that differs from this one:"
            f"{lines}\nTo begin a new run, give it another --checkpoint-path, and no --load-checkpoint-path. "
            f"To train the finished model further with these flags, give a --total-steps above {progress.step}."
        )
    if progress.sequences_left:
        progress.plan(0, config.sequences_per_update)


def _has_other_data(state: dict[str, Any], task_name: str, data: Data) -> bool:
    """Sources are compared by their tokens, so they may have moved."""
    before = [digest for digest, _ in state["data"]["sources"]]
    if before != [source.digest for source in data.train.sources] and not is_repacked(state, data):
        return True
    return len(before) > 1 and weights_in(state["settings"]["task_name"] or "") != weights_in(task_name or "")


def _length_of(batch: BatchConfig) -> tuple[float | None, ...]:
    return batch.total_steps, batch.length_in_epochs, batch.total_tokens
