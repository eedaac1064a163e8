"""A model as sizes alone, from which any layout's chunks and activations follow."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from highball.errors import UsageError
from highball.modules.architecture import check_fits
from highball.modules.build import build_stage
from highball.modules.cut import choose_cut
from highball.modules.footprint import measure_footprint
from highball.modules.slice_plan import SlicePlan, plan_slices
from highball.modules.survey import FRONT
from highball.optimizer.chunks import Chunk
from highball.optimizer.rules import state_bytes
from highball.optimizer.sharding import Sharding
from highball.training.chunking import castable_weights, make_chunks
from highball.training.config import Config


class Sized(NamedTuple):
    chunk: Chunk
    own: int
    own_castable: int
    optimizer_bytes: int


class Blueprint:
    def __init__(self, architecture: PreTrainedConfig, config: Config, dtype: torch.dtype, on_gpu: bool) -> None:
        check_fits(architecture, 0, config.data.seq_length)
        self.dtype, self.on_gpu, self._settings = dtype, on_gpu, config.model
        uncut = dataclasses.replace(config.model, stage_layers=None, num_layers=None)
        self.stage, self.outline = build_stage(architecture, uncut, config.data.seq_length)
        self.back = self.stage.survey.back
        self.width = self.stage.boundary_shape.numel()
        self.cut = functools.cache(self._cut)
        self.slice_plan = functools.cache(self._slice_plan)
        self.chunks = functools.cache(self._chunks)
        self.frozen = functools.cache(self._frozen)
        plan = None
        with contextlib.suppress(UsageError):
            plan = plan_slices(self.stage.model, self.stage.survey.blocks, 1, 0)
        # A CPU fuses attention only without dropout; a GPU does so always.
        fused = on_gpu and self.stage.model.config._attn_implementation != "eager"
        self.footprint = measure_footprint(self.stage, plan, dtype, fused)

    def places(self, stages: int, stage: int) -> list[int]:
        cut = self.cut(stages)
        blocks = range(sum(cut[:stage]), sum(cut[: stage + 1]))
        return [FRONT] * (stage == 0) + list(blocks) + [self.back] * (stage == stages - 1)

    def _cut(self, stages: int) -> list[int]:
        model_type = self.stage.model.config.model_type
        return choose_cut(self._settings, stages, self.outline.block_costs, self.outline.head_cost, model_type)

    def _slice_plan(self, slices: int) -> SlicePlan:
        survey = self.stage.survey
        return plan_slices(self.stage.model, survey.blocks, slices, 0) if slices > 1 else SlicePlan({}, {}, set())

    def _chunks(self, slices: int, sharding: Sharding) -> list[Sized]:
        chunks = make_chunks(self.stage, self.slice_plan(slices), sharding.level, bool(self._settings.lora_rank))
        for chunk in chunks:
            sharding.divide(chunk)
        return [Sized(c, c.own_length, c.own_castable, state_bytes(sharding.optimizer, c)) for c in chunks]

    def _frozen(self, slices: int, level: int) -> list[tuple[set[int], int]]:
        """The places and bytes of the weights that no chunk holds."""
        castable = castable_weights(self.stage, level)
        cuts = self.slice_plan(slices).cuts
        return [
            (places, p.numel() * (self.dtype.itemsize if p in castable else 4) // (slices if p in cuts else 1))
            for p, places in self.stage.survey.places.items()
            if not p.requires_grad and not (level == 3 and self._settings.lora_rank)
        ]
