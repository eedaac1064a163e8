"""How a site's ranks differ from those of a fixed job: their weights, their data and their steps come from a host."""

import logging
from contextlib import closing
from typing import Any

import torch

from highball.comm.control.topology import Topology
from highball.comm.rpc.client import HostClient
from highball.comm.rpc.wire import NoLongerKept
from highball.common.digests import digest_of_json
from highball.data.data import Data
from highball.data_parallel.outer.batch_pacer import BatchPacer
from highball.pipeline_parallel.executor import Executor
from highball.sites.layout import ConstantReader, Layout
from highball.sites.site.downloads import Downloads
from highball.sites.site.leader import Leader
from highball.sites.site.ranks import Action, Order, SiteRanks
from highball.sites.site.reports import Reports
from highball.sites.site.sequences import LeasedSequences, OrderedSource, OwnSequences
from highball.sites.site.session import Admission, Session, SettingsChanged
from highball.training.batches import counted_tokens
from highball.training.checkpoints.checkpointer import Checkpointer
from highball.training.checkpoints.saver import Saver
from highball.training.config.run_config import Config
from highball.training.coordinator import Coordinator
from highball.training.metrics.reporter import Reporter
from highball.training.model.part import ModelPart
from highball.training.replica_group import ReplicaGroup
from highball.training.requests import Requests
from highball.training.shutdown import Shutdown
from highball.training.state import RunHistory, RunState

log = logging.getLogger(__name__)


def vocabulary_of(state: RunState) -> int:
    return int(state.model.stage.model.config.get_text_config().vocab_size)


class SiteGroup(ReplicaGroup):
    owns_the_run = False

    def __init__(self, admission: Admission, config: Config, shutdown: Shutdown) -> None:
        super().__init__(config, shutdown)
        self._admission = admission
        self._layout = Layout(admission.description.run)
        self._source = OrderedSource(config.data.seq_length)
        self.rendezvous.agree("host", {"the host's settings": admission.description.settings_digest})

    def training_data(self, data: Data) -> Data:
        self._own_data = data
        return data.with_training_source(self._source)

    def fill(self, model: ModelPart) -> RunHistory:
        """The weights that are trained stay zero until the leader has the global model."""
        admission = self._admission
        downloads = Downloads(admission.folder)
        constants = ConstantReader(self._layout, downloads.path)
        if blobs := constants.blobs_of([*model.stage.parameters(), *model.stage.stored_buffers()]):
            with closing(HostClient(admission.invite, admission.give_up_after)) as client:
                try:
                    downloads.fetch(client, blobs, "the frozen weights")
                except NoLongerKept:
                    raise SettingsChanged from None
        model.fill_by_name(constants.read_into)
        return RunHistory(self._admission.folder.name, origin={}, seed=self.config.data.seed)

    def enter(self, state: RunState, saver: Saver, settings: dict[str, Any], device: torch.device) -> None:
        self._ranks = SiteRanks(state, self._layout, self.rendezvous)
        self._uses_cpu = device.type == "cpu"

    def coordinator(
        self,
        topology: Topology,
        state: RunState,
        executor: Executor,
        checkpointer: Checkpointer,
        reporter: Reporter,
        requests: Requests,
    ) -> Coordinator:
        leader = self._start_leader(state) if topology.rank == 0 else None
        outputs = self._outputs(topology) - {"disk", "wandb"}
        return SiteCoordinator(state, checkpointer, reporter, requests, outputs, self._ranks, self._source, leader)

    def _start_leader(self, state: RunState) -> Leader:
        config = self.config
        admission = self._admission
        seq_length = config.data.seq_length
        data: LeasedSequences | OwnSequences = LeasedSequences(seq_length, vocabulary_of(state))
        if config.data.task_name:
            identity = digest_of_json([admission.name, self._own_data.digests(), self._own_data.train.position()])
            data = OwnSequences(self._own_data.train, admission.folder / f"position-{identity[:16]}.json")
        is_compiled = {"auto": state.history.compiled, "true": True, "false": False}[config.precision.compile]
        micro_batch = config.batch.micro_batch_size if is_compiled else None
        pacer = BatchPacer(config.sequences_per_update, config.layout.data_group_size, micro_batch)
        session = Session(admission, self._layout, self._uses_cpu)
        leader = Leader(session, Reports(session), self._ranks, pacer, data, state.progress.total_steps, seq_length)
        self._shutdown.cleanup.callback(leader.leave)
        return leader


class SiteCoordinator(Coordinator):
    """Follows the leader's orders. A signal ends a site at once, so no request is agreed on here."""

    def __init__(
        self,
        state: RunState,
        checkpointer: Checkpointer,
        reporter: Reporter,
        requests: Requests,
        outputs: set[str],
        ranks: SiteRanks,
        source: OrderedSource,
        leader: Leader | None,
    ) -> None:
        super().__init__(state, checkpointer, reporter, requests, outputs)
        self._ranks = ranks
        self._source = source
        self._leader = leader
        self._order = Order(Action.WAIT)
        self._has_trained = False

    def before_update(self) -> bool:
        progress = self._progress
        while (order := self._next_order()).action == Action.WAIT:
            continue
        if order.sequences is None:
            progress.step = progress.update = progress.total_steps
            return False
        if not self._has_trained:
            self._has_trained = True
            self._reporter.restart_clock()
        progress.step = progress.update = order.step - 1
        self._source.ordered = order.sequences
        self.sequences_per_update = len(order.sequences.tokens)
        return True

    def after_update(self) -> None:
        if self._leader:
            self._leader.updated(self._state.data_parallel.optimizer.last_loss, counted_tokens(self._source.ordered))

    def finish(self) -> None:
        if self._order.action != Action.EXIT:
            log.info("The run has reached its last step. Its closing sync follows.")
        while self._order.action != Action.EXIT:
            self._next_order()
        log.info("The run has finished. Its model is at the host.")

    def _next_order(self) -> Order:
        if self._leader:
            self._order = self._ranks.tell(self._leader.next_order())
            self._reporter.count_bytes(self._leader.take_bytes_sent())
        else:
            self._order = self._ranks.listen()
        return self._order
