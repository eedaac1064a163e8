"""How long an asynchronous run waits for its sites: to close a sync, and before it stops counting on one.

A sync closes when all sites have answered, or when a quorum has and a grace period has passed. That period is half of
the slack until the fragment's next turn, but at least the time for an update and an upload. Unless --quorum is given,
the host waits for a quorum for at most eight such periods. No sync closes empty.
"""

import statistics

from highball.comm.rpc import sites_pb2 as pb
from highball.sites.host.members import Site
from highball.sites.host.policy import HostState, OpenSync

CLOSING_BITS = 4
_GRACE_SHARE = 0.5  # Of the time that is left until the fragment's next turn.
_CLOSING_GRACE_SECONDS = 15.0
_DEADLINE = 8  # In grace periods.
_PATIENCE = 2  # In the grace periods of a closing sync.


def may_close(state: HostState, turn: pb.Turn, sync: OpenSync, now: float) -> bool:
    """Whether a sync that is due has waited long enough. None closes empty."""
    if not sync.shares:
        return False
    sync.due_at = min(sync.due_at, now)
    expected = _expected(state, turn)
    all_have_answered = all(site.id in sync.shares for site in expected) and not state.is_awaiting(now)
    if turn.kind == pb.Turn.CLOSING:
        return all_have_answered or now > sync.due_at + _closing_grace_seconds(state, expected)
    grace = _grace_seconds(state, turn, expected)
    is_urgent = any(share.contribution.is_urgent for share in sync.shares.values())
    # A site may go on reporting while it sends nothing, so the wait for a quorum has a deadline too.
    if (is_urgent or not state.rules.quorum) and (all_have_answered or now > sync.due_at + _DEADLINE * grace):
        return True
    if not _has_quorum(state, sync, expected):
        return False
    sync.quorum_at = sync.quorum_at or now
    return all_have_answered or now > sync.quorum_at + grace


def is_overdue(state: HostState, site: Site, now: float) -> bool:
    """Return whether a site has neither trained nor uploaded for so long that its sequences may go to others too."""
    seconds = (now - site.progress_at - state.report_seconds) / _PATIENCE
    return seconds > _CLOSING_GRACE_SECONDS and seconds > _closing_grace_seconds(state, [site])


def _expected(state: HostState, turn: pb.Turn) -> list[Site]:
    sites = state.members.sites.values()
    if turn.kind == pb.Turn.CLOSING:
        return [site for site in sites if site.has_joined and turn.fragment in site.report.owed]
    leaving = [site for site in sites if site.is_leaving]
    return [site for site in (*state.active, *leaving) if site.is_working or turn.fragment in site.report.owed]


def _has_quorum(state: HostState, sync: OpenSync, expected: list[Site]) -> bool:
    if state.rules.quorum:
        return len(sync.shares) >= state.rules.quorum
    speeds = {site.id: site.sequences_per_second for site in expected if not site.is_rejected}
    missing = sum(speed for key, speed in speeds.items() if key not in sync.shares)
    return not missing or missing < sum(speeds.values()) / 2


def _grace_seconds(state: HostState, turn: pb.Turn, expected: list[Site]) -> float:
    """A share of the slack in a round, but enough for a site to end its update, hear of the turn, and upload."""
    transfer = statistics.median([site.report.sync_seconds for site in expected] or [0])
    least = 1.5 * state.step_seconds + 2 * state.report_seconds + transfer
    return max(least, _GRACE_SHARE * (turn.settings.sync_steps * state.step_seconds - transfer))


def _closing_grace_seconds(state: HostState, expected: list[Site]) -> float:
    """The closing sync is larger, comes for all fragments at once, and waits for a slow site's last update."""
    slowest = max((site.report.update_seconds for site in expected), default=0)
    speeds = [site.report.up_mbit for site in expected if site.report.up_mbit]
    megabits = state.choice.trainable * max(CLOSING_BITS, state.choice.default.quant_bits) / 1e6
    transfer = 2 * megabits / statistics.median_low(speeds) if speeds else 0.0
    return _CLOSING_GRACE_SECONDS + min(slowest, 10 * state.step_seconds) + transfer
