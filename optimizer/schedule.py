"""Learning-rate schedules, with the same values as those in transformers, but cosine stays at zero after its end."""

import math


def rate_factor(scheduler: str, update: int, warmup: int, total: int) -> float:
    """Return the fraction of the peak learning rate for an update. Updates are counted from 0."""
    if update < warmup:
        return update / warmup
    progress = min(1.0, (update - warmup) / max(1, total - warmup))
    if scheduler == "linear":
        return max(0.0, (total - update) / max(1, total - warmup))
    if scheduler == "cosine":
        return max(0.0, 0.5 * (1 + math.cos(math.pi * progress)))
    return 1.0
