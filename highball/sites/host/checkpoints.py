"""The host's checkpoints, which `export`, `eval`, `sample` and `train` read. The host itself resumes from its log."""

import dataclasses
import mmap
import time
from contextlib import suppress
from typing import Any

import torch

from highball.comm.transport.streams import CPU
from highball.optimizer.loss_scale import LossScale
from highball.optimizer.stateful import WEIGHTS, TensorShard
from highball.sites.host.folder import HostFolder
from highball.sites.host.setup import OpenRun
from highball.sites.layout import ConstantReader
from highball.training.checkpoints.saver import Saver


class HostCheckpoints:
    def __init__(self, run: OpenRun, folder: HostFolder, saver: Saver) -> None:
        self._run = run
        self._constants = ConstantReader(run.layout, folder.blob)
        self._saver = saver
        self._tried_step = run.log.ledger.step
        self._tried_at = time.monotonic()
        saver.saved_step = (saver.newest_checkpoint() or (0, ""))[0]

    @property
    def is_due(self) -> bool:
        """The checkpoint of the last step waits for the closing sync."""
        settings = self._run.config.checkpoints
        step = self._run.log.ledger.step
        every = settings.checkpoint_steps
        seconds = settings.seconds_between_saves
        by_steps = every and step // every > self._tried_step // every
        by_time = seconds and time.monotonic() - self._tried_at > seconds
        return bool(by_steps or by_time) and self._tried_step < step < self._run.total_steps

    @property
    def has_unsaved_progress(self) -> bool:
        return self._saver.enabled and self._run.log.ledger.step > self._saver.saved_step

    def save(self, data_position: dict[str, Any], finished: bool) -> str | None:
        """Write the global model, which must not change meanwhile. Returns what went wrong, if anything did."""
        if not self._saver.enabled:
            return None
        run = self._run
        self._tried_step = run.log.ledger.step
        self._tried_at = time.monotonic()
        shards = run.model.files + self._constant_shards()
        mappings = []
        for segment in run.layout.segments:
            with run.log.model.weights_file(segment).open("rb") as file:
                mappings.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
            weights = torch.frombuffer(mappings[-1], dtype=torch.float32)
            shards += segment.tensor_shards(WEIGHTS, weights, replicated=True)

        def release_pages() -> None:
            for mapping in mappings:
                with suppress(OSError):
                    mapping.madvise(mmap.MADV_DONTNEED)

        self._saver.start(self._tried_step, shards, self._state(data_position, finished), CPU, False, release_pages)
        return self._saver.wait()

    def _constant_shards(self) -> list[TensorShard]:
        shards = [
            shard._replace(tensor=torch.empty(len(shard.tensor), dtype=shard.tensor.dtype))
            for shard in self._run.model.constants()
        ]
        for shard in shards:
            self._constants.read_into(shard.name, shard.tensor)
        return shards

    def _state(self, data_position: dict[str, Any], finished: bool) -> dict[str, Any]:
        """The keys are those of `RunState.state_dict`. The sites keep their optimizers' state to themselves."""
        run = self._run
        ledger = run.log.ledger
        return {
            "lineage": dataclasses.asdict(run.history),
            "clock": {"step": ledger.step, "update": ledger.step, "tokens": ledger.tokens},
            "settings": run.config.public_values(),
            "model": run.model.identity(),
            "data": data_position,
            "updater": {"steps_taken": 0, "loss_scale": LossScale(run.config.precision, enabled=False).state()},
            "has_optimizer": False,
            "mode": None,
            "finished": finished,
        }
