"""Nothing that happens to a site or to the host may stop the run, or lose a sync."""

import os
import signal
import time
from functools import partial

import pytest

from benchmarks.hosts import Fault, hosts, why_unavailable
from highball.sites.host import sync_log
from tests.support import pretending, sites
from tests.support.jobs import Job, wait_until
from tests.support.sites import Run

ENDLESS = ["--total-steps", 10**6, "--scheduler", "constant", "--lr", 2e-3, "--heartbeat-timeout", 3]
SYNCS = ["--sync-steps", 4, "--sync-fragments", 2, "--sync-delay", 0]


def end(run, **running):
    """Stop the host, and let the same command with a nearer last step finish the run."""
    os.kill(run.host.process.pid, signal.SIGINT)
    run.host.wait().fails(1, "stopped by a signal", "the same command resumes")
    run.start_host("--total-steps", run.job.column("step")[-1] + 40, "--min-sites", len(running))
    for process in (*running.values(), run.host):
        assert "other weights" not in process.wait().ok().stderr
    run.assert_sites_have_the_hosts_model(*running)
    assert run.job.column("step") == sorted(run.job.column("step"))
    assert run.job.column("tokens") == sorted(run.job.column("tokens"))


def test_sites_come_and_go(job):
    run = Run(job, *ENDLESS, *SYNCS)
    run.start_host()
    steady, killed, frozen = (run.join(name, pace=0.03) for name in ("steady", "killed", "frozen"))
    run.wait_for_work("steady", "killed", "frozen")

    killed.kill()
    os.killpg(frozen.process.pid, signal.SIGSTOP)
    for name in ("killed", "frozen"):
        run.wait_for_state(name, "gone")
    first_snapshot = min((job.checkpoints / "host" / "snapshots").iterdir())
    wait_until(lambda: not first_snapshot.exists())  # The log that the absent sites lack is removed with it.
    os.killpg(frozen.process.pid, signal.SIGCONT)
    restarted = run.join("killed", pace=0.03)
    run.wait_for_work("steady", "killed", "frozen")

    os.killpg(steady.process.pid, signal.SIGINT)
    steady.wait(10).fails(1, "Stopped by a signal")
    assert run.site("steady")["state"] == "gone" and run.site("steady")["note"] == "it was stopped"
    end(run, killed=restarted, frozen=frozen)
    assert "The host has stopped" in frozen.output() and "This run has already finished" not in frozen.output()
    assert [record["site"] for record in job.records("leave")][2] == "steady"
    assert len(list((job.checkpoints / "host" / "snapshots").iterdir())) <= sync_log._NEWEST_KEPT


def test_the_host_is_killed_in_its_writes_and_its_disk_fills(job, tmp_path):
    run = Run(job, *ENDLESS, *SYNCS)
    run.start_host(fault=partial(sites.killed_in_write, 60))
    running = {name: run.join(name, pace=0.03) for name in "ab"}
    ranks = None
    for nth in (3, 8, 13, 14):
        assert run.host.wait().status == -signal.SIGKILL
        ranks = ranks or [site.ranks() for site in running.values()]
        run.start_host(fault=partial(sites.killed_in_write, nth))
    run.host.wait()
    before = len(run.steps_of("a"))
    wait_until(lambda: len(run.steps_of("a")) > before + 10)  # With no host.

    full = tmp_path / "full"
    run.start_host(fault=partial(sites.disk_full_while, full))
    run.wait_for_work("a", "b")
    full.touch()
    wait_until(lambda: all("disk is full" in site.output() for site in running.values()))
    assert "disk is full" in run.status()["pause"] and "make room" in run.host.output()
    full.unlink()
    run.wait_for_work("a", "b")
    assert [site.ranks() for site in running.values()] == ranks
    end(run, **running)
    assert "loads a newer snapshot" not in running["a"].output()  # As it would, had it seen a sync that was lost.


def test_bad_updates_are_screened_and_the_site_recovers(tmp_path, models, corpus):
    job = Job(tmp_path, models("llama"), corpus, "--load-pretrained-model", "false", "--batch-size", 16)
    run = Run(job, *ENDLESS, *SYNCS, "--lr", 1e-4, "--micro-batch-size", 16, "--min-sites", 3)
    run.start_host()
    factor = tmp_path / "factor"
    running = {name: run.join(name, "--batch-size", 16, pace=0.05) for name in "ab"}
    running["bad"] = run.join("bad", "--batch-size", 16, pace=0.05, faults=[partial(sites.scale_updates_by, factor)])
    run.wait_for_work(*running)
    for number, reason in (("-1", "pointing against"), ("nan", "NaN"), ("1e4", "times the usual size")):
        factor.write_text(number)
        wait_until(lambda reason=reason: reason in run.site("bad")["note"], 60)
        assert run.site("bad")["state"] == "rejected"
        factor.unlink()
        run.wait_for_state("bad", "training")
        run.wait_for_work("bad")
    assert "The contribution of a" not in run.host.output() and "The contribution of b " not in run.host.output()
    assert "rejected a contribution" in running["bad"].output()
    end(run, **running)
    assert max(parameter.abs().max() for parameter in job.exported_model().parameters()) < 2
    assert job.column("loss")[-1] < job.column("loss")[0]


def test_a_slow_site_takes_a_smaller_batch_and_nobody_waits_for_it(job):
    run = Run(job, *ENDLESS, "--batch-size", 16, "--micro-batch-size", 16, "--sync-steps", 8)
    run.start_host()
    run.join("fast", faults=[partial(sites.slow_for_each_sequence, 0.01)])
    run.join("slow", faults=[partial(sites.slow_for_each_sequence, 0.04)])
    wait_until(lambda: 2 <= run.site("slow").get("sequences", 0) <= 6)
    run.wait_for_work("fast", "slow")
    assert run.site("fast")["sequences"] == 16
    steps = run.steps_of("fast")
    assert job.column("step")[-1] <= steps[-1] + 8


@pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))
def test_behind_nat_a_site_outlasts_resets_silence_and_a_new_address(job):
    with hosts(3, behind_nat=(1, 2)) as (server, home, other_home):
        run = Run(job, *ENDLESS, *SYNCS, "--quant-bits", 32, address=server.address)
        run.start_host(fault=partial(pretending.on_host, server))
        running = {
            name: run.join(name, pace=0.03, faults=[partial(pretending.on_host, machine)])
            for name, machine in (("a", home), ("b", other_home))
        }
        run.wait_for_work("a", "b")
        ranks = running["a"].ranks()
        for fault in (Fault.RESET, Fault.DROP):
            home.inflict(fault, after_bytes=20_000)
            run.wait_for_work("b")
            time.sleep(1)
            if fault is Fault.DROP:
                home.router.ip("address flush dev eth0")
                home.router.ip("address add 10.77.0.99/24 dev eth0")
            home.heal()
            run.wait_for_work("a", "b")
        assert running["a"].ranks() == ranks
        run.host.kill()
        run.start_host("--total-steps", job.column("step")[-1] + 40, fault=partial(pretending.on_host, server))
        for process in (*running.values(), run.host):
            process.wait().ok()
    run.assert_sites_have_the_hosts_model("a", "b")
