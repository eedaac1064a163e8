from dataclasses import dataclass

from highball.settings import Settings, flag

SHARDED_MODES = {"sharded_ps": 1, "zero1": 1, "zero2": 2, "zero3": 3}
EXACT_MODES = ("allreduce", *SHARDED_MODES)
COMPRESSED_MODES = ("cocktail_sgd",)


@dataclass(frozen=True)
class ReplicaConfig(Settings):
    """Replicas"""

    dp_mode: str = flag("allreduce", "How replicas agree.", choices=EXACT_MODES + COMPRESSED_MODES)
    train_warmup_steps: int = flag(0, "First iterations that run as exact allreduce.", at_least=0)
    sync_steps: int = flag(1, "Updates between compressed syncs.", at_least=1)


@dataclass(frozen=True)
class CompressionConfig(Settings):
    """Compression"""

    quant_bits: int = flag(
        4, "Bits for each value sent; 32 turns quantization off.", choices=(*range(1, 9), 32), variable="QUANT_BITS"
    )
    topk_ratio: float = flag(
        0.2, "Share of the masked values that is sent, largest first.", at_least=1e-4, at_most=1, variable="TOPK_RATIO"
    )
    randomp_ratio: float = flag(
        0.1, "Share of the positions that the mask takes at each sync.", above=0, at_most=1, variable="RANDOMP_RATIO"
    )
    quant_bucket_size: int = flag(
        128, "Values that share a scale.", at_least=1, at_most=65536, variable="QUANT_BUCKET_SIZE"
    )
    quant_stochastic: bool = flag(False, "Round at random, without bias.", variable="QUANT_STOCHASTIC")
    random_method: str = flag(
        "random_rolling",
        "How the mask is chosen.",
        choices=("random_rolling", "random_w_replacement", "random_wo_replacement"),
        variable="RANDOM_METHOD",
    )
