import math
from dataclasses import dataclass
from typing import Any

from highball.common.errors import UsageError
from highball.common.settings import Settings, flag

SHARDED_MODES = {"sharded_ps": 1, "zero1": 1, "zero2": 2, "zero3": 3}
EXACT_MODES = ("allreduce", *SHARDED_MODES)

# The settings that each of the other modes reads, with their defaults. docs/research.md says why.
_CODEC: dict[str, Any] = {"quant_bits": 1, "topk_ratio": 1.0, "quant_bucket_size": 128, "quant_stochastic": False}
DEFAULTS: dict[str, dict[str, Any]] = {
    "cocktail_sgd": _CODEC
    | {"quant_bits": 4, "topk_ratio": 0.2, "randomp_ratio": 0.1, "random_method": "random_rolling"}
    | {"sync_steps": 1, "outer_lr": 1.0},
    "local": {"sync_steps": 10},
    "diloco": _CODEC
    | {"quant_bucket_size": 512, "sync_steps": 36, "outer_lr": None, "outer_momentum": 0.4, "error_decay": 0.6}
    | {"sync_fragments": 4, "sync_delay": 3},
    "sparseloco": _CODEC
    | {"topk_ratio": 0.125, "sync_steps": 10, "outer_lr": None, "error_decay": 0.8, "sync_delay": 0},
}
_MOST_REPLICAS_THAT_COUNT = 8  # For the default outer rate: no more are measured.
# What a setting is, in a mode that does not read it.
NEUTRAL: dict[str, Any] = _CODEC | {
    "quant_bits": 32,
    "randomp_ratio": 1.0,
    "random_method": "random_rolling",
    "sync_steps": 1,
    "outer_lr": 1.0,
    "outer_momentum": 0.0,
    "error_decay": 1.0,
    "sync_fragments": 1,
    "sync_delay": 0,
}
COMPRESSED_MODES = tuple(DEFAULTS)
RARELY_SYNCING_MODES = ("local", "diloco", "sparseloco")
MODE_NAMES = [*EXACT_MODES, *COMPRESSED_MODES]  # `register_mode` adds to it.


def _by_mode(name: str, help: str, **details: Any) -> Any:
    modes: dict[str, list[str]] = {}
    for mode, defaults in DEFAULTS.items():
        if name in defaults:
            shown = "by the replicas" if defaults[name] is None else str(defaults[name]).lower()
            modes.setdefault(shown, []).append(mode)
    listed = "; ".join(f"{value} for {', '.join(names)}" for value, names in modes.items())
    return flag(None, f"{help} Default: {listed}.", **details)


@dataclass(frozen=True)
class ReplicaConfig(Settings):
    """Replicas"""

    dp_mode: str = flag("allreduce", "How replicas agree.", choices=MODE_NAMES)
    train_warmup_steps: int = flag(0, "First iterations that run as exact allreduce.", at_least=0)
    sync_steps: int | None = _by_mode("sync_steps", "Updates between syncs.", at_least=1)
    outer_lr: float | None = _by_mode("outer_lr", "The shared model moves by this times the mean change.", above=0)
    outer_momentum: float | None = _by_mode("outer_momentum", "Nesterov's, on that move.", at_least=0, below=1)
    error_decay: float | None = _by_mode(
        "error_decay", "The share of what compression lost that is kept for the next sync.", at_least=0, at_most=1
    )
    sync_fragments: int | None = _by_mode(
        "sync_fragments", "Groups of blocks that sync in turn; at most --sync-steps.", at_least=1
    )
    sync_delay: int | None = _by_mode(
        "sync_delay", "Updates for which a sync travels behind compute; at most until the next starts.", at_least=0
    )
    link_mbit: str | None = flag(
        None, "The link's speed, or `auto` to measure it. Picks the lightest compression that hides behind compute."
    )
    uneven_steps: bool = flag(False, "Let a slower replica take fewer updates between syncs. Runs then never repeat.")

    def check(self) -> None:
        if self.uneven_steps and self.dp_mode not in RARELY_SYNCING_MODES:
            raise UsageError(f"--uneven-steps needs --dp-mode {', '.join(RARELY_SYNCING_MODES)}, not {self.dp_mode}.")
        if self.link_mbit and "quant_bits" not in DEFAULTS.get(self.dp_mode, {}):
            raise UsageError(f"--link-mbit picks a compression, and {self.dp_mode} has none. Try --dp-mode diloco.")
        _ = self.mbit

    @property
    def mbit(self) -> float | None:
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
    )


@dataclass(frozen=True)
class SyncRule:
    """The settings of a sync, with the mode's defaults filled in."""

    quant_bits: int
    topk_ratio: float
    randomp_ratio: float
    quant_bucket_size: int
    quant_stochastic: bool
    random_method: str
    sync_steps: int
    outer_lr: float | None
    outer_momentum: float
    error_decay: float
    sync_fragments: int
    sync_delay: int

    def outer_rate(self, replicas: int) -> float:
        """The mean of N noisy changes is shorter than one of them, so by default the rate makes up for that.

        With momentum μ, a steady change is multiplied by rate / (1 − μ): 1 for one replica, and about 2.3 for four.
        """
        if self.outer_lr is not None:
            return self.outer_lr
        return round((1 - self.outer_momentum) * min(replicas, _MOST_REPLICAS_THAT_COUNT) ** 0.6, 2)

    def hiding_updates(self, mode: str) -> int:
        """The updates whose compute hides a sync. cocktail_sgd has no --sync-delay, and always uses one."""
        return 1 if mode == "cocktail_sgd" else self.sync_delay

    @classmethod
    def of(cls, mode: str, **given: Any) -> "SyncRule":
        """Settings that are None, or that the mode does not read, are passed over."""
        defaults = DEFAULTS.get(mode, {})
        chosen = {name: value for name, value in given.items() if name in defaults and value is not None}
        rule = NEUTRAL | defaults | chosen
        rule["sync_fragments"] = min(rule["sync_fragments"], rule["sync_steps"])
        rule["sync_delay"] = min(rule["sync_delay"], rule["sync_steps"] // rule["sync_fragments"])
        for name in ("sync_fragments", "sync_delay"):
            if chosen.get(name, 0) > rule[name]:
                raise UsageError(
                    f"--{name.replace('_', '-')} is {chosen[name]}, but with --sync-steps {rule['sync_steps']} "
                    f"it can be at most {rule[name]}."
                )
        return cls(**rule)
