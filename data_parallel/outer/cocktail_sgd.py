"""CocktailSGD (Wang et al., ICML 2023): replicas step alone, and trade compressed differences while they compute.

Each replica has its own weights x and a copy of the shared weights g, and keeps an error e for the shard it owns.
A sync starts when a step ends, and runs behind the next forward and backward:

    1. c = compress(x − g); shard j of c goes to owner j.
    2. The owner forms s = mean(c) + e, and sends ŝ = compress(s) to all.

When backward is done:

    3. x += ηŝ − c,  g += ηŝ,  e = s − ŝ.
    4. Clip, and step x with the replica's own gradient.

g is bit-identical on all replicas. With the paper's η = 1, a sync leaves mean(x) + e unchanged.
"""

from torch import Tensor

from highball.data_parallel.messages import Tally
from highball.data_parallel.mode import Outcome
from highball.data_parallel.outer.outer_sync import SteppingAlone
from highball.data_parallel.outer.peer_aggregator import Sync, Vector


class CocktailSGD(SteppingAlone):
    def _update_alone(self, update: int, loss: Tensor, tokens: int) -> Outcome:
        self._take_sync()
        step = self._step(update, loss)
        self._updates_since_sync += 1
        if self._updates_since_sync < self.rule.sync_steps:
            return self._without_sync(step)
        self._updates_since_sync = 0
        return self._with_sync(step, Tally(step.loss, tokens))

    def _difference(self) -> tuple[Vector, Vector]:
        return self.x, self.g

    def _apply(self, sync: Sync) -> None:
        sync.add_sent(-1.0, self.x)
        sync.add_merged(self.rule.outer_rate(len(sync.merged)), self.x, self.g)
