"""One rank under PyTorch's DistributedDataParallel, or under FSDP2."""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from benchmarks import peer


def replicated(config: Any, flags: argparse.Namespace) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_config(config)
    if flags.compile:
        for block in model.model.layers:
            block.compile(dynamic=False)
    bucket_mb = 1024 if flags.hook == "powersgd" else None  # Its hook needs a single bucket on gloo.
    ddp = DistributedDataParallel(model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, broadcast_buffers=False)
    if flags.hook == "fp16":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if flags.hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=flags.powersgd_rank, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model, ddp


def sharded(config: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """Built on the meta device, so that no rank holds it whole."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 2:
                parameter.to_local().normal_(std=0.02)
            else:
                parameter.to_local().fill_(1)
    return model, model


def main() -> None:
    parser = peer.parser_of(__doc__)
    parser.add_argument("--hook", choices=("fp16", "powersgd"))
    parser.add_argument("--powersgd-rank", type=int, default=4)
    parser.add_argument("--fsdp", action="store_true")
    flags = parser.parse_args()
    config = peer.join(flags)
    model, wrapped = (
        sharded(config, torch.bfloat16 if flags.precision == "bf16" else torch.float32)
        if flags.fsdp
        else replicated(config, flags)
    )

    def backward(tokens: torch.Tensor) -> float:
        with torch.autocast("cpu", enabled=False) if flags.fsdp else peer.autocast(flags):
            loss = wrapped(tokens, labels=tokens).loss
        loss.backward()
        return float(loss.item())

    optimizers = peer.train(model, flags, backward, flags.rank, flags.world_size)
    if flags.checkpoint_path:
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import get_state_dict

        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizers), strict=True))
        checkpoint.save(state, checkpoint_id=flags.checkpoint_path)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
