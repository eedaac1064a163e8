"""Decides which layers tensor parallelism shards, and how, from the plan that transformers publishes for a family."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from highball.comm.transport.shard_spec import ShardSpec
from highball.common.errors import UsageError

# The styles of a layer, as transformers names them.
COLUMN = "colwise"  # Sharded by output. Its output stays sharded.
ROW = "rowwise"  # Sharded by input. Its input is already sharded, and its output is all-reduced.
GATHERED = "colwise_gather_output"  # Like COLUMN, but its output is all-gathered.
SCATTERED = "rowwise_split_input"  # Like ROW, but its input arrives whole.
_PARTIAL = "replicated_with_grad_allreduce"  # Not sharded, but applied to sharded activations.
_PACKED = "three columns"  # Like COLUMN, with queries, keys and values side by side.
_SPLIT_STYLES = (COLUMN, ROW, GATHERED, SCATTERED, _PACKED)
_OWN_PLANS = {  # These take precedence over any that transformers publishes.
    "gpt2": {"attn.c_attn": _PACKED, "attn.c_proj": ROW, "mlp.c_fc": COLUMN, "mlp.c_proj": ROW},
    "gpt_neox": {
        "attention.query_key_value": COLUMN,
        "attention.dense": ROW,
        "mlp.dense_h_to_4h": COLUMN,
        "mlp.dense_4h_to_h": ROW,
    },
}


class TensorParallelPlan(NamedTuple):
    """How one tensor-parallel rank shards the model's blocks."""

    regions: dict[nn.Module, dict[nn.Module, str]]  # Each attention or MLP, and the style of its split layers.
    shard_specs: dict[Tensor, ShardSpec]
    partial: set[Tensor]  # Replicated parameters for which each rank computes only a term of the gradient.


def base_layer(layer: Any) -> Any:
    """Return the layer that a LoRA adapter wraps, or the layer itself."""
    return getattr(layer, "base_layer", layer)


def plan_tensor_parallel(
    model: PreTrainedModel, blocks: nn.ModuleList, tensor_size: int, tensor_rank: int
) -> TensorParallelPlan:
    """Return the plan for one of `tensor_size` ranks. Raise `UsageError` if the model cannot be sharded that way."""
    config = model.config.get_text_config()
    error_prefix = f"--tensor-group-size is {tensor_size}, but {type(model).__name__}"
    patterns = _style_patterns(config)
    plan = TensorParallelPlan(defaultdict(dict), {}, set())
    for block in blocks:
        for name, layer in block.named_modules():
            style = next((style for pattern, style in patterns.items() if pattern.fullmatch(name)), None)
            if style == _PARTIAL:
                plan.partial.update(layer.parameters())
            elif style in _SPLIT_STYLES and type(base_layer(layer)) in (nn.Linear, Conv1D):
                _check_heads(config, tensor_size, error_prefix)
                if not _shard_layer(plan, layer, style, tensor_size, tensor_rank):
                    raise UsageError(f"{error_prefix} has a layer that this does not divide: {name}. Use another size.")
                region = block.get_submodule(name.rpartition(".")[0])
                plan.regions[region][layer] = COLUMN if style == _PACKED else style
    if not plan.regions:
        raise UsageError(
            f"{error_prefix} has no plan for tensor parallelism in transformers. Use stages, or --dp-mode zero3."
        )
    for region, layers in plan.regions.items():
        # A weight that only some heads use would get only a term of its gradient.
        planned = plan.partial | {parameter for layer in layers for parameter in layer.parameters()}
        unplanned = set(region.parameters()) - planned
        has_column = COLUMN in layers.values()
        has_row = ROW in layers.values()
        if has_column != has_row or (unplanned and has_column):
            raise UsageError(
                f"{error_prefix} has a {type(region).__name__} that cannot be split. Use stages, or zero3."
            )
    return plan


def _style_patterns(config: Any) -> dict[re.Pattern[str], str]:
    """Return the family's styles, by a pattern for a layer's name within its block."""
    styles = _OWN_PLANS.get(config.model_type)
    if not styles:
        published = getattr(config, "base_model_tp_plan", None) or {}  # With keys such as "layers.*.mlp.up_proj".
        styles = {key.partition("*.")[2]: style for key, style in published.items() if "*." in key}
    return {re.compile(re.escape(key).replace(r"\*", r"\d+")): style for key, style in styles.items()}


def _check_heads(config: Any, tensor_size: int, error_prefix: str) -> None:
    for key, noun in (("num_attention_heads", "attention heads"), ("num_key_value_heads", "key-value heads")):
        if (heads := getattr(config, key, None)) and heads % tensor_size:
            raise UsageError(f"{error_prefix} has {heads} {noun}, which it does not divide. Use a size that does.")


def _shard_layer(plan: TensorParallelPlan, layer: Any, style: str, tensor_size: int, tensor_rank: int) -> bool:
    """Add a layer's parameters to the plan, and return whether they divide evenly among the ranks.

    Of a LoRA adapter's two factors, the one that has the sharded dimension is sharded too. The other is replicated.
    """
    base = base_layer(layer)
    by_output = style not in (ROW, SCATTERED)
    dims = {base.weight: int(by_output == isinstance(base, Conv1D))}  # Linear is (out, in), and Conv1D is (in, out).
    if by_output and base.bias is not None:
        dims[base.bias] = 0
    if base is not layer:
        sharded, replicated = (layer.lora_B, layer.lora_A) if by_output else (layer.lora_A, layer.lora_B)
        dims |= dict.fromkeys(sharded.parameters(), int(not by_output))
        plan.partial.update(replicated.parameters())
    parts = tensor_size * (3 if style == _PACKED else 1)
    for parameter, dim in dims.items():
        plan.shard_specs[parameter] = ShardSpec(parameter.shape[dim:].numel() // parts, tensor_size, tensor_rank, dim)
    return all(parameter.shape[dim] % parts == 0 for parameter, dim in dims.items())
