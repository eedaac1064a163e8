"""How a replica enters an elastic job: its ranks find each other, and it then founds the run or joins it."""

import contextlib
import dataclasses
import logging
import os
import secrets
import socket
import threading
import time
from typing import Any

import torch

from highball.comm.addresses import free_url
from highball.comm.elastic.membership import Membership
from highball.comm.elastic.roll import JOINING, LOADING, WAITING, Epoch
from highball.comm.elastic.voting import Verdict
from highball.comm.elastic.watch import knock
from highball.comm.rendezvous import Rendezvous, differences
from highball.comm.topology import device_kind
from highball.digests import checksum, digest_of_json
from highball.errors import HighballError, PeerError, UsageError
from highball.logs import ANY_RANK
from highball.text import named_ranks
from highball.training.config import Config
from highball.training.elastic.handover import Newcomer, shared_pieces
from highball.training.run import Run

log = logging.getLogger(__name__)

_NOTICE_SECONDS = 10.0


class RunHasEnded(Exception):
    """The others finished while this replica was on its way."""


def meet_siblings(config: Config, membership: Membership) -> Rendezvous:
    """A replica's ranks have a store of their own, on the first of them, which lives and dies with the replica."""
    layout, network = config.layout, config.network
    ranks = membership.roll.ranks_of(layout.replica)
    membership.wait_for(
        lambda: membership.rank in membership.roll.alive, f"the store on {membership.board.where}", network.timeout
    )

    def all_loading() -> list[str] | None:
        roll = membership.roll
        return [roll.statuses[rank].id for rank in ranks] if layout.replica in roll.in_role(LOADING) else None

    def invited() -> list[Any] | None:
        first = membership.roll.statuses.get(ranks[0])
        return first.home if first and membership.status.id in first.home else None

    if layout.width > 1:
        whom = f"{named_ranks(set(ranks) - {membership.rank})}, of the same replica"
        if membership.rank == ranks[0]:
            membership.post(
                home=[free_url(membership.address), *membership.wait_for(all_loading, whom, network.timeout)]
            )
        url, *ids = membership.wait_for(invited, whom, network.timeout)
        membership.siblings = {rank: id for rank, id in zip(ranks, ids, strict=True) if rank != membership.rank}
        network = dataclasses.replace(network, dist_url=url)
    return Rendezvous(network, membership.rank - ranks[0], layout.width, secret=membership.secret, first=ranks[0])


def live_run(membership: Membership, rendezvous: Rendezvous) -> dict[str, Any] | None:
    """The offer that it was founded with, if a run is under way. A checkpoint need then not be read."""

    def known() -> list[Any] | None:
        roll, present = membership.roll, membership.roll.present(membership.posted)
        beating = any(replica * roll.width in roll.alive for replica in present)
        return [membership.posted.offer] if beating and membership.posted else None if present else [None]

    (offer,) = membership.wait_for(known, "news of the others", membership.timeout)
    return next(filter(None, rendezvous.gather("live", offer)), None)


def enter(run: Run, membership: Membership, rendezvous: Rendezvous, may_found: bool) -> tuple[Verdict, dict[int, int]]:
    settings = run.settings
    about = {
        "settings": digest_of_json(sorted(settings.items())),
        "device": digest_of_json(device_kind(run.executor.device, run.config.memory.where, membership.rank))[:8],
        "duties": _duties(run),
    }
    membership.post(about=about)
    membership.settings = settings
    with contextlib.suppress(PeerError):  # It is posted again with each new connection.
        membership.board.put(f"settings/{about['settings']}", settings)
    own_offer = _offer(run, rendezvous) if may_found else None
    if own_offer:
        membership.post(role=WAITING, offer=own_offer)
    _wait_for_a_run(membership, may_found)
    epoch = membership.epoch or membership.posted
    assert epoch is not None
    lineage, offer = run.lineage, epoch.offer
    if own_offer:
        _compare_first_weights(run, own_offer, offer)
    lineage.run_id, lineage.link, lineage.imported = offer["run"], offer["link"], offer["imported"]
    # These depend on where the run was resumed, if the accumulation changed there.
    run.mode.updater.schedule_length, exact_updates = offer["updates"]
    run.mode.context = dataclasses.replace(run.mode.context, exact_updates=exact_updates)
    run.take_link_choice()
    if membership.founding:
        return Verdict(membership.founding, [], 0, []), {}
    return _join(run, membership, rendezvous, epoch)


def _duties(run: Run) -> dict[str, str | None]:
    """Of the members that share one of these, the longest serving looks after it."""
    host, metrics = socket.gethostname(), run.config.tracking.metrics_file
    shared = {
        "terminal": [host, os.getppid()],
        "metrics": metrics and [host, os.path.realpath(os.path.expanduser(metrics))],
    }
    return {name: digest_of_json(value)[:8] for name, value in shared.items()} | {
        "wandb": "",
        "disk": run.saver.disk_name(),
    }


