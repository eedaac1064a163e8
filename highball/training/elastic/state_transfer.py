"""Bringing a newcomer up to date. It gets a snapshot of the shared state while the others train on, and then replays
the syncs that it has missed, which are small. Each rank is served by its counterpart in one donor replica."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from highball.comm.control.messages import from_json, to_json
from highball.comm.control.rendezvous import Rendezvous
from highball.comm.membership.commit import CommitResult, open_group
from highball.comm.membership.membership import Membership
from highball.comm.membership.messages import Role
from highball.comm.transport.group import Group
from highball.common.errors import PeerError
from highball.data_parallel.mode import ERROR, LOCAL, RESIDUAL, SNAPSHOT
from highball.data_parallel.outer.outer_sync import Replay, SteppingAlone
from highball.optimizer.stateful import TensorShard
from highball.training.elastic.channel import Item, Receiver, Sender
from highball.training.run import Run

_PARCELS_BEFORE_READY = 2  # The first holds all that piled up behind the snapshot.


def shared_pieces(run: Run) -> list[TensorShard]:
    shards = run.mode.tensor_shards() + run.model.constants()
    return [shard for shard in shards if shard.kind not in (LOCAL, ERROR, RESIDUAL, SNAPSHOT)]


def _pair(membership: Membership, attempt: int, donor: int, newcomer: int) -> Group:
    topology = membership.topology
    ranks = [topology.rank_at(replica, topology.position) for replica in (donor, newcomer)]
    return open_group(membership, "state transfer", f"join/{newcomer}", str(attempt), ranks, lambda: False)


def start_serving(
    run: Run, membership: Membership, newcomer: int, attempt: int, has_stalled: Callable[[int], bool]
) -> Sender:
    facts = {
        "step": run.progress.step,
        "update": run.progress.update,
        "data": run.data.train.position(),
        "updater": run.mode.updater.state(),
        "mode": run.mode.state(),
    }
    snapshot = [shard.tensor.to("cpu", copy=True) for shard in shared_pieces(run)]
    return Sender(
        lambda: _pair(membership, attempt, membership.topology.replica, newcomer),
        (facts, snapshot),
        lambda: (
            newcomer in membership.view.in_role(Role.JOINING, Role.READY, Role.MEMBER) and not has_stalled(newcomer)
        ),
    )


def bulletin(run: Run, verdict: CommitResult, donors: dict[int, int], replays: list[Replay]) -> Item:
    """Where the run stands between two updates, and the syncs since the last bulletin."""
    progress = run.progress
    facts = {
        "clock": [progress.step, progress.update, progress.tokens],
        "mode": run.mode.state(),
        "verdict": to_json(verdict),
        "donors": list(donors.items()),
        "replays": [facts for facts, _ in replays],
    }
    return facts, [message.cpu() for _, merged in replays for message in merged]


class Newcomer:
    def __init__(self, run: Run, membership: Membership, rendezvous: Rendezvous, attempt: int, donor: int) -> None:
        self._run, self._membership, self._rendezvous, self._donor = run, membership, rendezvous, donor
        self._group = _pair(membership, attempt, donor, membership.topology.replica)
        state_bytes = sum(chunk.length for chunk in run.model.weights.chunks) * 24
        self._receiver = Receiver(self._group, 4 * state_bytes + (256 << 20), self._note_progress)
        self._unread: deque[Item] = deque()
        self._parcels = self._followed = 0
        self._latest: dict[str, Any] = {}

    def catch_up(self) -> tuple[CommitResult, dict[int, int]]:
        """Returns once this replica is a member, and stands where the others do."""
        run, membership = self._run, self._membership
        facts = self._receiver.first(self._targets)
        run.mode.updater.restore(facts["updater"])
        run.data.train.seek(facts["data"])
        run.progress.update = facts["update"]
        while not (
            membership.quorum and self._latest and self._latest["verdict"]["applied"] >= membership.quorum.committed
        ):
            self._follow()
            if self._parcels >= _PARCELS_BEFORE_READY and not self._unread:
                with membership.changed:
                    if not membership.quorum and membership.status.role != Role.READY:
                        membership.post(role=Role.READY, source=self._donor)
        furthest = max(self._rendezvous.gather("caught up", self._followed))
        while self._followed < furthest:
            self._follow()
        self._group.abort()
        run.mode.fall_in(self._latest["mode"])
        run.mode.publish()
        return from_json(CommitResult, self._latest["verdict"]), dict(self._latest["donors"])

    def _targets(self, facts: dict[str, Any]) -> list[Tensor]:
        run = self._run
        run.mode.prepare_resume(facts["mode"])
        return [shard.tensor for shard in shared_pieces(run)]

    def _note_progress(self) -> None:
        self._membership.status.join_progress += 1

    def _follow(self) -> None:
        run = self._run
        self._note_progress()
        if not self._unread:
            self._unread.extend(self._receiver.parcel(0.02))
            self._parcels += bool(self._unread)
            if not self._unread:
                return
        self._latest, messages = self._unread.popleft()
        self._followed += 1
        for replay in self._latest["replays"]:
            if not isinstance(run.mode, SteppingAlone):
                raise PeerError("The donor sent a compressed sync, which this mode does not have.")
            run.mode.replay(replay, messages[: replay["owners"]])
            messages = messages[replay["owners"] :]
        for _ in range(run.progress.update, self._latest["clock"][1]):
            run.data.train.take(run.config.sequences_per_update)
        run.progress.step, run.progress.update, run.progress.tokens = self._latest["clock"]
