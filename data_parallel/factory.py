from collections.abc import Callable

from highball.data_parallel.config import SHARDED_MODES
from highball.data_parallel.gradient.allreduce import AllReduce
from highball.data_parallel.gradient.zero import Zero
from highball.data_parallel.mode import Context, Mode
from highball.data_parallel.outer.cocktail_sgd import CocktailSGD
from highball.data_parallel.outer.diloco import DiLoCo
from highball.data_parallel.outer.sparseloco import SparseLoCo

MODES: dict[str, Callable[[Context], Mode]] = {
    "allreduce": AllReduce,
    **dict.fromkeys(SHARDED_MODES, Zero),
    "cocktail_sgd": CocktailSGD,
    "local": DiLoCo,
    "diloco": DiLoCo,
    "sparseloco": SparseLoCo,
}


def create_mode(name: str, context: Context) -> Mode:
    """A lone replica has nobody to agree with, and every mode is then the plain step, but for what it offloads."""
    lone = context.groups.data.size == 1 and not context.consensus.elastic and not context.weights.sharding.level
    return MODES["allreduce" if lone else name](context)
