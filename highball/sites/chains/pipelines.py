"""Chains machines into pipelines, and mends those. Like `HostProtocol`, it has no sockets, threads or clock of its own.

To the protocol, a pipeline is one site, whose reports are made from those of its stages. Nothing here is stored:
after a restart of the host, the machines' reports say where they belong.

The *leading stage* leases the sequences, and begins each update by sending them to the others. Every stage uploads and
follows only its own segments. The messages between stages belong to a *generation* of the pipeline. After any break
the host begins a new one, which discards the old messages, and the update is taken again. If the update's very last
message reached only some stages, their layers see its sequences twice.
"""

import functools
import itertools
import logging
import operator
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import Refused, TryAgain, is_measurement, require
from highball.common.text import byte_size, counted
from highball.pipeline_parallel.config import BOUNDARY_BITS
from highball.sites.chains.messages import check_assignment, describe_stage, describe_tuning, place_of
from highball.sites.chains.planner import ChainPlanner
from highball.sites.config import MAX_SITES, MAX_STAGES
from highball.sites.host.ledger import used_shares
from highball.sites.host.members import NO_INVITE, REVOKED, Lookalikes, check_report
from highball.sites.host.names import owner_of
from highball.sites.host.pauses import reason_for_leaving
from highball.sites.host.protocol import HostProtocol
from highball.sites.ranges import RangeSet
from highball.training.config.run_config import MAX_SEQUENCES_PER_UPDATE

log = logging.getLogger(__name__)

_RESTART_SECONDS = 60.0  # For which a machine may be silent while it starts again with other layers.


@dataclass(eq=False)
class Machine:
    name: str
    invite: str
    report: pb.SiteReport
    heard_at: float = 0.0
    expires_at: float = 0.0
    pipeline: "Pipeline | None" = None
    # By fragment: the sequences that this stage has sent to a sync, while another stage has not.
    ahead: dict[int, RangeSet] = field(default_factory=dict)
    sent: dict[int, RangeSet] = field(default_factory=dict)  # Those, and the ones in its upload for the current turn.

    @property
    def id(self) -> str:
        """Of its current process."""
        return self.report.site


@dataclass(eq=False)
class Pipeline:
    id: str
    name: str
    cut: list[int]
    sequences: int
    stages: list[Machine | None]
    generation: str = ""
    tuning: pb.Tuning = field(default_factory=pb.Tuning)
    fill_at: float = 0.0  # From when a spare may take a vacant stage.
    cut_at: float = 0.0  # From when the pipeline may be cut again, if one is still vacant.
    waiting: str = ""

    @property
    def machines(self) -> list[Machine]:
        return [machine for machine in self.stages if machine]


