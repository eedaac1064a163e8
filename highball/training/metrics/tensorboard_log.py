"""Writes the numbers of the `train` and `valid` records as TensorBoard's scalars, under the same names."""

import logging
from pathlib import Path
from typing import Any

from highball.common.errors import UsageError, first_line

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 5


class TensorBoardLog:
    def __init__(self, folder: str) -> None:
        self._folder = str(Path(folder).expanduser()) if "://" not in folder else folder
        self._writer: Any = None

    def record(self, record: dict[str, Any]) -> None:
        if record["event"] == "start":
            self._open(record["step"])
        elif record["event"] in ("train", "valid") and self._writer:
            try:
                for key, value in record.items():
                    if key != "step" and isinstance(value, int | float):
                        self._writer.add_scalar(key, float(value), record["step"])
            except OSError as error:
                self._writer = None
                log.warning("Training goes on without --tensorboard-dir: %s", first_line(error))

    def close(self, failed: bool) -> None:
        if self._writer:
            self._writer.close()

    def _open(self, step: int) -> None:
        """TensorBoard hides what an earlier launch logged beyond the step that this one resumes from."""
        from torch.utils.tensorboard import SummaryWriter

        try:
            self._writer = SummaryWriter(self._folder, purge_step=step + 1, flush_secs=_FLUSH_SECONDS)
        except OSError as error:
            raise UsageError(f"Cannot write --tensorboard-dir {self._folder}: {error.strerror}.") from None
