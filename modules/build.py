"""From a config to one rank's stage, and what each of its parameters is."""

import copy
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from highball.common.errors import UsageError
from highball.modules.config import ModelConfig
from highball.modules.lora import add_adapters
from highball.modules.partition import choose_cut
from highball.modules.probe import FRONT, ModelProbe, probe_model
from highball.modules.skeleton import build_skeleton
from highball.modules.stage import Stage

TIED = "tied"


@dataclass(frozen=True)
class ModelSummary:
    """Facts about the whole model, the same on every rank."""

    cut: list[int]
    parameters: int
    trainable: int
    tied: int  # Trainable parameters that the first and last stage both hold.
    flops_per_token: float  # Of a forward and backward pass.
    block_costs: list[float]  # Multiply-adds for each token of a forward pass.
    head_cost: float

    def flops_of(self, layers: range, tensor_size: int) -> float:
        """For each token, of the rank that holds a slice of these blocks."""
        head = self.head_cost if layers.stop == sum(self.cut) else 0
        own = sum(self.block_costs[layers.start : layers.stop]) / tensor_size + head
        return self.flops_per_token * own / (sum(self.block_costs) + self.head_cost)


def build_stage(
    config: PreTrainedConfig, settings: ModelConfig, seq_length: int, stages: int = 1, index: int = 0
) -> tuple[Stage, ModelSummary]:
    config = copy.deepcopy(config)
    untied = settings.untie_embeddings and getattr(config, "tie_word_embeddings", False)
    if untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    model = build_skeleton(config, partial(add_adapters, settings=settings) if settings.lora_rank else None)
    probe = probe_model(model, seq_length)
    block_costs = [_block_cost(block, config.get_text_config(), seq_length) for block in probe.blocks]
    head_cost = model.get_output_embeddings().weight.numel()
    cut = choose_cut(settings, stages, block_costs, head_cost, config.model_type)
    for parameter in model.parameters():
        if parameter not in probe.places:
            parameter.requires_grad_(False)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    summary = ModelSummary(
        cut=cut,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        trainable=sum(parameter.numel() for parameter in trainable),
        tied=sum(parameter.numel() for parameter in trainable if stages > 1 and chunk_name(probe, parameter) == TIED),
        flops_per_token=(4 if settings.lora_rank else 6) * (sum(block_costs) + head_cost),
        block_costs=block_costs,
        head_cost=head_cost,
    )
    stage = Stage(model, probe, range(sum(cut[:index]), sum(cut[: index + 1])), untied)
    if not any(parameter.requires_grad for parameter in stage.parameters().values()):
        raise nothing_to_train(index)
    return stage, summary


def nothing_to_train(stage: int) -> UsageError:
    return UsageError(f"--lora-targets leaves stage {stage} with nothing to train. Name layers of every block.")


def chunk_name(probe: ModelProbe, parameter: Tensor) -> str:
    places = probe.places[parameter]
    if places == {FRONT, probe.back}:
        return TIED
    if len(places) > 1:
        return "shared"
    return {FRONT: "embeddings", probe.back: "head"}.get(min(places), f"block.{min(places)}")


def castable_parameters(stage: Stage) -> set[Tensor]:
    """Those that autocast would cast at every use, so that a 16-bit copy changes no result."""
    modules = list(stage.model.modules())
    products = {p for module in modules if type(module) in (nn.Linear, Conv1D) for p in module.parameters()}
    others = {
        p for module in modules if type(module) not in (nn.Linear, Conv1D) for p in module.parameters(recurse=False)
    }
    return products - others


def lookup_tables(stage: Stage) -> list[nn.Embedding]:
    in_blocks = set(stage.probe.blocks.modules())
    return [m for m in stage.model.modules() if isinstance(m, nn.Embedding) and m not in in_blocks]


def prepare_lookups(stage: Stage, narrow: bool) -> None:
    """A sparse gradient is summed in fp32, and needs no second table. The residual stream starts in fp32."""
    for table in lookup_tables(stage):
        # On a GPU, leaving out the padding's rows makes the host wait.
        table.sparse = narrow or table.padding_idx is None or stage.device.type == "cpu"
        if narrow:
            table.register_forward_hook(lambda module, args, output: output.float())


def block_matrices(stage: Stage) -> set[Tensor]:
    """The blocks' linear maps, and stacks of experts' ones: not tables, filters or state-space parameters."""
    return {
        parameter
        for block in stage.blocks
        for module_name, module in block.named_modules()
        if not isinstance(module, nn.Embedding) and not hasattr(module, "max_learning_rates")
        for name, parameter in module.named_parameters(recurse=False)
        if "bias" not in name and (parameter.ndim == 2 or (parameter.ndim == 3 and "expert" in module_name))
    }


def max_learning_rates(stage: Stage) -> dict[Tensor, float]:
    return {
        getattr(module, name): rate
        for module in stage.model.modules()
        for name, rate in getattr(module, "max_learning_rates", {}).items()
    }


def _block_cost(block: nn.Module, config: PreTrainedConfig, seq_length: int) -> float:
    """Multiply-adds for each token of a forward pass."""
    cost = 0.0
    for name, parameter in block.named_parameters():
        routed = parameter.ndim == 3 and "expert" in name and getattr(config, "num_experts_per_tok", None)
        cost += parameter.numel() * (routed / len(parameter) if routed else 1)
    attends = any("Attention" in type(module).__name__ for module in block.modules())
    return cost + (seq_length * config.hidden_size if attends else 0)
