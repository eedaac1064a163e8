"""The flags of --dp-mode and of compression. A mode's own defaults are in factory.py."""

import math
from dataclasses import dataclass
from typing import Any

from highball.common.errors import UsageError
from highball.common.settings import Scope, Settings, flag
from highball.data_parallel.factory import MODES


def _by_mode(name: str, help: str, **details: Any) -> Any:
    """A flag whose default depends on the mode."""
    modes: dict[str, list[str]] = {}
    for mode, spec in MODES.items():
        if name in spec.defaults:
            settings = spec.sync_settings()
            value = getattr(settings, name)
            shown = str(value).lower() if value is not None else f"{settings.outer_rate(4)} with four replicas"
            modes.setdefault(shown, []).append(mode)
    listed = "; ".join(f"{value} for {', '.join(names)}" for value, names in modes.items())
    return flag(None, f"{help} Default: {listed}.", **details)


@dataclass(frozen=True)
class ReplicaConfig(Settings):
    """Replicas"""

    default_scope = Scope.HOST

    dp_mode: str = flag("allreduce", "How replicas agree.", choices=MODES.keys(), scope=Scope.HOST_AND_SITE)
    train_warmup_steps: int = flag(
        0, "First iterations that run as exact allreduce.", at_least=0, scope=Scope.TRAIN_ONLY
    )
    sync_steps: int | None = _by_mode("sync_steps", "Updates between two syncs of the same weight.", at_least=1)
    outer_lr: float | None = _by_mode(
        "outer_lr", "The global model moves by this times the mean pseudo-gradient.", above=0
    )
    outer_momentum: float | None = _by_mode(
        "outer_momentum", "Nesterov momentum of the outer step.", at_least=0, below=1
    )
    error_decay: float | None = _by_mode(
        "error_decay", "The share of what compression lost that is kept for the next sync.", at_least=0, at_most=1
    )
    sync_fragments: int | None = _by_mode(
        "sync_fragments", "Groups of blocks that sync in turn; at most --sync-steps.", at_least=1, at_most=4096
    )
    sync_delay: int | None = _by_mode(
        "sync_delay",
        "Updates for which a sync travels behind compute, up to the next. At a host, only under --lockstep.",
        at_least=0,
    )
    link_mbit: str | None = flag(
        None, "The link's speed, or `auto` to measure it. Picks the lightest compression that hides behind compute."
    )
    uneven_steps: bool = flag(
        False, "Let a slower replica keep up by taking a smaller batch. Runs then never repeat.", scope=Scope.TRAIN_ONLY
    )

    def check(self) -> None:
        rarely_syncing = [name for name, spec in MODES.items() if spec.defaults.get("sync_steps", 1) > 1]
        if self.uneven_steps and self.dp_mode not in rarely_syncing:
            raise UsageError(f"--uneven-steps needs --dp-mode {', '.join(rarely_syncing)}, not {self.dp_mode}.")
        if self.link_mbit and "quant_bits" not in MODES[self.dp_mode].defaults:
            raise UsageError(f"--link-mbit picks a compression, and {self.dp_mode} has none. Try --dp-mode diloco.")
        _ = self.mbit  # This checks the text.

    @property
    def mbit(self) -> float | None:
        """The given speed of the link, or None if it is absent or to be measured."""
        if self.link_mbit is None or self.link_mbit.lower() == "auto":
            return None
        try:
            if 0 < float(self.link_mbit) < math.inf:
                return float(self.link_mbit)
        except ValueError:
            pass
        raise UsageError(f"--link-mbit is {self.link_mbit!r}, but must be a number above 0, or auto.")


@dataclass(frozen=True)
class CompressionConfig(Settings):
    """Compression"""

    default_scope = Scope.HOST

    quant_bits: int | None = _by_mode(
        "quant_bits",
        "Bits for each value sent; 32 turns quantization off.",
        choices=(*range(1, 9), 32),
        variable="QUANT_BITS",
    )
    topk_ratio: float | None = _by_mode(
        "topk_ratio",
        "Share of the masked values that is sent, largest first.",
        at_least=1e-4,
        at_most=1,
        variable="TOPK_RATIO",
    )
    randomp_ratio: float | None = _by_mode(
        "randomp_ratio",
        "Share of the positions that the mask takes at each sync.",
        above=0,
        at_most=1,
        variable="RANDOMP_RATIO",
        scope=Scope.TRAIN_ONLY,
    )
    quant_bucket_size: int | None = _by_mode(
        "quant_bucket_size", "Values that share a scale.", at_least=1, at_most=65536, variable="QUANT_BUCKET_SIZE"
    )
    quant_stochastic: bool | None = _by_mode(
        "quant_stochastic", "Round at random, without bias.", variable="QUANT_STOCHASTIC"
    )
    random_method: str | None = _by_mode(
        "random_method",
        "How the mask is chosen.",
        choices=("random_rolling", "random_w_replacement", "random_wo_replacement"),
        variable="RANDOM_METHOD",
        scope=Scope.TRAIN_ONLY,
    )
