"""How a replica enters an elastic job: it starts the run with those that are ready, or joins the run under way."""

import logging
import os
import secrets
import time
from typing import Any

import torch

from highball.comm.control.liveness import Probe, nat_explanation, probe
from highball.comm.control.messages import from_json, to_json
from highball.comm.control.rendezvous import Rendezvous, differences
from highball.comm.control.topology import this_machine
from highball.comm.membership.commit import CommitResult
from highball.comm.membership.membership import Membership
from highball.comm.membership.messages import Quorum, RankInfo, Role, StartingPoint
from highball.comm.transport.groups import device_kind
from highball.common.background import Periodic
from highball.common.digests import checksum, digest_of_json
from highball.common.errors import PeerError, RunHasEnded, UsageError
from highball.common.logs import ANY_RANK
from highball.common.retry import WaitNotice, backoff_seconds
from highball.training.checkpoints.saver import Saver
from highball.training.config.run_config import Config
from highball.training.elastic.state_transfer import JoiningReplica, shared_shards
from highball.training.state import RunState

log = logging.getLogger(__name__)

_NOTICE_SECONDS = 10.0
_SOURCES_GONE = "The replicas that this one was about to join are gone."


def live_run(config: Config, membership: Membership, rendezvous: Rendezvous, saver: Saver) -> StartingPoint | None:
    """Where the live run started, if there is one to join. A checkpoint need then not be read.

    There is none to join if this replica's checkpoint is of the same run, and further on: the others then join it.
    """

    def news() -> list[Quorum | None] | None:
        view = membership.view
        posted = membership.posted
        if view.live(posted):
            return [posted]
        return None if view.present(posted) else [None]

    (quorum,) = membership.wait_for(news, "news of the other replicas")
    own = [quorum.starting_point, membership.view.step_of(quorum)] if quorum else None
    seen, checkpoints = zip(*rendezvous.gather("live", to_json([own, saver.newest_checkpoint()])), strict=True)
    if not any(seen):
        return None
    posted_point, live_step = next(filter(None, seen))
    point = from_json(StartingPoint, posted_point)
    saved_step, saved_run = max(filter(None, checkpoints), default=(0, None))
    chosen = (point.link_choice or {}).get("chosen")
    if saved_run == point.run_id and saved_step > live_step + _lead_allowed(config, chosen):
        log.info(
            "The checkpoint at step %d is ahead of the others, at step %d. They will join it.", saved_step, live_step
        )
        return None
    return point


def enter(
    state: RunState,
    saver: Saver,
    settings: dict[str, Any],
    device: torch.device,
    membership: Membership,
    rendezvous: Rendezvous,
    must_join: bool,
) -> tuple[CommitResult, dict[int, int]]:
    """Start the run or join it. Returns the last commit, and the source replica of each open attempt to join.

    A replica that found a live run, and so read no checkpoint, `must_join`.
    """
    config = state.config
    history = state.history
    settings_digest = digest_of_json(sorted(settings.items()))
    device_digest = digest_of_json(device_kind(device, config.memory.where, membership.topology.rank))[:8]
    membership.post(info=RankInfo(settings_digest, device_digest, _outputs(config, saver)))
    remembered = rendezvous.gather("remembered", saver.notes.remembered_run(settings_digest))[0]
    if remembered and not state.progress.step:
        history.run_id = remembered
    lead_allowed = _lead_allowed(config, history.chosen_for_link(config))
    membership.describe_run(settings, lead_allowed, may_have_survivors=bool(remembered or state.progress.step))
    if membership.has_ended_before():
        raise RunHasEnded(
            f"This run has already ended at the store on {membership.store.where}, so there is nothing to train. "
            "To start a new run there, give it another --job-id, or restart the store."
        )
    own_point = None if must_join else _starting_point(state, rendezvous)
    if own_point:
        membership.post(role=Role.WAITING, starting_point=own_point)
    quorum = _wait_for_a_run(membership, may_start=own_point is not None)
    point = quorum.starting_point
    # A replica that came later just joins. It has a point of its own too, if it was the first to reach a new store.
    if own_point and membership.status.process_id in quorum.passed_over:
        _compare_first_weights(state, own_point, point)
    _refuse_other_runs_folder(saver, point, membership.view.step_of(quorum))
    _adopt(point, state)
    saver.notes.remember_run(point.run_id, settings_digest)
    if membership.first_quorum:
        return CommitResult(membership.first_quorum, [], 0, []), {}
    return _join(state, membership, rendezvous)