def _offer(run: Run, rendezvous: Rendezvous) -> dict[str, Any]:
    alike = [piece for piece in shared_pieces(run) if piece.replica is None]
    sums = [checksum(piece.tensor.cpu().view(torch.uint8).numpy().data) for piece in alike]
    counters = {key: value for key, value in (run.mode.state() or {}).items() if key not in ("known_loss", "tokens")}
    state = [rendezvous.gather("offer", digest_of_json(sums)), counters, run.clock.update, run.data.train.position()]
    return {
        "step": run.clock.step,
        "state": digest_of_json(state),
        "run": run.lineage.run_id,
        "link": run.lineage.link,
        "imported": run.lineage.imported,
        "updates": [run.mode.updater.schedule_length, run.mode.context.exact_updates],
    }


def _wait_for_a_run(membership: Membership, may_found: bool) -> None:
    told = time.monotonic()
    while not membership.epoch:
        membership.wait_for(lambda beat=membership.status.beat: membership.status.beat > beat, "")  # type: ignore[misc]
        with membership.changed:
            roll, posted = membership.roll, membership.posted
        if membership.run_has_ended:
            raise RunHasEnded
        live = [replica for replica in roll.present(posted) if replica * roll.width in roll.alive]
        for replica in (live or roll.in_role(WAITING))[:1]:
            _compare_settings(membership, replica)
        if live and posted and not posted.has(membership.rank, membership.status.id):
            return
        if not (may_found or roll.present(posted)):
            membership.start_over("The replicas that this one was about to join are gone.")
        if time.monotonic() - told > _NOTICE_SECONDS and membership.rank % roll.width == 0:
            told = time.monotonic() + 5 * _NOTICE_SECONDS
            counts = (len(roll.in_role(WAITING)), membership.config.least)
            log.info("Waiting for replicas: %d are ready, and --min-replicas is %d.", *counts, extra=ANY_RANK)


def _compare_settings(membership: Membership, replica: int) -> None:
    theirs = membership.roll.first(replica).about.get("settings")
    if theirs != membership.status.about["settings"] and (settings := membership.board.get(f"settings/{theirs}")):
        raise differences(settings, replica * membership.layout.width, membership.settings, membership.rank)


def _compare_first_weights(run: Run, own: dict[str, Any], founders: dict[str, Any]) -> None:
    """Random weights may differ in their last bit between CPUs. Among loaded ones, a race would pick the model."""
    loaded = run.config.model.load_pretrained_model and not run.config.model.lora_rank
    if loaded and own["step"] == founders["step"] == 0 and own["state"] != founders["state"]:
        raise UsageError(
            f"Replica {run.config.layout.replica} has other weights under --model-name than the replicas that it "
            "started with. Give all the same files."
        )


def _join(run: Run, membership: Membership, rendezvous: Rendezvous, epoch: Epoch) -> tuple[Verdict, dict[int, int]]:
    width, roll = membership.layout.width, membership.roll
    doors = {int(rank): roll.statuses[int(rank)].door for rank in epoch.ranks if int(rank) in roll.alive}
    for rank, answer in knock(doors, membership.config.heartbeat_timeout).items():
        if answer is None and rank in membership.roll.alive:
            raise HighballError(
                f"Rank {membership.rank} cannot reach rank {rank} ({doors[rank][0]}). Try `highball doctor`."
            )
    saved_step = run.saver.newest_step()
    attempt = rendezvous.gather("attempt", 1 + secrets.randbelow(2**31 - 1))[0]
    membership.post(role=JOINING, attempt=attempt, offer={})

    def donor_or_end() -> list[int] | None:
        if membership.run_has_ended:
            raise RunHasEnded
        present = membership.roll.present(membership.posted)
        if not present:
            raise PeerError("The replicas that this one was about to join are gone.")
        statuses = membership.roll.statuses
        counterparts = [
            rank for rank in statuses if rank % width == membership.rank % width and rank // width in present
        ]
        return [rank // width for rank in counterparts if attempt in statuses[rank].serving] or None

    donor = membership.wait_for(donor_or_end, "a donor")[0]
    if membership.rank % width == 0:
        log.info("Taking the state from replica %d.", donor, extra=ANY_RANK)
    done = threading.Event()
    threading.Thread(target=_watch_donor, args=(membership, donor, done), daemon=True).start()
    try:
        return Newcomer(run, membership, rendezvous, attempt, donor, saved_step).catch_up()
    except PeerError:
        time.sleep(1)  # A donor that is past its last update hangs up before its news arrives.
        if membership.run_has_ended:
            raise RunHasEnded from None
        raise
    finally:
        done.set()


def _watch_donor(membership: Membership, donor: int, done: threading.Event) -> None:
    """A frozen donor would hold a transfer up for the whole of --timeout."""
    while not done.wait(0.2):
        if (
            donor not in membership.roll.present(membership.posted)
            and not done.wait(1.5)
            and not membership.run_has_ended
        ):
            membership.start_over(f"Replica {donor}, whose state this one was taking, is gone.")
