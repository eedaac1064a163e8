"""One rank's life, from meeting the others to leaving them."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from highball.comm.control.rendezvous import Rendezvous
from highball.comm.control.secret import Secret
from highball.comm.membership.commit import CommitProtocol
from highball.common.background import set_failure_handler
from highball.common.errors import PeerError, Stopped
from highball.data.supplied import Batches
from highball.training.assembly import Company, assemble
from highball.training.config.run_config import Config
from highball.training.coordinator import Crew
from highball.training.elastic import joining as arrival
from highball.training.elastic.coordinator import ElasticCrew
from highball.training.metrics.profiling import start_profiler
from highball.training.metrics.reporter import Reporter
from highball.training.metrics.throughput import Noticeboard, Throughput
from highball.training.requests import Requests
from highball.training.run import Run
from highball.training.shutdown import Shutdown, Supervisor
from highball.training.trainer import train

log = logging.getLogger(__name__)


def run_rank(config: Config, supervisor: Supervisor, batches: Batches | None = None) -> NoReturn:
    shutdown = Shutdown(supervisor, config.network.timeout)
    set_failure_handler(shutdown.end)
    try:
        secret = Secret(config.environment.secret, config.network.job_id)
        (_run_elastic if config.elastic.elastic else _run_fixed)(config, secret, shutdown, supervisor, batches)
    except BaseException as error:
        shutdown.end(error)
    shutdown.end(None)


def _run_fixed(
    config: Config, secret: Secret, shutdown: Shutdown, supervisor: Supervisor, batches: Batches | None
) -> None:
    layout = config.layout
    rendezvous = Rendezvous(config.network, layout.rank or 0, layout.ranks, config.environment.attempt, secret)
    shutdown.add_rendezvous(rendezvous)
    if run := assemble(config, Company(rendezvous), shutdown.cleanup, batches):
        _train(run, rendezvous, rendezvous, Crew, shutdown, supervisor, lambda: 0.0)


def _run_elastic(
    config: Config, secret: Secret, shutdown: Shutdown, supervisor: Supervisor, batches: Batches | None
) -> None:
    membership, job = arrival.connect(config, secret)
    shutdown.add_membership(membership)
    membership.start()
    rendezvous = arrival.meet_siblings(config, membership)
    shutdown.add_rendezvous(rendezvous)
    company = Company(
        rendezvous,
        lambda groups, hardware: CommitProtocol(groups, membership, hardware.device),
        job,
        partial(arrival.live_run, config, membership, rendezvous),
    )
    if run := assemble(config, company, shutdown.cleanup, batches):
        commits = run.mode.context.consensus
        assert isinstance(commits, CommitProtocol)
        rendezvous.start_monitoring(config.elastic.heartbeat_timeout)
        result, sources = arrival.enter(run, membership, rendezvous)
        commits.continue_from(result)
        crew = partial(ElasticCrew, membership=membership, rendezvous=rendezvous, commits=commits, sources=sources)
        _train(run, rendezvous, membership, crew, shutdown, supervisor, lambda: membership.seconds_without_store)


def _train(
    run: Run,
    rendezvous: Rendezvous,
    board: Noticeboard,
    make_crew: Callable[[Run, Reporter, Requests], Crew],
    shutdown: Shutdown,
    supervisor: Supervisor,
    seconds_without_store: Callable[[], float],
) -> None:
    config, progress, groups, layout = run.config, run.progress, run.groups, run.config.layout
    if run.link_message:
        log.info("%s", run.link_message)
    heartbeat_timeout = config.elastic.heartbeat_timeout
    save = partial(run.emergency_save, on_progress=supervisor.saving)
    with Requests(
        rendezvous, config.checkpoints.seconds_between_saves, heartbeat_timeout, seconds_without_store, save
    ) as requests:
        rendezvous.gather("ready", None)  # Once a rank is past this, every rank handles signals.
        rendezvous.start_monitoring(heartbeat_timeout)
        start: dict[str, Any] = {
            "startup_bytes": rendezvous.bytes_sent + groups.data.bytes_sent + groups.bytes_between_stages,
            "stage_parameters": sum(chunk.length for chunk in run.model.weights.chunks),
            "state_bytes": run.model.weights.pools.device.used + run.model.weights.pools.host.used,
            "run": run.history.run_id,
            "config": run.resolved_settings(),
        }
        run.saver.store_config(start["config"])
        who = {"rank": layout.rank or 0, "replica": layout.topology.replica, "stage": layout.topology.stage}
        flops = (
            run.model.summary.flops_of(run.model.stage.layers, layout.tensor_group_size),
            run.model.summary.flops_per_token,
        )
        throughput = Throughput(
            who, run.mode.context.nominal_tokens, *flops, board, partial(rendezvous.collect, "totals")
        )
        profiler = start_profiler(
            config, rendezvous, run.executor.device, progress.updates_at(progress.total_steps) - progress.update
        )
        run.mode.resume(progress.update)
        reporter = shutdown.cleanup.enter_context(
            Reporter(config, progress, run.history.run_id, throughput, profiler, start)
        )
        shutdown.training_begins(save)
        try:
            train(run, reporter, make_crew(run, reporter, requests))
        except Stopped:
            with suppress(PeerError):  # The stop is the news.
                profiler.close()
            raise
        profiler.close()
