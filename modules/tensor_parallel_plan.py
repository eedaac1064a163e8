"""Which layers tensor parallelism splits, and how: by the plan that transformers publishes for the family."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from highball.comm.transport.shard_spec import ShardSpec
from highball.common.errors import UsageError

COLUMN, ROW, GATHERED, SCATTERED = "colwise", "rowwise", "colwise_gather_output", "rowwise_split_input"
_PARTIAL = "replicated_with_grad_allreduce"
_PACKED = "three columns"  # Queries, keys and values side by side.
_SPLIT_STYLES = (COLUMN, ROW, GATHERED, SCATTERED, _PACKED)
_OWN_PLANS = {
    "gpt2": {"attn.c_attn": _PACKED, "attn.c_proj": ROW, "mlp.c_fc": COLUMN, "mlp.c_proj": ROW},
    "gpt_neox": {
        "attention.query_key_value": COLUMN,
        "attention.dense": ROW,
        "mlp.dense_h_to_4h": COLUMN,
        "mlp.dense_4h_to_h": ROW,
    },
}


class TensorParallelPlan(NamedTuple):
    regions: dict[nn.Module, dict[nn.Module, str]]  # Each attention or MLP, and the style of its split layers.
    shard_specs: dict[Tensor, ShardSpec]
    partial: set[Tensor]


def base_layer(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def plan_tensor_parallel(
    model: PreTrainedModel, blocks: nn.ModuleList, tensor_size: int, number: int
) -> TensorParallelPlan:
    config = model.config.get_text_config()
    what = f"--tensor-group-size is {tensor_size}, but {type(model).__name__}"
    published = getattr(config, "base_model_tp_plan", None) or {}
    styles = _OWN_PLANS.get(config.model_type) or {k.partition("*.")[2]: v for k, v in published.items() if "*." in k}
    patterns = {re.compile(re.escape(key).replace(r"\*", r"\d+")): style for key, style in styles.items()}
    plan = TensorParallelPlan(defaultdict(dict), {}, set())
    for block in blocks:
        for name, layer in block.named_modules():
            style = next((style for pattern, style in patterns.items() if pattern.fullmatch(name)), None)
            if style == _PARTIAL:
                plan.partial.update(layer.parameters())
            elif style in _SPLIT_STYLES and type(base_layer(layer)) in (nn.Linear, Conv1D):
                _check_heads(config, tensor_size, what)
                if not _cut_layer(plan, layer, style, tensor_size, number):
                    raise UsageError(f"{what} has a layer that this does not divide: {name}. Use another size.")
                region = block.get_submodule(name.rpartition(".")[0])
                plan.regions[region][layer] = COLUMN if style == _PACKED else style
    if not plan.regions:
        raise UsageError(f"{what} has no plan for tensor parallelism in transformers. Use stages, or --dp-mode zero3.")
    for region, layers in plan.regions.items():
        # A weight that only some heads use would get only a term of its gradient.
        strays = set(region.parameters()) - plan.partial - {p for layer in layers for p in layer.parameters()}
        if (COLUMN in layers.values()) != (ROW in layers.values()) or (strays and COLUMN in layers.values()):
            raise UsageError(f"{what} has a {type(region).__name__} that cannot be split. Use stages, or zero3.")
    return plan


def _check_heads(config: Any, tensor_size: int, what: str) -> None:
    for key, noun in (("num_attention_heads", "attention heads"), ("num_key_value_heads", "key-value heads")):
        if (heads := getattr(config, key, None)) and heads % tensor_size:
            raise UsageError(f"{what} has {heads} {noun}, which it does not divide. Use a size that does.")


def _cut_layer(plan: TensorParallelPlan, layer: Any, style: str, tensor_size: int, number: int) -> bool:
    """An adapter's factor that touches the split dimension is cut with the layer, and the other is left whole."""
    base, by_output = base_layer(layer), style not in (ROW, SCATTERED)
    dims = {base.weight: int(by_output == isinstance(base, Conv1D))}
    if by_output and base.bias is not None:
        dims[base.bias] = 0
    if base is not layer:
        split, whole = (layer.lora_B, layer.lora_A) if by_output else (layer.lora_A, layer.lora_B)
        dims |= dict.fromkeys(split.parameters(), int(not by_output))
        plan.partial.update(whole.parameters())
    parts = tensor_size * (3 if style == _PACKED else 1)
    for parameter, dim in dims.items():
        plan.shard_specs[parameter] = ShardSpec(parameter.shape[dim:].numel() // parts, tensor_size, number, dim)
    return all(parameter.shape[dim] % parts == 0 for parameter, dim in dims.items())
