from collections.abc import Callable

from highball.data_parallel.allreduce import AllReduce
from highball.data_parallel.cocktail_sgd import CocktailSGD
from highball.data_parallel.mode import Context, Mode
from highball.data_parallel.sharded_ps import ShardedPS

MODES: dict[str, Callable[[Context], Mode]] = {
    "allreduce": AllReduce,
    "sharded_ps": ShardedPS,
    "cocktail_sgd": CocktailSGD,
}


def create_mode(name: str, context: Context) -> Mode:
    """A lone replica has nobody to agree with, and every mode is then the plain step."""
    return MODES[name if context.groups.data.size > 1 else "allreduce"](context)
