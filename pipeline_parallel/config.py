from dataclasses import dataclass

from highball.settings import Settings, flag


@dataclass(frozen=True)
class PipelineConfig(Settings):
    """Pipeline"""

    pp_mode: str = flag("gpipe", "The order of forward and backward passes.", choices=("gpipe",))
    forward_compress_method: str = flag("none", "Of activations between stages.", choices=("none",))
    backward_compress_method: str = flag("none", "Of their gradients.", choices=("none",))
