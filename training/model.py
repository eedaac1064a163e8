"""A rank's part of the model: its stage, with the weights in flat chunks."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig

from highball.digests import checksum
from highball.modules import build
from highball.modules.architecture import check_fits, has_own_files, load_architecture
from highball.modules.config import ModelConfig
from highball.modules.loading import move_frozen
from highball.modules.lora import base_name, is_adapter
from highball.optimizer.chunks import Chunk, FlatWeights, Piece, Weight
from highball.tasks.tokenizer import Tokenizer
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


class ModelPart:
    """It is made without values. `loading.fill` or a checkpoint gives them, on the host, before `start`."""

    def __init__(
        self,
        architecture: PreTrainedConfig,
        tokenizer: Tokenizer,
        settings: ModelConfig,
        seq_length: int,
        stages: int = 1,
        index: int = 0,
    ) -> None:
        check_fits(architecture, tokenizer.size, seq_length)
        self.architecture, self.tokenizer, self.settings = architecture, tokenizer, settings
        self.stage, self.outline = build.build_stage(architecture, settings, seq_length, stages, index)
        self.files: list[Piece] = []
        self._castable = build.castable_parameters(self.stage)
        self.weights = FlatWeights(self._chunks(split=stages > 1))
        for parameter in self.stage.parameters().values():
            if not parameter.requires_grad:
                parameter.data = torch.empty(parameter.shape)

    def start(self, hardware: Hardware) -> None:
        move_frozen(self.stage, hardware.device, hardware.dtype, self._castable)
        self.weights.start_training(hardware.device, hardware.dtype)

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

    def digests(self) -> dict[str, str]:
        """Of this stage's weights, adapters aside."""
        return {
            base_name(name): checksum(parameter.detach().numpy().data)
            for name, parameter in self.stage.parameters().items()
            if not is_adapter(name)
        }

    def constants(self) -> list[Piece]:
        """A LoRA run saves none: it reads its whole base model again."""
        frozen: dict[str, Tensor] = {n: p.data for n, p in self.stage.parameters().items() if not p.requires_grad}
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

    def _chunks(self, split: bool) -> list[Chunk]:
        stage = self.stage
        matrices, limits = build.block_matrices(stage), build.max_learning_rates(stage)
        head, places = set(stage.head.linear.parameters()), stage.survey.places
        trainable = {name: parameter for name, parameter in stage.parameters().items() if parameter.requires_grad}
        grouped: dict[str, list[Weight]] = defaultdict(list)
        for name, parameter in trainable.items():
            looked_up_here = stage.first and len(places[parameter]) > 1
            grouped[build.chunk_name(stage.survey, parameter)].append(
                Weight(
                    name,
                    parameter,
                    decays=parameter.ndim >= 2 and parameter not in limits,
                    matrix=parameter in matrices,
                    castable=parameter in self._castable,
                    from_autograd=parameter not in head or looked_up_here,
                    max_lr=limits.get(parameter),
                )
            )
        first_use = min if stage.first else max
        in_order = sorted(grouped.items(), key=lambda item: first_use(places[item[1][0].parameter]))
        return [Chunk(name, weights, tied=split and name == build.TIED) for name, weights in in_order]
