"""What a DP mode is: everything from "gradients are ready" to "parameters are updated", with its own state."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from highball.comm.membership.transactions import Transactions
from highball.comm.transport.groups import Groups
from highball.data_parallel.config import SyncRule
from highball.optimizer.chunks import Chunk
from highball.optimizer.config import OptimizerConfig
from highball.optimizer.flat import FlatWeights
from highball.optimizer.loss_scale import LossScale
from highball.optimizer.offload import Cache
from highball.optimizer.stateful import TensorShard
from highball.optimizer.step import OptimizerStep, StepResult

# Kinds of piece.
WEIGHTS = "weights"  # The model that all replicas share.
LOCAL = "local"  # One replica's own weights.
ERROR = "error"  # What compression has not delivered yet: the true model is mean(LOCAL) + ERROR.
FINAL = "final"  # That sum, where the run has ended.
OUTER_MOMENTUM = "outer_momentum"
RESIDUAL = "residual"  # What a replica's compression has not sent yet, where that is kept outside its weights.
SNAPSHOT = "snapshot"  # A replica's weights when the sync in flight began.


@dataclass(frozen=True)
class Context:
    weights: FlatWeights
    groups: Groups
    consensus: Transactions
    scale: LossScale
    optimizer: OptimizerConfig
    rule: SyncRule
    total_updates: int
    exact_updates: int
    seed: int
    replica: int = 0
    nominal_tokens: int = 1  # In an update of one replica, counted or not.
    overlap: bool = True
    uneven: bool = False
    cache: Cache | None = None


def copies(kind: str, vector: Mapping[Chunk, Tensor]) -> list[TensorShard]:
    return [
        tensor_shard
        for chunk, flat in vector.items()
        for tensor_shard in chunk.whole().tensor_shards(kind, flat, copied=True)
    ]


class Shared(NamedTuple):
    """What an update's sync brought, and what it cost this rank."""

    loss: float
    bytes_sent: int


class Outcome(NamedTuple):
    step: StepResult
    shared: Future[Shared]  # A sync in the background resolves this later; logging never waits for it.


class Mode(ABC):
    def __init__(self, context: Context) -> None:
        self.context, self.groups, self.chunks = context, context.groups, context.weights.chunks
        self.updater = OptimizerStep(
            context.optimizer, context.total_updates, context.scale, context.groups, self.chunks
        )
        self._bytes_before = 0

    @property
    def masters(self) -> dict[Chunk, Tensor]:
        return {chunk: chunk.master for chunk in self.chunks}

    @property
    def bytes_this_update(self) -> int:
        return self.groups.data.bytes_sent - self._bytes_before

    @property
    def exact(self) -> bool:
        """Whether the replicas take the next update together. If so, its loss is the mean over all their tokens."""
        return True

    @property
    def replicas_at_work(self) -> float:
        return self.context.consensus.members

    def begin_update(self, update: int) -> bool:
        """False if this replica is to `sit_out` the update."""
        self._bytes_before = self.groups.data.bytes_sent
        return True

    def sit_out(self, update: int) -> Outcome:
        raise NotImplementedError

    @abstractmethod
    def gradient_ready(self, chunk: Chunk) -> None:
        """Called once for each chunk and update, during backward, in the same order on every replica."""

    @abstractmethod
    def finish_update(self, update: int, loss: Tensor, tokens: int) -> Outcome:
        """Step the master weights, and `publish` them. `loss` is this rank's share of a mean over `tokens`."""

    def publish(self) -> None:
        """Bring the weights that forward reads up to date with the masters."""
        self.context.weights.publish()

    @contextmanager
    def shared_model(self) -> Iterator[None]:
        """Inside, the stage computes with the model that all replicas share, and the data group is idle."""
        yield

    def finish(self) -> int:
        """End the run: from here on, the shared model is the one to export. Returns the bytes that this sent."""
        return 0

    @abstractmethod
    def tensor_shards(self) -> list[TensorShard]:
        """Live views of every tensor of the state. A checkpoint reads them, and a resume writes into them."""

    def state(self) -> dict[str, Any] | None:
        """As JSON, what else a compressed mode needs in order to go on. None while the replicas are identical."""
        return None

    def prepare_resume(self, state: dict[str, Any] | None) -> None:  # noqa: B027
        """Make `pieces` those that went with `state`."""

    def resume(self, update: int) -> None:  # noqa: B027
        """Go on from the state now in `pieces`, with `update` next."""

    def prepare_emergency_save(self, exiting: bool) -> None:  # noqa: B027
        """If the process is `exiting`, apply a sync that has finished, so that it is not lost."""

    def settle(self) -> None:  # noqa: B027
        """Apply any sync that is in flight."""

    def fall_in(self, state: dict[str, Any] | None) -> None:  # noqa: B027
        """Join a live run at this `state`, with the shared model and nothing of this replica's own."""

    def close(self) -> None:  # noqa: B027
        """End any thread."""
