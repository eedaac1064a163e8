"""`highball`, with Muon's iteration in fp32 on a CPU that lacks bf16 instructions.

There, its bf16 products are some 17 times slower, and take most of a small model's update.
"""

import sys
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks import common
from highball.cli.main import main
from highball.common import compat


class _WithoutBf16(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.bfloat16 else func(*args, **kwargs or {})


def install() -> None:
    original = compat.newton_schulz

    def newton_schulz(matrix: Tensor) -> Tensor:
        with _WithoutBf16():
            return original(matrix)

    if not common.cpu_has_bf16():
        compat.newton_schulz = newton_schulz


if __name__ == "__main__":
    install()
    sys.exit(main(sys.argv[1:]))
