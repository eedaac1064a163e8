"""Where a run saves when it is given no --checkpoint-path."""

import errno
import re
import shlex
import subprocess
from functools import partial
from pathlib import Path

import pytest

from highball.comm.control.addresses import free_loopback_url
from highball.comm.control.rendezvous import Rendezvous
from highball.common.errors import UsageError
from highball.training.checkpoints import run_folders
from tests.support import bad_disks
from tests.support.elastic import Fleet, stop
from tests.support.jobs import config_of, highball, layout, wait_until
from tests.support.sites import Run


def without_path(flags):
    index = flags.index("--checkpoint-path")
    del flags[index : index + 2]


def folders(home):
    return sorted((home / "runs").iterdir())


def chosen(flags, can_resume=None):
    config = config_of(flags, chooses=True)
    return run_folders.with_default_folder(config, Rendezvous(config.network, 0, 1), None, can_resume)


def test_each_run_has_a_new_folder_that_git_ignores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--model-name org/tiny --task-name https://me:hunter2@host/data"
    first, second = (chosen(flags).checkpoints.folder for _ in range(2))
    assert re.fullmatch(r"runs/tiny-\w{6}-1", first) and second == f"{first[:-1]}2"
    assert chosen(f"{flags} --rank 0 --metrics-file x", lambda _: True).checkpoints.folder == second
    for other in ("--lr 1", "--lr 1e-4", "--task-name other"):
        assert chosen(f"{flags} {other}", lambda _: True).checkpoints.folder not in (first, second)
    Path(first, "step-1").touch()
    subprocess.run(["git", "init", "--quiet"], check=True)
    assert not subprocess.check_output(["git", "status", "--porcelain"])
    config = chosen(flags).with_environment(command=("highball", "train", *flags.split()))
    assert "hunter2" not in run_folders.how_to_resume(config)
    assert run_folders.only_run_folder() == first
    Path(second, "step-1").touch()
    with pytest.raises(UsageError, match="several runs"):
        run_folders.only_run_folder()


def test_a_working_directory_without_room_for_runs_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").touch()
    with pytest.raises(UsageError, match="Give --checkpoint-path a folder that you can write to, or `none`"):
        chosen("--model-name tiny")


def test_ranks_on_two_disks_agree_on_a_folder_and_the_printed_command_resumes_it(job):
    job = job.variant("run", *layout(2, 1))
    without_path(job.flags)
    homes = [job.folder / name for name in "ab"]
    for home in homes:
        home.mkdir(parents=True)
    job.run("--seq-length", 10**4, *layout(1, 1), cwd=homes[0]).fails(2, "--seq-length")
    assert folders(homes[0]) == []
    job.run(cwd=homes[1]).ok()
    url = free_loopback_url()
    machines = [job.start("--dist-url", url, "--rank", rank, cwd=home) for rank, home in enumerate(homes)]
    commands = [re.search("To resume it, run: highball (.*)", each.wait().ok().stdout)[1] for each in machines]
    earlier, shared = folders(homes[1])
    assert [path.name for path in folders(homes[0])] == [shared.name] and list(job.saved(earlier)) == [4]
    machines = [
        job.start(*shlex.split(command)[1:], "--total-steps", 5, cwd=home)
        for command, home in zip(commands, homes, strict=True)
    ]
    assert all("Resuming from step 4" in each.wait().ok().stdout for each in machines)
    assert list(job.saved(shared)) == [4, 5]


def test_elastic_replicas_share_a_folder_without_flock(job):
    without_path(job.flags)
    fleet = Fleet(job, 1, 2, "allreduce")
    options = {"cwd": job.folder, "fault": partial(bad_disks.no_flock, errno.ENOLCK)}
    replicas = [job.start(*fleet.flags, "--rank", rank, **options) for rank in (0, 1)]
    wait_until(lambda: all("Replicas in the run: 0, 1" in replica.output() for replica in replicas))
    stop(*replicas)
    (folder,) = folders(job.folder)
    assert list(folder.glob("step-*/complete"))


def test_a_hosts_same_command_resumes_its_unfinished_run_after_a_kill_without_flock(job):
    run = Run(job, "--total-steps", 40, "--sync-steps", 2)
    without_path(run.flags)
    no_flock = partial(bad_disks.no_flock, errno.ENOSYS)
    run.start_host(cwd=job.folder, fault=no_flock)
    (folder,) = folders(job.folder)
    assert f"kept in runs/{folder.name}" in run.host.output()
    assert highball("invite", cwd=job.folder, fault=no_flock).ok().stdout.strip() == run.invite
    site = run.join("a", pace=0.05, faults=[no_flock])
    run.wait_for_work("a")
    run.host.kill()
    run.start_host(cwd=job.folder, fault=no_flock)
    assert "Resuming from step" in run.host.wait().ok().stdout and "Warning" not in site.wait().ok().stderr
    highball("export", "--output", "model", cwd=job.folder).ok()
    run.start_host(cwd=job.folder)
    assert len(folders(job.folder)) == 2


def test_a_host_that_saves_nothing_says_so(job):
    run = Run(job, "--checkpoint-path", "none")
    run.start_host(cwd=job.folder)
    run.join("a").wait().ok()
    output = run.host.wait().ok().stdout
    assert "was not saved" in output and "export" not in output and not (job.folder / "runs").exists()
