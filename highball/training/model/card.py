"""The README.md of an exported model."""

import json
import os
import re
from typing import Any

import yaml

import highball
from highball.training.config.run_config import Config
from highball.training.model.part import ModelPart

FIRST_LINE = "# A model trained with Highball"
# A card gets published, so it leaves out where the run kept its files and which machines it used.
_PRIVATE = {"dist_url", "net_interface", "rank", "cuda_id", "checkpoint_path", "load_checkpoint_path", "metrics_file"}
_PRIVATE |= {"cache_dir", "trace_dir", "project_name", "job_id"}
_PATHS = {"model_name", "tokenizer_name", "task_name", "evaluation_data"}


def model_card(model: ModelPart, state: dict[str, Any] | None, adapter: bool) -> str:
    """`state` is the checkpoint's, where it is one of ours."""
    defaults = Config().public_values()
    saved = state["settings"] if state else {}
    settings = {
        name.replace("_", "-"): ",".join(map(_without_folders, value.split(","))) if name in _PATHS else value
        for name, value in saved.items()
        if name not in _PRIVATE
        and value is not None
        and (value != defaults.get(name) or name in ("lr", "optimizer", "dp_mode"))
    }
    base = saved.get("model_name") if saved.get("load_pretrained_model") else None
    metadata = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["highball"],
    }
    metadata |= {"base_model": base} if base and _is_hub_id(base) else {}
    facts = f"`{type(model.stage.model).__name__}`, with {model.summary.parameters:,} parameters."
    if state:
        progress = state["clock"]
        ending = "to its end" if state["finished"] else "and had not ended"
        facts += f" The run took {progress['update']:,} updates on {progress['tokens']:,} tokens, {ending}."
    own_code = ", trust_remote_code=True" if model.architecture.model_type == "h3" else ""
    listed = "".join(f"    {name}: {json.dumps(value, ensure_ascii=False)}\n" for name, value in settings.items())
    return (
        f"""---
{yaml.safe_dump(metadata, sort_keys=False)}---

{FIRST_LINE}

{facts} Highball {highball.__version__} exported it{" as a LoRA adapter" * adapter}.

```python
from transformers import pipeline

print(pipeline("text-generation", "path/to/this/folder"{own_code})("Once upon a time")[0]["generated_text"])
```
"""
        + f"\n## Settings\n\nAny others had their defaults. Folders are left out of paths.\n\n{listed}" * bool(listed)
    )


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not os.path.exists(name)


def _without_folders(source: str) -> str:
    return (
        source
        if _is_hub_id(re.split("[:#@]", source)[0]) and "://" not in source
        else os.path.basename(source.rstrip("/"))
    )
