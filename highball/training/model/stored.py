"""A whole model that `export`, `sample` and `eval` read a tensor at a time, from a run or from its own files."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from highball.common.errors import UsageError
from highball.modules.loading import WeightLoader
from highball.modules.lora import base_name, is_adapter, wrappers_by_weight
from highball.modules.revision import revision_advice
from highball.modules.skeleton import holding
from highball.modules.slices import SLICE_LENGTH, Slices, joined, sliced
from highball.modules.weight_files import WeightFiles
from highball.training.model.part import ModelPart


class RunWeights(Protocol):
    """The weights that a run has stored, by name: in a checkpoint, or in a host's folder. Targets are flat."""

    def read_trained(self, name: str, start: int, target: Tensor) -> None:
        """Fill `target` with a trained parameter's values, from element `start` on."""

    def read_constant(self, name: str, target: Tensor) -> None:
        """Fill `target` with a frozen parameter or a buffer. A LoRA run need have none."""


class StoredModel:
    """A model whose values stay where they are stored until they are asked for. `part` is its skeleton.

    With a run's `state` and `weights`, only the base of LoRA comes from --model-name, and is checked as it is read.
    Without them, all comes from `files`, or else from --model-name. The stored buffers are read at once.
    `has_base` says that `weights` has the base of LoRA too.
    """

    def __init__(
        self,
        part: ModelPart,
        state: dict[str, Any] | None = None,
        weights: RunWeights | None = None,
        files: WeightFiles | None = None,
        has_base: bool = False,
    ) -> None:
        self.part = part
        self.state = state
        self._weights = weights
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in part.stage.parameters().items()}
        self._trained = {parameter for parameter in self._names if parameter.requires_grad}
        self._wrappers = wrappers_by_weight(part.stage.model)
        self._unchecked: dict[Tensor, str | None] = {}  # The digests that the base had when the run began.
        self._loader: WeightLoader | None = None
        self._loaded: dict[Tensor, Tensor] = {}  # What `_loader` has had to give with an earlier parameter.
        if weights and (has_base or not part.settings.lora_rank):
            for name, buffer in part.stage.stored_buffers().items():
                weights.read_constant(name, buffer.view(-1))
            return
        history: dict[str, Any] = state["lineage"] if state else {"seed": 0, "portable_seed": True}
        self._loader = WeightLoader(part.stage, part.settings, history["seed"], files, history["portable_seed"])
        if state:
            base = {parameter: name for parameter, name in self._names.items() if not is_adapter(name)}
            self._unchecked = {parameter: history["origin"].get(base_name(name)) for parameter, name in base.items()}

    def slices(self, tensor: Tensor) -> Slices:
        """Return the values of one of the skeleton's tensors. A parameter's are in fp32, and are not yet quantized."""
        if tensor not in self._names:
            return sliced(tensor)
        if self._weights and tensor in self._trained:
            return self._trained_slices(self._weights, tensor)
        if self._weights and not self._loader:
            values = torch.zeros(tensor.numel())
            self._weights.read_constant(self._names[tensor], values)
            return sliced(values)
        return self._source_slices(tensor)

    @torch.no_grad()
    def merged_slices(self, tensor: Tensor) -> Slices:
        """Like `slices`, for the model that was trained: with the rounding of --base-bits, and the adapters added."""
        quantized = self.part.quantized
        if tensor not in quantized.weights and tensor not in self._wrappers:
            return self.slices(tensor)
        values = self._rounded(tensor) if tensor in quantized.weights else joined(self.slices(tensor), tensor.shape)
        for wrapper in self._wrappers.get(tensor, ()):
            values += self._change_by(wrapper)
        return sliced(values)

    def check_base(self) -> None:
        """Raise unless --model-name is the base of the run's adapters. This reads what of it has not yet been read."""
        for parameter in list(self._unchecked):
            for _ in self._source_slices(parameter):
                pass

    def _rounded(self, weight: Tensor) -> Tensor:
        """Return a matrix of the base with the values that it has in 4 bits."""
        quantized = self.part.quantized
        return quantized.dequantize(weight, quantized.quantize(weight, joined(self.slices(weight), weight.shape)))

    def _change_by(self, wrapper: Any) -> Tensor:
        """Return what one of peft's wrappers adds to its weight."""
        factors = [factor for name, factor in wrapper.named_parameters() if name.startswith("lora_")]
        with holding(factors):
            for factor in factors:
                factor.data = joined(self.slices(factor), factor.shape)
            change: Tensor = wrapper.get_delta_weight("default")
        return change

    def _trained_slices(self, weights: RunWeights, parameter: Tensor) -> Iterator[Tensor]:
        for start in range(0, parameter.numel(), SLICE_LENGTH):
            values = torch.empty(min(SLICE_LENGTH, parameter.numel() - start))
            weights.read_trained(self._names[parameter], start, values)
            yield values

    def _source_slices(self, parameter: Tensor) -> Iterator[Tensor]:
        crc = 0
        for part in sliced(self._source_values(parameter)):
            values = part.float()
            if parameter in self._unchecked:
                crc = zlib.crc32(values.numpy().data, crc)
            yield values
        if parameter in self._unchecked and self._unchecked.pop(parameter) != f"{crc:08x}":
            settings = self.part.settings
            role = "base that these adapters were trained on" if settings.lora_rank else "model that the run began from"
            raise UsageError(
                f"{settings.model_name} is not the {role}: its "
                f"{base_name(self._names[parameter])} differs. Give the right one with --model-name."
                f"{revision_advice(settings)}"
            )

    def _source_values(self, parameter: Tensor) -> Tensor:
        """Return a parameter as the run began with it. Random values depend on the rest of their block."""
        assert self._loader is not None
        if (mapped := self._loader.mapped(parameter)) is not None:
            return mapped
        if parameter not in self._loaded:
            together: Mapping[str, Tensor] = {self._names[parameter]: parameter}
            if not self._loader.reads_files:
                together = self.part.block_of(parameter)
            self._loaded = {}
            with holding(together.values()):
                for member in together.values():
                    member.data = torch.empty(member.shape)
                self._loader.fill(together)
                self._loaded = {member: member.data for member in together.values()}
        return self._loaded.pop(parameter)