class Chains:
    """`stages` is --pipeline-group-size. Each machine that offers a stage calls `report` in place of the protocol's."""

    def __init__(self, protocol: HostProtocol, planner: ChainPlanner, stages: int | None, host_id: str) -> None:
        self.machines: dict[str, Machine] = {}  # By id, in the order of their arrival.
        self.pipelines: dict[str, Pipeline] = {}  # By id.
        self.gone: dict[str, str] = {}  # Why machines have left, by name.
        self._protocol = protocol
        self._planner = planner
        self._stages = stages
        self._host_id = host_id
        self._numbers = itertools.count(1)
        self._lookalikes = Lookalikes(protocol.members)
        self._ended_ids: deque[str] = deque(maxlen=4 * MAX_SITES)
        self._refused: set[tuple[str, ...]] = set()  # Sets of processes that cannot hold the model.

    @property
    def spares(self) -> list[Machine]:
        """The largest first. Among equals, the one that has waited longest."""
        return sorted((m for m in self.machines.values() if not m.pipeline), key=lambda m: -m.report.offer.memory)

    def report(self, report: pb.SiteReport, invite: str, now: float) -> pb.Directive:
        protocol = self._protocol
        self._check(report)
        if report.site not in self.machines:
            protocol.members.refuse_if_kicked(report)
        if report.settings_digest != protocol.rules.settings_digest:
            return protocol.directive(report)
        if report.state == pb.SiteReport.LEFT:
            if report.site in self.machines:
                machine = self.find(report.site, invite)
                if report.HasField("pause"):
                    protocol.hear_of_pause(report, machine.name, invite, now)
                self.remove(machine, "" if protocol.finished else reason_for_leaving(report), now)
            return protocol.directive(report)
        machine = self._hear(report, invite, now)
        machine.heard_at = now
        pipeline = machine.pipeline
        if pipeline and pipeline.generation and machine.report.broken_generation == pipeline.generation:
            self._begin_generation(pipeline)
        if pipeline and machine is self.leader_of(pipeline) and self._has_its_layers(machine):
            directive = protocol.report(self._as_site(pipeline, machine.report), NO_INVITE, now)
        else:
            directive = protocol.directive(report)
        directive.name = machine.name
        directive.assignment.CopyFrom(self.assignment_of(machine))
        if pipeline and not self.is_training(pipeline):
            directive.pause = pipeline.waiting
        must_restart = report.assignment.pipeline and not self._has_its_layers(machine)
        machine.expires_at = now + protocol.longest_silence + (_RESTART_SECONDS if must_restart else 0)
        return directive

    def contribute(self, pipeline: Pipeline, parts: list[pb.Contribution], now: float) -> None:
        """Count the uploads of all stages as one contribution. It has the sequences that every stage has sent by now.

        The stages do not copy their weights after the very same update, and one that is new lacks the earlier ones.
        """
        whole = pb.Contribution()
        whole.CopyFrom(parts[self._planner.leading_stage(len(parts))])
        whole.site = pipeline.id
        whole.is_urgent = any(part.is_urgent for part in parts)
        if not self._protocol.wanted_turn(whole, NO_INVITE, now):
            return
        fragment = whole.fragment
        for machine, part in zip(pipeline.machines, parts, strict=True):
            machine.sent[fragment] = RangeSet.from_message(part.ranges) | machine.ahead.get(fragment, RangeSet())
        common = functools.reduce(operator.and_, (machine.sent[fragment] for machine in pipeline.machines))
        whole.ranges[:] = common.edges
        whole.tokens = max(whole.tokens, common.size * self._protocol.rules.seq_length)
        stages = [
            pb.Stage(
                name=machine.name, owner=owner_of(machine.report), blocks=blocks, chose_name=machine.report.chose_name
            )
            for machine, blocks in zip(pipeline.machines, pipeline.cut, strict=True)
        ]
        self._protocol.contribute(whole, NO_INVITE, now, stages)

    def logged(self, entry: pb.Entry) -> None:
        used = {share.contribution.site for share in used_shares(entry)}
        for machine in self.machines.values():
            for turn in entry.turns:
                sent = machine.sent.pop(turn.fragment, None)
                if sent is not None and machine.pipeline and machine.pipeline.id in used:
                    machine.ahead[turn.fragment] = sent - self._protocol.ledger.covered[turn.fragment]

    def find(self, machine_id: str, invite: str) -> Machine:
        machine = self.machines.get(machine_id)
        if machine is None:
            raise TryAgain("The host has not yet heard this machine's report.")
        if machine.invite != invite:
            raise Refused("that machine joined with another invite.")
        return machine

    def pipeline_of(self, machine_id: str, invite: str) -> tuple[Pipeline, int]:
        """Return the pipeline and the stage whose layers this process holds."""
        machine = self.find(machine_id, invite)
        if not (machine.pipeline and self._has_its_layers(machine)):
            raise TryAgain("This machine is no longer that stage of a pipeline.")
        return machine.pipeline, machine.pipeline.stages.index(machine)

    def leader_of(self, pipeline: Pipeline) -> Machine | None:
        return pipeline.stages[self._planner.leading_stage(len(pipeline.stages))]

    def is_training(self, pipeline: Pipeline) -> bool:
        return all(m and self._has_its_layers(m) and m.report.state == pb.SiteReport.TRAINING for m in pipeline.stages)

    def assignment_of(self, machine: Machine) -> pb.Assignment:
        pipeline = machine.pipeline
        if pipeline is None:
            return pb.Assignment(waiting=self._why_spare())
        reports = [other.report for other in pipeline.machines if self._has_its_layers(other)]
        all_know = all(report.assignment.generation == pipeline.generation for report in reports)
        assignment = self._place(machine, pipeline)
        assignment.generation = pipeline.generation
        assignment.tuning.CopyFrom(pipeline.tuning)
        assignment.ready = all_know and self.is_training(pipeline)
        assignment.step = max((report.step for report in reports), default=0)
        assignment.is_leaving = any(report.state == pb.SiteReport.LEAVING for report in reports)
        assignment.owed[:] = sorted({fragment for report in reports for fragment in report.owed})
        assignment.waiting = pipeline.waiting
        return assignment

    def review(self, now: float, invites: Collection[str]) -> None:
        """Act on the passing of time: drop the machines that are lost, mend pipelines, and form new ones."""
        protocol = self._protocol
        for machine in list(self.machines.values()):
            if machine.invite not in invites:
                self.remove(machine, REVOKED, now)
            elif now > machine.expires_at:
                reason = f"it has been silent for {protocol.rules.silence_seconds:g} s"
                self.remove(machine, reason, now, may_return=True)
        if protocol.finished:
            return
        for pipeline in list(self.pipelines.values()):
            self._mend(pipeline, now)
        if not protocol.state.is_awaiting(now):
            self._form()

    def _check(self, report: pb.SiteReport) -> None:
        check_report(report, len(self._protocol.ledger.fragments))
        offer = report.offer
        require(len(offer.state_bytes) == len(offer.kept_bytes) == self._planner.depth + 2, "number of blocks")
        require(is_measurement(offer.gflops) and min(offer.gflops, report.up_mbit, report.down_mbit) > 1e-9, "speed")
        require(offer.micro_batch and 0 < offer.sequences <= MAX_SEQUENCES_PER_UPDATE, "batch size")
        require({offer.forward_bits, offer.backward_bits} <= {0, *BOUNDARY_BITS}, "number of bits")
        check_assignment(report.assignment, self._planner.depth)

    def _hear(self, report: pb.SiteReport, invite: str, now: float) -> Machine:
        if report.site in self.machines:
            machine = self.find(report.site, invite)
            if report.serial >= machine.report.serial:
                machine.report = report
            return machine
        if report.site in self._ended_ids:
            raise Refused("this machine has left the run.")
        for old in self.machines.values():
            if old.invite == invite and self._lookalikes.replaces(report, old.report, old.heard_at, now):
                self._protocol.note_started_site()
                return self._replace_process(old, report)
        self._protocol.note_started_site()
        self._protocol.members.limit.check(len(self.machines), "machines that offer a stage")
        machine = Machine(self._protocol.members.names.choose(report, self._names()), invite, report)
        self.machines[report.site] = machine
        self.gone.pop(machine.name, None)
        self._protocol.members.pauses.forget(report)
        if report.assignment.pipeline:
            self._put_back(machine, report.assignment, now)
        else:
            log.info("%s offers to hold a stage, in %s.", machine.name, byte_size(report.offer.memory))
        return machine

    def _replace_process(self, machine: Machine, report: pb.SiteReport) -> Machine:
        """A machine that starts again keeps its stage, if that still fits."""
        del self.machines[machine.id]
        machine.report = report
        self.machines[machine.id] = machine
        if pipeline := machine.pipeline:
            stage = pipeline.stages.index(machine)
            self._vacate(pipeline, stage, f"{machine.name} was started again")
            if self._fits(machine, pipeline, stage):
                self._seat(machine, pipeline, stage)
            elif not pipeline.machines:
                del self.pipelines[pipeline.id]
        return machine

    def _put_back(self, machine: Machine, claim: pb.Assignment, now: float) -> None:
        """Give a machine the stage that it had before the host's restart or its own silence, if that is free."""
        if claim.pipeline not in self.pipelines:
            site = self._protocol.members.sites.get(claim.pipeline)
            if site or any(other.name == claim.name for other in self.pipelines.values()):
                return
            vacant: list[Machine | None] = [None] * len(claim.cut)
            pipeline = Pipeline(claim.pipeline, claim.name, list(claim.cut), claim.sequences, vacant)
            pipeline.fill_at = pipeline.cut_at = now + self._protocol.longest_silence
            self.pipelines[pipeline.id] = pipeline
        pipeline = self.pipelines[claim.pipeline]
        if pipeline.cut == list(claim.cut) and pipeline.stages[claim.stage] is None:
            self._seat(machine, pipeline, claim.stage)

    def remove(self, machine: Machine, reason: str, now: float, may_return: bool = False) -> None:
        del self.machines[machine.id]
        self.gone[machine.name] = reason
        if len(self.gone) > MAX_SITES:
            del self.gone[next(iter(self.gone))]
        if not may_return:
            self._ended_ids.append(machine.id)
        if reason:
            log.info("%s has left: %s.", machine.name, reason)
        if pipeline := machine.pipeline:
            self._vacate(pipeline, pipeline.stages.index(machine), reason and f"it has lost {machine.name}")
            pipeline.cut_at = now + self._protocol.rules.silence_seconds
            if not pipeline.machines:
                del self.pipelines[pipeline.id]

    def _vacate(self, pipeline: Pipeline, stage: int, reason: str) -> None:
        """The leading stage holds the pipeline's leases, so without it the pipeline leaves the run for now."""
        machine = pipeline.stages[stage]
        members = self._protocol.members
        if machine is self.leader_of(pipeline) and pipeline.id in members.sites:
            members.remove(members.sites[pipeline.id], reason, may_return=True)
            members.gone.pop(pipeline.name, None)
        if machine:
            machine.pipeline = None
            machine.ahead.clear()
            machine.sent.clear()
        pipeline.stages[stage] = None
        pipeline.generation = ""

    def _seat(self, machine: Machine, pipeline: Pipeline, stage: int) -> None:
        machine.pipeline = pipeline
        pipeline.stages[stage] = machine
        if all(pipeline.stages):
            pipeline.waiting = ""
            self._begin_generation(pipeline)

    def _begin_generation(self, pipeline: Pipeline) -> None:
        before = pipeline.tuning
        pipeline.generation = self._new_id()
        pipeline.tuning = self._planner.tune([m.report for m in pipeline.machines], pipeline.cut, pipeline.sequences)
        if pipeline.tuning != before:
            log.info("%s runs %s.", pipeline.name, describe_tuning(pipeline.tuning, pipeline.sequences, pipeline.cut))

    def _mend(self, pipeline: Pipeline, now: float) -> None:
        for stage, holder in enumerate(pipeline.stages if now >= pipeline.fill_at else ()):
            spare = None if holder else next((m for m in self.spares if self._fits(m, pipeline, stage)), None)
            if spare:
                log.info("%s takes over %s.", spare.name, describe_stage(self._place(spare, pipeline, stage)))
                self._seat(spare, pipeline, stage)
        own = pipeline.machines
        if all(pipeline.stages):
            if (lacking := (self._stages or 0) - len(own)) > 0 and self.spares:  # It was cut short after a loss.
                self._arrange([*own, *self.spares[:lacking]], pipeline)
            return
        if now >= pipeline.cut_at and any(self._arrange(own + self.spares[:n], pipeline) for n in self._counts(0)):
            return
        stage = pipeline.stages.index(None)
        needed = byte_size(self._planner.least_bytes(own[0].report.offer, pipeline.cut, stage))
        missing = describe_stage(pb.Assignment(name=pipeline.name, cut=pipeline.cut, stage=stage))
        waiting = f"Waiting for a machine with {needed} free, to hold {missing}."
        if waiting != pipeline.waiting and now >= pipeline.fill_at:
            pipeline.waiting = waiting
            log.info("%s", waiting)

    def _form(self) -> None:
        while self.spares and self._free_name():
            counts = [n for n in self._counts(1) if n == (self._stages or n)]
            if not any(self._arrange(self.spares[:count], None) for count in counts):
                return

    def _counts(self, fewest: int) -> range:
        """How many spares a pipeline may take."""
        return range(fewest, min(len(self.spares), MAX_STAGES) + 1)

    def _arrange(self, machines: list[Machine], pipeline: Pipeline | None) -> bool:
        """Cut the model to these machines, for an existing pipeline or a new one. Returns whether it fits them."""
        machines = machines if pipeline else sorted(machines, key=lambda machine: machine.name)
        key = tuple(machine.id for machine in machines)
        if key in self._refused or len(machines) > MAX_STAGES:
            return False
        arrangement = self._planner.arrange([machine.report for machine in machines])
        if arrangement is None:
            self._refused = {ids for ids in self._refused if self.machines.keys() >= set(ids)} | {key}
            return False
        order, cut = arrangement
        if pipeline:
            for stage in range(len(pipeline.stages)):
                self._vacate(pipeline, stage, "it is cut again")
        else:
            sequences = min(machine.report.offer.sequences for machine in machines)
            pipeline = Pipeline(self._new_id(), self._free_name(), cut, sequences, [])
            self.pipelines[pipeline.id] = pipeline
        pipeline.cut = cut
        pipeline.stages = [None] * len(cut)
        pipeline.tuning = pb.Tuning()
        stages = [
            f"{machines[index].name} ({counted(blocks, 'layer')})" for index, blocks in zip(order, cut, strict=True)
        ]
        log.info("%s is %s.", pipeline.name, " → ".join(stages))
        for stage, index in enumerate(order):
            self._seat(machines[index], pipeline, stage)
        return True

    def _free_name(self) -> str:
        """Return the name for a new pipeline. It is empty if the run is in lockstep and has no place for one."""
        taken = self._names() | {pipeline.name for pipeline in self.pipelines.values()}
        protocol = self._protocol
        if protocol.is_in_lockstep and protocol.state.is_planned:
            names = [member.name for member in protocol.ledger.plan.members if member.name.startswith("pipeline-")]
        else:
            names = [f"pipeline-{number}" for number in range(1, len(taken) + 2)]
        return next((name for name in names if name not in taken), "")

    def _why_spare(self) -> str:
        if not self._free_name():
            return "The run is in lockstep, so this machine only stands by."
        if (lacking := (self._stages or 0) - len(self.spares)) > 0:
            return f"A new pipeline needs {counted(lacking, 'more machine')} (--pipeline-group-size is {self._stages})."
        return "A new pipeline needs more machines, or larger ones, to hold the model."

    def _as_site(self, pipeline: Pipeline, leading: pb.SiteReport) -> pb.SiteReport:
        """Syncs are planned as if all of each crossed the slowest stage's link, which leaves room for activations."""
        reports = [machine.report for machine in pipeline.machines]
        report = pb.SiteReport()
        report.CopyFrom(leading)
        report.site = pipeline.id
        report.name = pipeline.name
        report.serial = 1 + next(self._numbers)
        report.full_sequences = pipeline.sequences
        own = [machine.report for machine in pipeline.machines if self._has_its_layers(machine)]
        report.trained[:] = RangeSet.union(RangeSet(list(each.trained)) for each in own).edges
        report.owed[:] = sorted({fragment for each in own for fragment in each.owed})
        report.entries = min(each.entries for each in own)
        report.sync_bytes = 0
        report.up_mbit = min(each.up_mbit for each in reports)
        report.down_mbit = min(each.down_mbit for each in reports)
        report.round_trip = max(each.round_trip for each in reports)
        if all(pipeline.stages) and any(each.state == pb.SiteReport.LEAVING for each in own):
            report.state = pb.SiteReport.LEAVING
        elif not self.is_training(pipeline):
            report.state = pb.SiteReport.JOINING
        return report

    def _place(self, machine: Machine, pipeline: Pipeline, stage: int | None = None) -> pb.Assignment:
        return pb.Assignment(
            pipeline=pipeline.id,
            name=pipeline.name,
            cut=pipeline.cut,
            stage=pipeline.stages.index(machine) if stage is None else stage,
            leading_stage=self._planner.leading_stage(len(pipeline.cut)),
            sequences=pipeline.sequences,
        )

    def _has_its_layers(self, machine: Machine) -> bool:
        pipeline = machine.pipeline
        return pipeline is not None and place_of(machine.report.assignment) == place_of(self._place(machine, pipeline))

    def _fits(self, machine: Machine, pipeline: Pipeline, stage: int) -> bool:
        offer = machine.report.offer
        return self._planner.least_bytes(offer, pipeline.cut, stage) <= offer.memory

    def _names(self) -> set[str]:
        sites = self._protocol.members.sites.values()
        return {machine.name for machine in self.machines.values()} | {site.name for site in sites}

    def _new_id(self) -> str:
        return f"{self._host_id}-{next(self._numbers)}"
