"""Faults as they really happen, between machines that are network namespaces."""

import re
import time
from functools import partial

import psutil
import pytest

from benchmarks.hosts import Fault, hosts, why_unavailable
from tests.support import pretending
from tests.support.elastic import SLACK, Fleet, stop
from tests.support.jobs import Running, layout, wait_until
from tests.support.wiretap import Wiretap

pytestmark = pytest.mark.skipif(why_unavailable() is not None, reason="needs network namespaces")

HEARTBEAT = 2
DILOCO = ["--sync-steps", 2, "--sync-fragments", 1, "--quant-bits", 8]
MID_MESSAGE = 5000  # Bytes. A sync's message has several times as many.


def meeting_at(host):
    return ["--dist-url", f"tcp://{host.address}:9000", "--heartbeat-timeout", HEARTBEAT]


def own_disk(job, number):
    return ["--checkpoint-path", job.folder / f"disk-{number}"]


def start_store(host):
    store = Running("store", *meeting_at(host)[:2], fault=partial(pretending.on_host, host))
    wait_until(lambda: "Serving" in store.output())
    return store


def assert_in_our_words(*machines):
    for running in machines:
        assert not re.search(r"gloo|c10d|Traceback|\.cc:|\.cpp:", running.output(), re.IGNORECASE), running.output()


@pytest.mark.parametrize(("mode", "routed"), [("diloco", False), ("allreduce", True)])
def test_silence_in_mid_message_costs_one_heartbeat_timeout_and_leaks_no_thread(job, mode, routed):
    with hosts(2, routed=routed) as machines, Wiretap(machines[0], job.folder) as tap:
        fleet = Fleet(job, 1, 2, mode, *meeting_at(machines[0]), *DILOCO, "--timeout", 12, fault=tap.fault)
        survivor, victim = (fleet.start(replica, host=host) for replica, host in enumerate(machines))
        fleet.wait_for_members(0, 1)
        (rank,) = survivor.ranks()
        threads = rank.num_threads()
        struck = machines[1].inflict(Fault.DROP, after_bytes=MID_MESSAGE)
        fleet.wait_for_members(0, updates=1)
        assert time.time() - struck < HEARTBEAT + 2 + SLACK
        machines[1].heal()
        fleet.wait_for_members(0, 1)
        wait_until(lambda: rank.num_threads() <= threads, 20)
        assert "Replica 1 left" in survivor.output() and "stopped sending heartbeats" in survivor.output()
        assert "This replica was dropped" in victim.output() and "loss" in victim.output()
        assert_in_our_words(survivor, victim)
    assert tap.sampled() >= {"data", "state transfer"} and tap.overheard() == (set() if routed else tap.sampled())
    fleet.assert_one_run()


def test_resets_and_cut_paths_leave_the_largest_connected_group_training(job):
    with hosts(4, routed=True) as (*machines, store_host):
        store = start_store(store_host)
        fleet = Fleet(job, 1, 3, "diloco", *meeting_at(store_host), *DILOCO, "--uneven-steps", "--max-restarts", 0)
        running = [fleet.start(replica, host=host) for replica, host in enumerate(machines)]
        fleet.wait_for_members(0, 1, 2)

        machines[0].inflict(Fault.RESET, towards=machines[1:])  # It is the longest serving, and reaches the store.
        fleet.wait_for_members(1, 2)
        wait_until(lambda: "Waiting to join. This rank cannot connect to rank 1" in running[0].output())
        machines[0].heal()
        fleet.wait_for_members(0, 1, 2)

        machines[0].inflict(Fault.DROP, after_bytes=MID_MESSAGE, towards=[machines[2]])
        assert fleet.wait_for_members(1, 2, updates=1) < HEARTBEAT + 2 + SLACK  # The newer of the two goes.
        machines[0].heal()
        fleet.wait_for_members(0, 1, 2)

        machines[1].inflict(Fault.RESET, after_bytes=MID_MESSAGE)
        time.sleep(1)
        machines[1].heal()
        fleet.wait_for_members(0, 1, 2)
        assert min(len(row[4]) for row in fleet.rows()[20:]) == 2
        assert_in_our_words(store, *running)
    fleet.assert_one_run()


def test_neither_a_lost_store_nor_a_lost_interface_ends_a_replica_however_long_it_lasts(job):
    with hosts(3) as (*machines, store_host):
        start_store(store_host)
        flags = [*meeting_at(store_host), *DILOCO, "--timeout", 3, "--max-restarts", 0]
        fleet = Fleet(job, 1, 2, "diloco", *flags)
        running = [fleet.start(replica, *own_disk(job, replica), host=host) for replica, host in enumerate(machines)]
        fleet.wait_for_members(0, 1)
        processes = [machine.ranks() for machine in running]

        store_host.inflict(Fault.POWER_OFF)
        time.sleep(5)
        fleet.wait_for_members(0, 1)
        assert job.saved(job.folder / "disk-1") and "Waiting for it" in running[1].output()
        store_host.heal()
        start_store(store_host)
        wait_until(lambda: all("answers again" in machine.output() for machine in running))
        assert [machine.ranks() for machine in running] == processes

        machines[1].inflict(Fault.UNPLUG)
        fleet.wait_for_members(0)
        psutil.Process(processes[1][0].pid).kill()  # Its successor starts without a route.
        machines[1].heal()
        wait_until(lambda: not running[1].process.is_alive())
        machines[1].inflict(Fault.UNPLUG)
        late = fleet.start(1, *own_disk(job, 1), host=machines[1])
        time.sleep(4)
        assert "Waiting for the network" in late.output()
        machines[1].heal()
        fleet.wait_for_members(0, 1)
    assert fleet.updates_of(0) == sorted(fleet.updates_of(0))
    fleet.assert_one_run()


