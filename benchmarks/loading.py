"""Peak memory while a stage is built, probed and loaded, against the bytes of its own tensors."""

import argparse
import multiprocessing
import tempfile

import torch
from transformers import AutoModelForCausalLM

from benchmarks import common
from benchmarks.memory import Peak
from highball.modules.config import ModelConfig
from highball.training.model.part import ModelPart, ModelShare, open_model


def load(folder: str, stages: int, index: int) -> tuple[int, int]:
    settings = ModelConfig(model_name=folder, tokenizer_name="bytes")
    architecture, tokenizer = open_model(settings)
    AutoModelForCausalLM._model_mapping[type(architecture)]  # Imports the family's code.
    with Peak() as peak:
        part = ModelPart(architecture, tokenizer, settings, 512, ModelShare(stages, index))
        part.allocate().fill(0)
    return peak.above_start, sum(chunk.master.nbytes for chunk in part.weights.chunks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-name", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--stages", type=int, default=3)
    flags = parser.parse_args()
    rows, ratios = [], []
    for files, dtype, shard in (("one bf16 file", torch.bfloat16, "1000GB"), ("fp32 shards", torch.float32, "100MB")):
        with tempfile.TemporaryDirectory() as folder:
            AutoModelForCausalLM.from_pretrained(flags.model_name, dtype=dtype).save_pretrained(
                folder, max_shard_size=shard
            )
            for index in range(flags.stages):
                with multiprocessing.get_context("spawn").Pool(1) as fresh:
                    peak, own = fresh.apply(load, (folder, flags.stages, index))
                rows.append([files, index, f"{own / 1e6:.0f}", f"{peak / 1e6:.0f}"])
                ratios.append(peak / own)
    common.print_table(["files", "stage", "own tensors in fp32, MB", "peak above the imports, MB"], rows)
    common.print_targets([common.target_row("peak / own tensors, the worst stage", [max(ratios)], 1.25)])


if __name__ == "__main__":
    main()
