"""Which checkpoints stay, and what gives way when the disk is full."""

import shutil
from functools import partial

import torch

from highball.comm.control.addresses import free_loopback_url
from highball.comm.control.rendezvous import Rendezvous
from highball.optimizer.stateful import WEIGHTS, TensorShard
from highball.training.checkpoints.saver import Saver
from tests.support import bad_disks
from tests.support.jobs import config_of, layout
from tests.support.sites import Run

SIZE = 4_000_000


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def steps_in(folder):
    return sorted(int(path.parent.name.split("-")[1]) for path in folder.glob("step-*/complete"))


class Launch:
    """One rank that saves SIZE bytes at a time, on a disk with room for `checkpoints` of them."""

    def __init__(self, folder, monkeypatch, checkpoints=100, flags="", run="ours"):
        monkeypatch.undo()
        bad_disks.small_disk(folder, checkpoints * SIZE, monkeypatch.setattr)
        config = config_of(f"--checkpoint-path {folder} --checkpoint-steps 1 {flags}")
        self.folder, self.run = folder, run
        self.saver = Saver(config, Rendezvous(config.network, 0, 1))
        self.saver.saved_step = max((step for step in self.steps() if step < 100), default=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.saver.__exit__()

    def steps(self):
        return steps_in(self.folder)

    def arguments(self, step, finished=False):
        shards = [TensorShard(WEIGHTS, "weight", 0, torch.zeros(SIZE // 4))]
        return step, shards, {"lineage": {"run_id": self.run}, "finished": finished}, torch.device("cpu")

    def save(self, *steps):
        for step in steps:
            self.saver.start(*self.arguments(step), doubtful=False)
            self.saver.wait()
        return self.steps()

    def end(self, step, finished=True):
        self.saver.save_last(*self.arguments(step, finished), doubtful=False)
        return self.steps()


def test_the_last_two_stay_with_the_best_and_those_that_were_to_be_kept(tmp_path, monkeypatch):
    with Launch(tmp_path, monkeypatch, flags="--keep-checkpoints 0") as launch:
        launch.save(1, 2)
    with Launch(tmp_path, monkeypatch, flags="--evaluation-data x --evaluation-steps 1") as launch:
        for step, loss in enumerate([float("nan"), 3.0, 2.0, 2.5, 2.6, 2.7], start=3):
            launch.saver.note_loss(step, loss)
            launch.save(step)
        assert launch.steps() == [1, 2, 5, 7, 8]
        launch.saver.note_loss(7, 1.0)  # A host's evaluation ends after the save.
        assert launch.save(9, 10) == [1, 2, 7, 9, 10]


def test_a_run_leaves_room_for_its_next_save(tmp_path, monkeypatch):
    with Launch(tmp_path, monkeypatch, 2.5) as launch:
        assert [launch.save(step) for step in (1, 2, 3)] == [[1], [2], [3]]
        assert launch.end(4) == [3, 4]
    with Launch(tmp_path, monkeypatch, 2.5) as launch:
        launch.saver.save_alone(*launch.arguments(5), "exit", lambda: None)
        assert launch.steps() == [4, 5]


def test_only_a_finished_run_gives_up_its_only_checkpoint_and_only_if_that_helps(tmp_path, monkeypatch):
    with Launch(tmp_path, monkeypatch, run="theirs") as launch:
        launch.save(100)
    with Launch(tmp_path, monkeypatch, 3.5, "--keep-checkpoints 0") as launch:
        assert launch.save(1, 2, 3) == [1, 2, 100]
    with Launch(tmp_path, monkeypatch, 1.5) as launch:
        assert launch.end(4) == [1, 2, 100]
    with Launch(tmp_path, monkeypatch, 2.5) as launch:
        assert launch.end(4, finished=False) == [1, 2, 100]
        assert launch.end(4) == [4, 100]


def test_what_a_killed_save_has_left_goes_first(tmp_path, monkeypatch):
    with Launch(tmp_path, monkeypatch) as launch:
        launch.save(1, 9)
    next(tmp_path.glob("step-*9-*/complete")).unlink()
    with Launch(tmp_path, monkeypatch, 2.5) as launch:
        assert launch.end(2) == [1, 2]


def test_stages_give_up_their_only_checkpoint_together_or_not_at_all(job):
    job = job.variant("run", *layout(2, 1))
    disks = [job.folder / f"disk-{rank}" for rank in (0, 1)]

    def run(steps, *capacities):
        flags = ["--total-steps", steps, "--dist-url", free_loopback_url(), "--keep-checkpoints", 1]
        machines = [
            job.start(*flags, "--rank", rank, "--checkpoint-path", disk, fault=fault)
            for rank, (disk, fault) in enumerate(zip(disks, capacities, strict=True))
        ]
        return [machine.wait().status for machine in machines], list(map(steps_in, disks))

    assert run(2, None, None) == ([0, 0], [[2], [2]])
    tight = [partial(bad_disks.small_disk, disk, 1.5 * bytes_in(disk)) for disk in disks]
    assert run(3, tight[0], partial(bad_disks.disk_full, 3, 1)) == ([1, 1], [[2], [2]])
    assert run(3, *tight) == ([0, 0], [[3], [3]])


def test_a_host_ends_on_a_disk_that_its_checkpoints_and_snapshots_would_fill(job):
    run = Run(job, "--total-steps", 24, "--sync-steps", 2, "--quant-bits", 32, "--lockstep", "--checkpoint-steps", 2)
    run.start_host(fault=partial(bad_disks.small_disk, job.checkpoints, 10 * 4 * 50_720))  # Ten times the weights.
    for process in (run.join("a"), run.host):
        process.wait().ok()
    assert "for lack of room" in run.host.output() and steps_in(job.checkpoints)[-1] == 24
    shutil.rmtree(job.checkpoints / "host")
    run.assert_sites_have_the_hosts_model("a")
