"""One rank of the speed workload under PyTorch's DistributedDataParallel, written as its users would."""

import argparse
import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

SEQUENCES, LENGTH = 16, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--model-name", "--task-name", "--dist-url", "--metrics-file", "--compile"):
        parser.add_argument(name, required=True)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--total-steps", type=int, required=True)
    parser.add_argument("--hook", choices=("none", "fp16", "powersgd"), required=True)
    flags = parser.parse_args()

    dist.init_process_group("gloo", init_method=flags.dist_url, rank=flags.rank, world_size=2)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(flags.model_name))
    for block in model.model.layers if flags.compile == "true" else ():
        block.compile(dynamic=False)
    # PowerSGD's hook needs a single bucket on gloo.
    bucket_mb = 1024 if flags.hook == "powersgd" else None
    ddp = DistributedDataParallel(model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, broadcast_buffers=False)
    if flags.hook == "fp16":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if flags.hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    text = "".join(json.loads(line)["text"] for line in Path(flags.task_name).read_text().splitlines()).encode()
    size = 2 * SEQUENCES * LENGTH
    batches = torch.frombuffer(bytearray(text[: len(text) // size * size]), dtype=torch.uint8).view(
        -1, 2, SEQUENCES, LENGTH
    )

    with open(flags.metrics_file, "w", buffering=1) as metrics:
        for step in range(flags.total_steps):
            started = time.perf_counter()
            tokens = batches[step % len(batches), flags.rank].long()
            with torch.autocast("cpu", torch.bfloat16):
                loss = ddp(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            record = {"event": "train", "step": step + 1, "loss": loss.item(), "step_s": time.perf_counter() - started}
            print(json.dumps(record), file=metrics)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
