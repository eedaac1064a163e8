"""The README's main job: three homes with different layouts fine-tune SmolLM2-135M, over 100 Mbit/s."""

import re
import sys
import time
from pathlib import Path

from benchmarks import common
from benchmarks.sites.run import HOST, site_run

_LAYOUTS = ["", "--pipeline-group-size 2", "--data-group-size 2 --dp-mode zero3"]


def measure(corpus: Path, scratch: Path) -> None:
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "model.safetensors"])
    evaluation = ["--model-name", model, "--evaluation-data", corpus / "valid.jsonl", "--seq-length", 128]
    evaluation += ["--batch-size", 2, "--evaluation-num-batch", 16]
    before = common.run_quietly([*common.HIGHBALL, "eval", *evaluation, "--cache-dir", scratch])
    flags = [*evaluation, "--task-name", corpus / "train.jsonl", "--total-steps", 40, "--lr", 1e-4, "--min-sites", 3]
    started = time.time()
    with site_run(len(_LAYOUTS), flags, scratch / "readme", mbit=100, round_trip_ms=30) as run:
        for site, layout in enumerate(_LAYOUTS, start=1):
            run.join(site, *layout.split())
        run.wait_for_the_end()
    print(run.log(HOST), file=sys.stderr)
    common.run_quietly([*common.HIGHBALL, "export", "--checkpoint-path", run.checkpoints, "--output", scratch / "out"])
    tokenizer = AutoTokenizer.from_pretrained(scratch / "out")
    exported, report = AutoModelForCausalLM.from_pretrained(scratch / "out", output_loading_info=True)
    if report["missing_keys"] or report["unexpected_keys"]:
        sys.exit(f"transformers does not load the export whole: {report}")
    tokens = exported.generate(**tokenizer("It is a truth", return_tensors="pt"), max_new_tokens=20)
    print(f"\nIt took {(time.time() - started) / 60:.1f} min. Tokens: {common.records(run.metrics)[-1]['sites']}.")
    print(f"The export, in transformers, writes: {tokenizer.decode(tokens[0])!r}")
    first = float(re.findall(r"loss\W+(\d+\.\d+)", before)[-1])
    print(f"The held-out loss went from {first:.3f} to {run.held_out_loss():.3f}.")
    common.print_targets([common.target_row("held-out loss, after / before", [run.held_out_loss() / first], 1)])
