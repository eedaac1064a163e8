"""The one way in which a run's state leaves a rank: for a checkpoint, for a replica that joins, or for a host."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from highball.comm.transport.shard_spec import ShardSpec

# The kinds of tensor, beside the optimizer's own. Checkpoints store these names.
WEIGHTS = "weights"  # The global model, which all replicas share.
LOCAL = "local"  # One worker's own weights, in a local-update mode.
ERROR = "error"  # An aggregator's error feedback. The best single model is mean(LOCAL) + ERROR.
FINAL = "final"  # That model, once the run has ended.
SNAPSHOT = "snapshot"  # A worker's weights when the sync in flight began.
MODE_STATE = "mode_state"  # The state of a user's GradientMode.
CONSTANT = "constant"  # What training never changes, but an export needs.
FILE = "file"  # The bytes of a config or tokenizer file.
KINDS = (WEIGHTS, LOCAL, ERROR, FINAL, SNAPSHOT, MODE_STATE, CONSTANT, FILE)


class TensorShard(NamedTuple):
    """A flat range of one named tensor, from element `start`. State is saved, loaded and sent in these.

    The name is the Hugging Face name of a parameter, so a shard means the same in every layout.
    """

    kind: str
    name: str
    start: int
    tensor: Tensor
    replica: int | None = None  # Set where each replica has a version of its own.
    replicated: bool = False  # Every replica holds this very shard, so one replica for each disk saves it.
    shard_spec: ShardSpec | None = None  # If set, `start` counts within this tensor-parallel shard of the tensor.


class Stateful(Protocol):
    """A component with state. To restore it, call `load_state_dict`, and then fill the tensors of `tensor_shards`."""

    def state_dict(self) -> dict[str, Any]:
        """Return all the state that is not a tensor, as JSON values."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over such state, and allocate the tensors that go with it."""

    def tensor_shards(self) -> list[TensorShard]:
        """Return live views of all the state's tensors."""
