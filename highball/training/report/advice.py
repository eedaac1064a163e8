"""What limits a run, and which flag would help."""

from typing import Any

from highball.training.report.history import History, Record, number

SPLIT = {
    "compute_s": "compute",
    "pipeline_wait_s": "waiting on the pipeline",
    "sync_wait_s": "waiting on sync",
    "data_s": "data",
    "saving_s": "saving",
    "evaluation_s": "evaluation",
}
_WORTH_MENDING = 0.15  # Of the time.
_UNEVEN = 1.4  # The slowest rank's compute, over the fastest's.


def shares(rank: Record) -> dict[str, float]:
    seconds = {key: max(0.0, number(rank, key) or 0) for key in SPLIT}
    return {key: value / (sum(seconds.values()) or 1) for key, value in seconds.items()}


def verdict(history: History) -> str:
    if not (ranks := history.ranks):
        return "No update has been timed yet."
    mean = {key: sum(shares(rank)[key] for rank in ranks) / len(ranks) for key in SPLIT}
    worst, config = max(list(SPLIT)[1:], key=mean.__getitem__), history.config
    if mean[worst] < _WORTH_MENDING:
        return f"Compute limits this run ({mean['compute_s']:.0%} of the time); {_for_compute(config)}."
    remedies = {
        "pipeline_wait_s": _for_pipeline(config, _uneven(ranks, "stage")),
        "sync_wait_s": _for_sync(config, _uneven(ranks, "replica")),
        "data_s": "a local copy of the data in --task-name would help, as that is tokenized only once",
        "saving_s": "a larger --checkpoint-steps, or a faster --checkpoint-path, would help",
        "evaluation_s": "a larger --evaluation-steps, or a smaller --evaluation-num-batch, would help",
    }
    return f"{SPLIT[worst].capitalize()} limits this run ({mean[worst]:.0%} of the time); {remedies[worst]}."


def _uneven(ranks: list[Record], key: str) -> str | None:
    """The stage or replica that computes much longer than another, if one does."""
    groups: dict[str, list[float]] = {}
    for rank in ranks:
        groups.setdefault(str(rank.get(key)), []).append(shares(rank)["compute_s"])
    busy = {name: sum(values) / len(values) for name, values in groups.items()}
    slowest = max(busy, key=busy.__getitem__)
    return f"{key} {slowest}" if busy[slowest] > max(0.6, _UNEVEN * min(busy.values())) else None


def _for_compute(config: dict[str, Any]) -> str:
    if config.get("activation_checkpointing"):
        return "--activation-checkpointing false would help, if memory allows"
    if config.get("compile") == "false":
        return "--compile true would help a long run"
    return "--precision bf16 may help" if config.get("precision") == "fp32" else "a larger --data-group-size would help"


def _for_pipeline(config: dict[str, Any], slowest: str | None) -> str:
    if config.get("pipeline_group_size") == 1:
        return "a smaller --tensor-group-size would help, as slices need a fast link"
    if slowest:
        return f"{slowest} is the slowest, so giving it fewer blocks with --stage-layers would help"
    micro_batches = (number(config, "batch_size") or 1) / (number(config, "micro_batch_size") or 1)
    if micro_batches < 2 * (number(config, "pipeline_group_size") or 1):
        return "a smaller --micro-batch-size would keep more stages busy"
    if not (config.get("forward_bits") and config.get("backward_bits")):
        return "--forward-bits 4 --backward-bits 4 would help on a slow link, and --pp-mode zero_bubble on a fast one"
    return "--untie-embeddings, or a smaller --micro-batch-size, may help"


def _for_sync(config: dict[str, Any], slowest: str | None) -> str:
    mode = config.get("dp_mode")
    if slowest and not config.get("uneven_steps"):
        return f"{slowest} is the slowest, so --uneven-steps would help, with --dp-mode diloco"
    if mode in ("zero2", "zero3"):
        return "a larger --micro-batch-size would help, or --dp-mode zero1 if memory allows"
    if mode == "diloco":
        return "a larger --sync-delay or --sync-steps would help, and --link-mbit picks both"
    return "--dp-mode diloco with --link-mbit auto would hide it behind compute"
