"""Which state an elastic job goes on from: when waiting ranks may start a run, and which of two runs gives way."""

from dataclasses import dataclass

from highball.comm.membership.messages import Quorum, Role, Status
from highball.comm.membership.view import MembershipView


@dataclass(frozen=True)
class Precedence:
    """One rank's decisions, from its own `status` and its `view` of the others."""

    status: Status
    view: MembershipView
    lead_allowed: int  # The steps by which one replica can be ahead of another in a healthy run.

    def has_same_settings(self, quorum: Quorum) -> bool:
        return all(member.info.settings == self.status.info.settings for member in quorum.ranks.values())

    def is_ahead_of(self, quorum: Quorum) -> bool:
        """Whether this waiting rank holds a later state of the quorum's own run, so that its members should join it."""
        own = self.status.starting_point
        if own is None or own.run_id != quorum.starting_point.run_id or not self.has_same_settings(quorum):
            return False
        return own.step > self.view.step_of(quorum) + self.lead_allowed

    def prefers(self, own: Quorum, posted: Quorum) -> bool:
        """Of two live quorums of one job, the one that has trained further goes on, and the other joins it."""
        if not self.has_same_settings(posted):
            return False
        lead = self.view.step_of(own) - self.view.step_of(posted)
        if own.first_token != posted.first_token:  # They started the run again while this rank was cut off.
            return (lead, own.first_token) > (0, posted.first_token)
        return lead > 0 if abs(lead) > self.lead_allowed else own.number > posted.number

    def may_start_run(self, posted: Quorum | None, least: int, waited: float, grace: float, timeout: float) -> bool:
        """Return whether the replicas that are waiting may form a first quorum.

        Unless all are there, `least` of them do so once this rank has `waited` for the others: for `timeout` seconds
        if some are still loading, and otherwise for `grace`.
        """
        view = self.view
        topology = view.topology
        waiting = view.in_role(Role.WAITING)
        if topology.replica not in waiting:
            return False
        if len({view.first_status(replica).info.settings for replica in waiting}) > 1:
            return False  # Those that differ will say so, and go.
        if posted and view.present(posted):
            return self.is_ahead_of(posted)
        if len(waiting) == topology.replicas:
            return True
        are_on_their_way = any(
            rank not in view.dead
            and topology.replica_of(rank) not in waiting
            and status.role not in (Role.LEFT, Role.FINISHED)
            for rank, status in view.statuses.items()
        )
        return len(waiting) >= least and waited > (timeout if are_on_their_way else grace)
