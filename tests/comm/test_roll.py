"""The rules of membership, and the secret's challenge."""

import pytest

from highball.comm.elastic.roll import MEMBER, READY, WAITING, Roll, Status
from highball.comm.secret import Secret
from highball.comm.streams import CPU
from highball.comm.topology import build_group
from highball.errors import PeerError
from tests.support.ranks import on_ranks


def roll_of(statuses, dead=(), width=1):
    return Roll(dict(enumerate(statuses)), set(range(len(statuses))) - set(dead), dead, len(statuses) // width, width)


def founded(count, width=1):
    statuses = [Status(f"id{rank}", [], WAITING, offer={"step": 0, "state": "same"}) for rank in range(count)]
    epoch = roll_of(statuses, width=width).founding(None)
    for status in statuses:
        vars(status).update(role=MEMBER, epoch=epoch.number, calling=True, committed=7, begun=8)
    return statuses, epoch


def test_only_the_furthest_replicas_with_the_same_state_found_a_run():
    offers = [(5, "a"), (9, "b"), (9, "c"), (9, "c")]
    statuses = [Status("", [], WAITING, offer={"step": step, "state": state}) for step, state in offers]
    assert roll_of(statuses).founding(None).members == [2, 3]


def test_a_roll_call_waits_for_the_living_and_drops_a_whole_replica_for_one_dead_stage():
    statuses, epoch = founded(6, width=2)
    statuses[3].calling = False
    assert roll_of(statuses, width=2).successor(epoch) is None
    statuses[5].committed = 8
    successor = roll_of(statuses, dead=[3], width=2).successor(epoch)
    assert (successor.number, successor.members, successor.committed) == (2, [0, 2], 8)


def test_a_restarted_rank_is_a_newcomer_and_needs_a_living_donor():
    statuses, epoch = founded(3)
    statuses[0] = Status("new", [], READY, donor=1)
    assert roll_of(statuses).successor(epoch).members == [1, 2, 0]
    assert roll_of(statuses, dead=[1]).successor(epoch).members == [2]


def test_a_replica_that_others_cannot_reach_or_that_never_begins_is_dropped():
    statuses, epoch = founded(4)
    statuses[1].unreachable = statuses[2].unreachable = [0]
    assert roll_of(statuses).successor(epoch).members == [1, 2, 3]
    statuses[1].overdue, statuses[3].begun = True, 7
    assert roll_of(statuses).successor(epoch).members == [1, 2]


def test_a_connection_without_the_secret_fails_the_challenge_and_a_forged_value_does_not_open():
    def body(rendezvous):
        group = build_group(rendezvous, "data", range(2))
        Secret("same").challenge(group, CPU)
        with pytest.raises(PeerError, match=f"rank {1 - group.index} does not have this job's HIGHBALL_SECRET"):
            Secret(f"rank {group.index}'s").challenge(group, CPU)

    on_ranks(2, body)
    secret = Secret("ours")
    assert secret.opened("key", secret.sign("key", b"value")) == b"value"
    assert (
        secret.opened("key", Secret("theirs").sign("key", b"value"))
        is secret.opened("other", secret.sign("key", b""))
        is None
    )