def _adopt(point: StartingPoint, state: RunState) -> None:
    """Take over what the run decided when it started."""
    history = state.history
    history.run_id = point.run_id
    history.link = point.link_choice
    history.imported = point.imported
    history.data = point.data_rules
    history.sync_defaults = point.sync_defaults
    history.model_commits |= point.model_commits or {}
    data_parallel = state.data_parallel
    data_parallel.change_settings(history.sync_settings(state.config))
    # These depend on where the run was resumed, if the accumulation changed there.
    data_parallel.optimizer.schedule_length = point.schedule_length
    if data_parallel.local:
        data_parallel.local.first_update = point.exact_updates


def _lead_allowed(config: Config, link_choice: dict[str, Any] | None) -> int:
    """The steps by which a replica may be ahead of the others when it leaves: up to one sync interval."""
    settings = config.mode.sync_settings(**(link_choice or {}) | config.given_sync_flags)
    return (settings.sync_steps + 2) * config.batch.gradient_accumulate_step


def _outputs(config: Config, saver: Saver) -> dict[str, str | None]:
    """What this rank could write to. Of the members that share one of these, the longest serving writes it."""
    machine = this_machine()
    outputs = {"terminal": digest_of_json([machine.network, os.getppid()])[:8], "disk": saver.disk}
    if config.topology.position == 0:
        metrics = config.tracking.metrics_file
        path = metrics and os.path.realpath(os.path.expanduser(metrics))
        outputs |= {"metrics": digest_of_json([machine.name, machine.kernel, path])[:8], "wandb": ""}
    return outputs


def _starting_point(state: RunState, rendezvous: Rendezvous) -> StartingPoint:
    data_parallel = state.data_parallel
    alike = [shard for shard in shared_shards(state) if shard.replica is None]
    sums = [checksum(shard.tensor.cpu().view(torch.uint8).numpy().data) for shard in alike]
    all_sums = rendezvous.gather("digests", digest_of_json(sums))
    counters = {key: value for key, value in (data_parallel.state_dict()["mode"] or {}).items() if key != "tokens"}
    return StartingPoint(
        step=state.progress.step,
        digest=digest_of_json([all_sums, counters, state.progress.update, state.data.position()]),
        run_id=state.history.run_id,
        link_choice=state.history.link,
        imported=state.history.imported,
        data_rules=state.history.data,
        sync_defaults=state.history.sync_defaults,
        model_commits=state.history.model_commits,
        lora_identity=state.model.settings.lora_identity(),
        choices=state.config.choices(),
        schedule_length=data_parallel.optimizer.schedule_length,
        exact_updates=data_parallel.local.first_update if data_parallel.local else 0,
    )


def _wait_for_a_run(membership: Membership, may_start: bool) -> Quorum:
    """Return the quorum that this replica has started, or the live one that it must join."""
    notice = WaitNotice(_NOTICE_SECONDS)
    while not membership.quorum:
        membership.wait_for_heartbeat()
        with membership.changed:
            view = membership.view
            posted = membership.posted
        if membership.run_has_ended:
            raise RunHasEnded
        if posted and view.is_ending(posted):
            continue  # A run with other settings is about to make way.
        live = view.live(posted)
        for replica in (live or view.in_role(Role.WAITING))[:1]:
            _compare_settings(membership, replica)
        is_outsider = posted and not posted.has(membership.topology.rank, membership.status.process_id)
        if live and posted and is_outsider and not membership.precedence.is_ahead_of(posted):
            return posted
        if not (may_start or view.present(posted)):
            raise PeerError(_SOURCES_GONE)
        if membership.topology.position == 0:
            ready = view.in_role(Role.WAITING)
            missing = ", ".join(str(replica) for replica in range(view.topology.replicas) if replica not in ready)
            notice.show(f"Waiting for replicas: {missing} not ready, and --min-replicas is {membership.config.least}.")
    return membership.quorum


def _compare_settings(membership: Membership, replica: int) -> None:
    if membership.view.first_status(replica).info.settings == membership.status.info.settings:
        return
    if theirs := membership.settings_of(replica):
        raise differences(theirs, membership.topology.rank_at(replica), membership.settings, membership.topology.rank)


def _compare_first_weights(state: RunState, own: StartingPoint, chosen: StartingPoint) -> None:
    """Random weights may differ in their last bit between CPUs. Among loaded ones, a race would pick the model."""
    loaded = state.config.model.load_pretrained_model and not state.config.model.lora_rank
    if loaded and own.step == chosen.step == 0 and own.digest != chosen.digest:
        raise UsageError(
            f"Replica {state.config.topology.replica} has other weights under --model-name than the replicas that it "
            "started with. Give all the same files."
        )