@pytest.mark.parametrize(("stages", "signalled"), [(1, False), (2, True)])
def test_a_replica_that_loses_the_stores_machine_saves_and_the_run_goes_on_from_its_step(job, stages, signalled):
    with hosts(2) as machines:
        fleet = Fleet(job, stages, 2, "diloco", *meeting_at(machines[0]), *DILOCO, "--timeout", 6)

        def start(replica):
            return fleet.start(replica, *own_disk(job, replica), host=machines[replica])

        start(0)
        fleet.wait_for_members(0, updates=1)
        survivor = start(1)
        fleet.wait_for_members(0, 1)
        machines[0].inflict(Fault.POWER_OFF, after_bytes=MID_MESSAGE)
        if signalled:
            time.sleep(1)
            assert "while it waited for the store" in stop(survivor)[0].stderr
        else:
            time.sleep(7)
        reached = fleet.updates_of(1)[-1]
        assert max(job.saved(job.folder / "disk-1")) == reached
        earlier = len(fleet.rows())
        machines[0].heal()
        start(0)
        survivor = start(1) if signalled else survivor
        fleet.wait_for_members(0, 1)
        assert min(row[2] for row in fleet.rows()[earlier:]) == reached + 1
        assert ("emergency checkpoint. It holds one replica" in survivor.output()) == signalled
        assert_in_our_words(survivor)


@pytest.mark.parametrize(
    ("fault", "stages", "replicas", "mode", "victim", "routed"),
    [
        (Fault.RESET, 1, 2, "diloco", 1, False),
        (Fault.KILL, 2, 2, "diloco", 0, True),
        (Fault.DROP, 1, 2, "zero1", 1, True),
        (Fault.DROP, 2, 1, "allreduce", 1, False),
        (Fault.FREEZE, 1, 2, "allreduce", 0, False),
    ],
)
def test_a_fixed_job_saves_and_names_the_fault_on_every_machine(job, fault, stages, replicas, mode, victim, routed):
    half = stages * replicas // 2
    with hosts(2, routed=routed) as machines:

        def start(number, total_steps):
            flags = [*layout(stages, replicas, mode), *meeting_at(machines[0]), *own_disk(job, number), *DILOCO]
            flags += ["--ranks", f"{number * half}-{(number + 1) * half - 1}", "--total-steps", total_steps]
            return job.start(*flags, "--lr", 1e-3, fault=partial(pretending.on_host, machines[number]))

        running = [start(number, 10**6) for number in range(2)]
        wait_until(lambda: len(job.records()) > 5)
        struck = machines[victim].inflict(fault, after_bytes=MID_MESSAGE)
        if fault is Fault.RESET:
            time.sleep(1)
            machines[victim].heal()
        for machine in running if fault in (Fault.RESET, Fault.DROP) else [running[1 - victim]]:
            result = machine.wait().fails(1)
            assert re.search("No sign of life from rank|Lost the store|closed or reset", result.stderr)
            assert "as an emergency checkpoint" in result.stdout and "  loss " in result.stdout
            assert_in_our_words(machine)
        assert time.time() - struck < HEARTBEAT + 5 + SLACK
        reached = job.column("step")[-1]
        for machine in machines:
            machine.inflict(Fault.KILL)
            machine.heal()
        results = [machine.wait().ok() for machine in [start(number, reached + 6) for number in range(2)]]
    resumed = int(re.search(r"Resuming from step (\d+)", results[0].stdout)[1])
    assert resumed >= reached - 2 and "not continue bit for bit" in results[1].stdout
    losses = job.column("loss")
    assert losses[-1] < losses[0] - 0.1, "It goes on from the trained weights."


def test_a_rank_behind_nat_is_told_so(job):
    with hosts(2, behind_nat=[1]) as machines:
        flags = [*layout(1, 2), *meeting_at(machines[0])]
        ranks = [job.start(*flags, "--rank", n, fault=partial(pretending.on_host, machines[n])) for n in range(2)]
        for running in ranks:
            running.wait().fails(1, "Rank 1 is behind NAT", "192.168.1.2", "10.77.0.2", "VPN")

        fleet = Fleet(job, 1, 2, "allreduce", *meeting_at(machines[0]))
        member = fleet.start(0, host=machines[0])
        fleet.wait_for_members(0)
        outsider = fleet.start(1, host=machines[1])
        wait_until(lambda: "This machine is behind NAT" in outsider.output(), 30)
        fleet.wait_for_members(0)
        assert_in_our_words(member, outsider)
