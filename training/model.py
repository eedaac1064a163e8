"""A rank's part of the model: its stage, with the weights in flat chunks."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig

from highball.digests import checksum
from highball.modules import build
from highball.modules.architecture import check_fits, has_own_files, load_architecture, refuse_layerdrop
from highball.modules.config import ModelConfig
from highball.modules.derived import Derived
from highball.modules.loading import Filler, move_frozen
from highball.modules.lora import base_name, is_adapter
from highball.modules.tensor_parallel import TensorParallel
from highball.modules.weight_files import WeightFiles
from highball.optimizer.chunks import Chunk, Piece
from highball.optimizer.flat import FlatWeights
from highball.optimizer.pools import Pools
from highball.optimizer.sharding import Sharding
from highball.tasks.tokenizer import Tokenizer
from highball.training.chunking import castable_weights, make_chunks
from highball.training.config import Config
from highball.training.hardware import Hardware

CONSTANT = "constant"  # The kind of piece that training never changes, but that an export needs.
FILE = "file"  # The bytes of a config or tokenizer file.
_NOT_THE_MODEL = {
    "_name_or_path",
    "architectures",
    "auto_map",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}


def open_model(settings: ModelConfig) -> tuple[PreTrainedConfig, Tokenizer]:
    if has_own_files(settings):
        architecture = load_architecture(settings)
        return architecture, Tokenizer(settings.tokenizer_name or str(settings.model_name))
    tokenizer = Tokenizer(settings.tokenizer_name or "gpt2")
    architecture = load_architecture(settings, tokenizer.size)
    architecture.bos_token_id = architecture.eos_token_id = tokenizer.end
    return architecture, tokenizer


@dataclass(frozen=True)
class Share:
    """Which part of the model a rank holds."""

    stages: int = 1
    stage: int = 0
    slices: int = 1
    slice: int = 0
    sharding: Sharding = field(default_factory=Sharding)


def share_of(config: Config) -> Share:
    layout, by_tensor = config.layout, config.memory.shard_strategy == "tensor"
    sharding = Sharding(
        config.sharding_level, layout.data_group_size, layout.replica, by_tensor, config.optimizer.optimizer
    )
    return Share(layout.pipeline_group_size, layout.stage, layout.tensor_group_size, layout.slice, sharding)


class ModelPart:
    """It is made without memory. After `allocate`, `fill` or a checkpoint gives the values, on the host."""

    def __init__(
        self,
        architecture: PreTrainedConfig,
        tokenizer: Tokenizer | None,
        settings: ModelConfig,
        seq_length: int,
        share: Share | None = None,
    ) -> None:
        check_fits(architecture, tokenizer.size if tokenizer else 0, seq_length)
        self.architecture, self._tokenizer, self.settings = architecture, tokenizer, settings
        self.share = share = share or Share()
        if share.stages > 1 or share.slices > 1:
            refuse_layerdrop(architecture, "--pipeline-group-size" if share.stages > 1 else "--tensor-group-size")
        elif share.sharding.level > 1:
            refuse_layerdrop(architecture, f"--dp-mode zero{share.sharding.level}")
        self.stage, self.outline = build.build_stage(architecture, settings, seq_length, share.stages, share.stage)
        self.slices = TensorParallel(self.stage, share.slices, share.slice)
        self.files: list[Piece] = []
        self._castable = castable_weights(self.stage, share.sharding.level)
        chunks = make_chunks(self.stage, self.slices.plan, share.sharding.level, bool(settings.lora_rank))
        self.weights = FlatWeights(chunks, share.sharding)
        held = {weight.parameter for chunk in chunks for weight in chunk.spans}
        self._loose = {name: p for name, p in self.stage.parameters().items() if p not in held}

    @property
    def tokenizer(self) -> Tokenizer:
        assert self._tokenizer is not None, "A plan needs none."
        return self._tokenizer

    def allocate(self) -> "ModelPart":
        for chunk in self.weights.with_frozen:
            chunk.allocate()
        for parameter in self._loose.values():
            parameter.data = torch.empty(parameter.shape)
        return self

    def fill(self, seed: int, files: WeightFiles | None = None) -> dict[str, str]:
        """A block at a time, so that no more than one is ever whole. Returns the weights' digests, adapters aside."""
        filler = Filler(self.stage, self.settings, seed, files)
        survey = self.stage.survey
        sites: dict[str, dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in self.stage.parameters().items():
            sites[build.chunk_name(survey, parameter) if parameter in survey.places else ""][name] = parameter
        digests: dict[str, str] = {}
        for parameters in sites.values():
            with self._whole(set(parameters.values())):
                filler.fill(parameters)
                base = {base_name(name): p.detach() for name, p in parameters.items() if not is_adapter(name)}
                digests |= {name: checksum(tensor.numpy().data) for name, tensor in base.items()}
                del base
        return digests

    @contextmanager
    def _whole(self, parameters: set[nn.Parameter]) -> Iterator[None]:
        """Inside, these have memory at their whole size. Afterwards, this rank has kept its share of the values."""
        chunks = [chunk for chunk in self.weights.with_frozen if next(iter(chunk.spans)).parameter in parameters]
        parted = [chunk for chunk in chunks if not chunk.fills_in_place]
        phantoms = {weight.parameter: weight.parameter.data for chunk in parted for weight in chunk.spans}
        cuts = {p: self.slices.plan.cuts[p] for p in parameters - phantoms.keys() if p in self.slices.plan.cuts}
        for parameter in (*phantoms, *cuts):
            parameter.data = torch.empty(parameter.shape)
        yield
        for chunk in parted:
            chunk.keep_own()
        for parameter, phantom in phantoms.items():
            parameter.data = phantom
        for parameter, cut in cuts.items():
            parameter.data = cut.of(parameter.data).clone()

    def start(self, hardware: Hardware, pools: Pools | None = None, on_host: Sequence[Chunk] = ()) -> None:
        sharded = self.share.sharding.level
        move_frozen(self.stage, hardware.device, hardware.dtype, self._castable, set(self._loose.values()))
        build.prepare_lookups(self.stage, narrow=sharded > 0 and hardware.precision != "fp32")
        self.weights.start_training(pools or Pools.unbounded(hardware.device), hardware.dtype, on_host)
        if sharded == 3:
            self.stage.head.frugal = True
            self.stage.derived = Derived([])  # Its weights are not there before a block runs.

    def identity(self) -> dict[str, Any]:
        """What makes two models the same one, weights aside."""
        config = json.loads(self.stage.model.config.to_json_string(use_diff=False))
        return {
            **{f"the config's {key}": value for key, value in config.items() if key not in _NOT_THE_MODEL},
            "the tokenizer's vocabulary": self.tokenizer.vocabulary_digest,
            "the number of parameters": self.outline.parameters,
            "--lora-rank": self.settings.lora_rank,
            "--lora-targets": self.settings.lora_targets and sorted(self.settings.lora_targets.split(",")),
        }

    def constants(self) -> list[Piece]:
        """A LoRA run saves none: it reads its whole base model again."""
        frozen: dict[str, Tensor] = {name: parameter.data for name, parameter in self._loose.items()}
        tensors = {} if self.settings.lora_rank else frozen | self.stage.stored_buffers()
        return [Piece(CONSTANT, name, 0, tensor.reshape(-1), copied=True) for name, tensor in tensors.items()]

    def prepare_files(self) -> None:
        """So that a checkpoint can be exported without the Hub. A save itself must need no network or other disk."""
        with tempfile.TemporaryDirectory() as folder:
            self.architecture.to_json_file(Path(folder, "config.json"))
            self.tokenizer.hf.save_pretrained(folder)
            if generation := self._generation_config():
                generation.to_json_file(Path(folder, "generation_config.json"))
            contents = {
                str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
            }
        self.files = [
            Piece(FILE, name, 0, torch.frombuffer(bytearray(data), dtype=torch.uint8), copied=True)
            for name, data in sorted(contents.items())
            if data
        ]

    def _generation_config(self) -> GenerationConfig | None:
        try:
            return GenerationConfig.from_pretrained(self.settings.model_name) if has_own_files(self.settings) else None
        except (OSError, ValueError):  # Many models have none.
            return None
