"""`highball pause` and `highball resume`, and a site that has missed the end of its run."""

import logging
import os
import signal
from functools import partial

import pytest

from highball.comm.control.addresses import free_loopback_url
from highball.comm.rpc import outage
from highball.comm.rpc import sites_pb2 as pb
from highball.common import retry
from highball.common.errors import HighballError
from highball.sites.site import standby
from highball.sites.site.downloads import Downloads
from tests.sites.simulation import World, steps
from tests.support.jobs import Running, highball, wait_until
from tests.support.sites import Run

ENDLESS = ["--total-steps", 10**6, "--scheduler", "constant", "--lr", 2e-3, "--heartbeat-timeout", 5]
SYNCS = ["--sync-steps", 8, "--sync-fragments", 2]


def steer(command, run, name):
    return highball(command, "--cache-dir", run.job.folder / name).ok().stdout


def finish(run, *flags):
    """Restart the host with a last step that is near."""
    os.kill(run.host.process.pid, signal.SIGINT)
    run.host.wait()
    run.start_host("--total-steps", run.job.column("step")[-1] + 16, *flags)


def hang_in_download_while(path):
    original = Downloads.fetch

    def fetch(downloads, client, blobs, what):
        if what != "the model's config and tokenizer":
            path.with_suffix(".reached").touch()
            wait_until(lambda: not path.exists())
        original(downloads, client, blobs, what)

    Downloads.fetch = fetch


def test_a_site_pauses_and_resumes_whatever_its_host_does(job, tmp_path):
    run = Run(job, *ENDLESS, *SYNCS)
    run.start_host()
    highball("pause", "--cache-dir", tmp_path / "a").fails(2, "No site is running", "--cache-dir")

    (slow := tmp_path / "slow").touch()
    faults = [partial(hang_in_download_while, slow)]
    site = run.join("a", "--data-group-size", 2, "--dp-mode", "zero1", "--when-idle", pace=0.02, faults=faults)
    wait_until(slow.with_suffix(".reached").exists)
    assert "cannot tell whether another program uses the device: it needs an NVIDIA card" in site.output()
    assert "a is paused, and its device is free" in steer("pause", run, "a")
    run.wait_for_state("a", "paused")
    slow.unlink()
    assert "a has resumed." in steer("resume", run, "a")
    assert "a was not paused." in steer("resume", run, "a")

    run.wait_for_work("a")
    ranks = site.ranks()
    assert "The host has all of this site's work." in steer("pause", run, "a")
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)
    assert run.site("a")["state"] == "paused"
    assert run.status()["tokens"] == len(run.steps_of("a")) * 4 * 16
    assert "paused already" in steer("pause", run, "a")
    steer("resume", run, "a")
    run.wait_for_work("a")
    assert "Going on with the optimizer's state" in site.output() and "Going on from the global" in site.output()
    assert len(list((tmp_path / "a").glob("metrics*"))) == 1

    run.host.kill()
    assert "last work could not be sent" in steer("pause", run, "a")
    run.start_host()
    run.wait_for_state("a", "paused")

    site.kill()  # As in a reboot. Its files are left, and mean nothing.
    highball("resume", "--cache-dir", tmp_path / "a").fails(2, "No site is running")
    site = run.join("a", pace=0.02)
    other = run.join("b", pace=0.02)
    run.wait_for_work("a", "b")
    steer("pause", run, "a")
    run.wait_for_work("b")
    wait_until(lambda: all(record["replicas"] == 1 for record in run.job.records()[-6:]))  # The last syncs lack a.
    finish(run)
    assert "The run has finished" in site.wait().ok().stdout
    other.wait().ok()
    assert not list(tmp_path.glob("*/running/*"))