def _refuse_other_runs_folder(saver: Saver, point: StartingPoint, live_step: int) -> None:
    newest = saver.newest_checkpoint()
    if newest and newest[1] != point.run_id:
        raise UsageError(
            f"--checkpoint-path holds step {newest[0]} of another run than the one that the other replicas train, at "
            f"step {live_step}. To go on from here, stop them and start this replica first. "
            "To join them, move the checkpoints away."
        )


def _present_sources(membership: Membership) -> list[int]:
    if membership.run_has_ended:
        raise RunHasEnded
    present = membership.view.present(membership.posted)
    if not present:
        raise PeerError(_SOURCES_GONE)
    return present


def _wait_until_connectable(membership: Membership) -> None:
    """Wait until this rank and every member can connect to each other. Joining sooner would hold them all up."""
    membership.post(role=Role.PROBING, starting_point=None)
    notice = WaitNotice(0)
    failures = 0
    while True:
        membership.wait_for_heartbeat()
        view = membership.view
        members = {
            r: view.statuses[r]
            for replica in _present_sources(membership)
            for r in view.topology.ranks_of(replica)
            if r in view.statuses
        }
        listeners = {rank: status.listener for rank, status in members.items()}
        inbound = {rank: status.reached.get(membership.status.process_id) for rank, status in members.items()}
        if None in inbound.values():
            continue
        outbound = probe(listeners, membership.config.heartbeat_timeout)
        if all(inbound.values()) and all(outcome is Probe.ACCEPTED for outcome in outbound.values()):
            return
        failures += 1
        if failures > 1:
            notice.show(_describe_failure(membership, listeners, inbound, outbound))
        time.sleep(backoff_seconds(failures + 2, 3))


def _describe_failure(
    membership: Membership, listeners: dict[int, Any], inbound: dict[int, Any], outbound: dict[int, Probe]
) -> str:
    reached = [listeners[rank] for rank, outcome in outbound.items() if outcome is Probe.ACCEPTED]
    firewall = "Ranks connect to each other on any port: open the firewall, set --net-interface, or use a VPN."
    if nat := nat_explanation(membership.address, reached):
        return f"Waiting to join. This machine {nat}"
    for rank, outcome in outbound.items():
        if outcome is not Probe.ACCEPTED:
            target = f"rank {rank} ({listeners[rank][0]})"
            return f"Waiting to join. This rank cannot connect to {target}: {outcome.value}. {firewall}"
    rank = next(rank for rank, reached_us in inbound.items() if not reached_us)
    return f"Waiting to join. Rank {rank} cannot connect to this machine ({membership.address}). {firewall}"


def _join(state: RunState, membership: Membership, rendezvous: Rendezvous) -> tuple[CommitResult, dict[int, int]]:
    topology = membership.topology
    _wait_until_connectable(membership)
    attempt = rendezvous.gather("attempt", 1 + secrets.randbelow(2**31 - 1))[0]
    membership.post(role=Role.JOINING, join_attempt=attempt)

    def serving_replica() -> list[int]:
        membership.status.join_progress += 1  # Until a source is chosen, it is the members that take their time.
        statuses = membership.view.statuses
        ranks = [topology.rank_at(replica, topology.position) for replica in _present_sources(membership)]
        return [topology.replica_of(rank) for rank in ranks if rank in statuses and attempt in statuses[rank].serving]

    source = membership.wait_for(serving_replica, "a replica to send its state")[0]
    if topology.position == 0:
        log.info("Taking the state from replica %d.", source, extra=ANY_RANK)
    watchdog = _SourceWatchdog(membership, source)
    try:
        return JoiningReplica(state, membership, rendezvous, attempt, source).catch_up()
    except PeerError:
        time.sleep(1)  # A source that is past its last update hangs up before its news arrives.
        if membership.run_has_ended:
            raise RunHasEnded from None
        raise
    finally:
        watchdog.stop()


class _SourceWatchdog(Periodic):
    """A silent source would hold a transfer up for the whole of --timeout."""

    def __init__(self, membership: Membership, source: int) -> None:
        self._membership = membership
        self._source = source
        self._checks_failed = 0
        super().__init__("source watchdog", 0.25, self._check)

    def _check(self) -> None:
        membership = self._membership
        if membership.run_has_ended and not membership.quorum:
            raise RunHasEnded
        view = membership.view
        listener = view.statuses[view.topology.rank_at(self._source, view.topology.position)].listener
        gone = self._source not in view.present(membership.posted)
        reachable = not gone and probe({0: listener}, membership.config.heartbeat_timeout)[0] is Probe.ACCEPTED
        self._checks_failed = 0 if reachable else self._checks_failed + (1 if gone else 3)
        if self._checks_failed >= 6 and not self.stopped:
            raise PeerError(f"Replica {self._source}, whose state this one was taking, is gone or out of reach.")
