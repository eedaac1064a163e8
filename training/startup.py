"""One rank's life, from meeting the others to taking leave of them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from highball.comm.elastic.membership import Membership, Supervisor
from highball.comm.elastic.voting import Voting
from highball.comm.rendezvous import Rendezvous
from highball.comm.secret import Secret
from highball.errors import PeerError, Stopped
from highball.logs import ANY_RANK
from highball.tasks.supplied import Batches
from highball.training.assembly import Company, assemble
from highball.training.config import Config
from highball.training.crew import Crew
from highball.training.elastic import arrival
from highball.training.elastic.crew import ElasticCrew
from highball.training.loop import train
from highball.training.profiling import start_profiler
from highball.training.reporter import Reporter
from highball.training.run import Run
from highball.training.stopping import Stopper
from highball.training.throughput import Noticeboard, Throughput

log = logging.getLogger(__name__)


def run_rank(config: Config, supervisor: Supervisor, batches: Batches | None = None) -> None:
    secret = Secret(config.environment.secret, config.network.job_id)
    if config.elastic.elastic:
        _run_elastic(config, secret, supervisor, batches)
        return
    rendezvous = Rendezvous(
        config.network, config.layout.rank or 0, config.layout.ranks, config.environment.attempt, secret
    )
    with _taking_leave(rendezvous), ExitStack() as cleanup:
        if run := assemble(config, Company(rendezvous), cleanup, batches):
            _train(run, rendezvous, rendezvous, Crew)


def _run_elastic(config: Config, secret: Secret, supervisor: Supervisor, batches: Batches | None) -> None:
    membership = Membership(config.layout, config.network, config.elastic, secret, supervisor)
    finished = False
    try:
        rendezvous = arrival.meet_siblings(config, membership)
        with _taking_leave(rendezvous), ExitStack() as cleanup:
            live = arrival.live_run(membership, rendezvous)
            company = Company(rendezvous, lambda groups, hardware: Voting(groups, membership, hardware.device), live)
            if run := assemble(config, company, cleanup, batches):
                voting = run.mode.context.consensus
                assert isinstance(voting, Voting)
                verdict, donors = arrival.enter(run, membership, rendezvous, may_found=live is None)
                voting.take_up(verdict)
                supervisor.admitted()
                crew = partial(ElasticCrew, membership=membership, rendezvous=rendezvous, voting=voting, donors=donors)
                _train(run, rendezvous, membership, crew)
                finished = True
    except arrival.RunHasEnded:
        log.info("The other replicas have finished the run.", extra=ANY_RANK)
    except PeerError as error:
        if error.exit_status == 1:
            supervisor.start_over(str(error))
        raise
    finally:
        membership.close(finished)


def _train(
    run: Run, rendezvous: Rendezvous, board: Noticeboard, make_crew: Callable[[Run, Reporter, Stopper], Crew]
) -> None:
    config, clock, groups, layout = run.config, run.clock, run.groups, run.config.layout
    with Stopper(rendezvous) as stopper:
        rendezvous.gather("ready", None)  # Once a rank is past this, every rank handles signals.
        start: dict[str, Any] = {
            "startup_bytes": rendezvous.bytes_sent + groups.data.bytes_sent + groups.bytes_between_stages,
            "stage_parameters": sum(chunk.length for chunk in run.model.weights.chunks),
            "state_bytes": run.model.weights.pools.device.used + run.model.weights.pools.host.used,
            "run": run.lineage.run_id,
            "config": run.resolved_settings(),
        }
        run.saver.store_config(start["config"])
        who = {"rank": layout.rank or 0, "replica": layout.replica, "stage": layout.stage}
        flops = (
            run.model.outline.flops_of(run.model.stage.layers, layout.tensor_group_size),
            run.model.outline.flops_per_token,
        )
        throughput = Throughput(
            who, run.mode.context.nominal_tokens, *flops, board, partial(rendezvous.collect, "totals")
        )
        profiler = start_profiler(
            config, rendezvous, run.executor.device, clock.updates_at(clock.total_steps) - clock.update
        )
        run.mode.resume(clock.update)
        with Reporter(config, clock, run.lineage.run_id, throughput, profiler, start) as reporter:
            try:
                train(run, reporter, make_crew(run, reporter, stopper))
            except Stopped:
                with suppress(PeerError):  # The stop is the news.
                    profiler.close()
                raise
            profiler.close()


@contextmanager
def _taking_leave(rendezvous: Rendezvous) -> Iterator[None]:
    try:
        yield
    except (Stopped, arrival.RunHasEnded):
        rendezvous.close()
        raise
    except PeerError as error:
        explained = rendezvous.explain(error)
        rendezvous.close(explained)
        raise explained from None
    except BaseException as error:
        rendezvous.close(error)
        raise
    rendezvous.close()