def test_all_sites_of_a_cache_pause_and_end_on_ctrl_c_or_when_they_are_removed(job, tmp_path):
    run = Run(job, *ENDLESS, *SYNCS, "--lockstep", "--min-sites", 2)
    run.start_host()
    cache = ["--cache-dir", tmp_path / "shared"]
    sites = {name: run.join(name, *cache, pace=0.02) for name in "ab"}
    run.wait_for_work("a", "b")
    said = steer("pause", run, "shared")
    assert "a is paused" in said and "b is paused" in said
    wait_until(lambda: "since the run is in lockstep" in run.status()["pause"])
    assert steer("resume", run, "shared").count("has resumed") == 2
    run.wait_for_work("a", "b")

    steer("pause", run, "shared")
    os.killpg(sites["a"].process.pid, signal.SIGINT)
    sites["a"].wait().fails(1, "Stopped by a signal while paused")
    assert [run.site(name)["state"] for name in "ab"] == ["gone", "paused"]


def hurry_partners():
    standby._PARTNERS_SECONDS = 2.0


def test_one_machine_pauses_a_site_of_two_and_one_stage_its_pipeline(job, tmp_path):
    run = Run(job, *ENDLESS, *SYNCS, "--pipeline-group-size", 2)
    run.start_host()
    lab = ["--name", "lab", "--data-group-size", 2, "--dist-url", free_loopback_url()]
    machines = [run.join(f"lab{rank}", *lab, "--ranks", rank, pace=0.05, faults=[hurry_partners]) for rank in (0, 1)]
    stages = [run.join(name, "--as-stage", pace=0.05) for name in "xy"]
    run.wait_for_work("lab", "pipeline-1")

    commands = [Running("pause", "--cache-dir", tmp_path / name) for name in ("lab1", "y")]
    for command in commands:
        assert "The host has all of this site's work." in command.wait().ok().stdout
    wait_until(lambda: run.site("lab")["note"] == "at another of its machines")
    assert run.site("lab")["state"] == run.site("y")["state"] == "paused"

    steer("resume", run, "y")
    steer("resume", run, "lab1")
    run.wait_for_work("lab", "pipeline-1")
    assert all("Going on with the optimizer's state" in each.output() for each in (machines[0], stages[1]))
    assert sorted(row["name"] for row in run.status()["sites"]) == ["lab", "x", "y"]


def test_the_host_forgets_a_paused_site_that_falls_silent():
    world = World(steps(10**4))
    world.join("a")
    protocol = world.host.protocol
    report = pb.SiteReport(site="1", name="b", state="LEFT", pause=pb.Pause(cause="BUSY_DEVICE"))
    world.host.report(report)
    world.run(2)
    assert [(row.name, row.state) for row in protocol.members.pauses.rows(())] == [("b", "paused")]
    world.run(5)
    assert not protocol.members.pauses.rows(()) and world.ledger.step


class Clock:
    def __init__(self):
        self.now = self.slept = 0.0

    def monotonic(self):
        return self.now

    def time(self):
        return self.now + self.slept


@pytest.mark.parametrize(
    ("host_had_stopped", "slept", "gives_up_at", "notice", "error"),
    [
        (False, 9000, 600, "The run was due to end", "most likely finished"),
        (False, 0, 20_000, "The run was due to end", "--give-up-after"),
        (True, 9000, 20_000, "ask its owner whether it has", "--give-up-after"),
    ],
)
def test_a_site_that_may_have_missed_the_end_says_so(monkeypatch, host_had_stopped, slept, gives_up_at, notice, error):
    world = World(steps(10**4))
    site = world.join("a")
    world.run(5)
    assert site.protocol.directive.seconds_left == pytest.approx(10**4 * 12 * 0.04, rel=0.1)
    world.host.protocol.trouble = "The host has stopped." * host_had_stopped
    world.run(2)

    clock = Clock()
    notices = []
    for module in (outage, retry):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(logging.getLogger(retry.__name__), "info", lambda _, text, extra: notices.append(text))
    lost = outage.Outage(give_up_after=20_000)
    lost.hear(site.protocol.directive)
    clock.slept = slept
    with pytest.raises(HighballError, match=error):
        while clock.now < 10**5:
            lost.note_failure(OSError("No host."), has_connected=True)
            clock.now += 1
    assert clock.now == gives_up_at
    assert notice in notices[-1] and "gives up in" in notices[-1] and len(notices) >= gives_up_at / 320
