import json
import os
import shutil
from functools import partial

import pytest
import torch

from highball.comm.control.addresses import free_loopback_url
from highball.training.checkpoints import format
from tests.support import bad_disks, plain
from tests.support.jobs import highball, layout, stored_tensors, wait_until

SHARDED = [*layout(1, 2, "sharded_ps"), "--checkpoint-steps", 2, "--total-steps", 6, "--total-scheduler-steps", 8]


def assert_same_end(job, other, step):
    torch.testing.assert_close(stored_tensors(job.saved()[step]), stored_tensors(other.saved()[step]), rtol=0, atol=0)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("step", "rank", "nth"), [(4, 0, 1), (4, 1, 2), (2, 1, 0)], ids=["tensors", "manifest", "first save"]
)
def test_a_kill_while_saving_loses_only_the_steps_since_the_last_checkpoint(job, step, rank, nth):
    whole, killed = (job.variant(name, *SHARDED, "--keep-checkpoints", 1) for name in ("whole", "killed"))
    whole.run().ok()
    assert killed.run(fault=partial(bad_disks.killed_while_saving, step, rank, nth)).status == -9
    killed.metrics.write_bytes(killed.metrics.read_bytes() + b'{"event": "tr')
    result = killed.run().ok()
    assert f"not whole, at step {step}" in result.stderr and ("Resuming from step 2" in result.stdout) == (step == 4)
    assert_same_end(killed, whole, 6)
    assert list(killed.saved()) == [6]
    lines = killed.metrics.read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines if '"train"' in line][step - 8 :] == list(range(step - 1, 7))


@pytest.mark.parametrize("mode", ["sharded_ps", "cocktail_sgd"])
def test_a_damaged_checkpoint_gives_way_to_the_newest_whole_one_and_none_whole_stops_the_run(job, mode):
    job = job.variant("run", *SHARDED, "--dp-mode", mode)
    job.run("--total-steps", 8, "--checkpoint-steps", 1, "--keep-checkpoints", 0).ok()
    expected, saved = stored_tensors(job.saved()[8]), job.saved()
    flip_a_bit(next(saved[8].glob("rank-0001/exp_avg-*")))
    os.truncate(next(saved[7].glob("rank-0000/weights-*")), 100)
    next(saved[6].glob("rank-0001/exp_avg_sq-*")).unlink()
    flip_a_bit(saved[5] / "rank-0001" / "manifest.json")
    result = job.run("--total-steps", 8, "--checkpoint-steps", 0).ok()
    assert "Resuming from step 4" in result.stdout
    assert all(
        why in result.stderr for why in ("does not match its checksum", "100 bytes", "is missing", "manifest.json")
    )
    torch.testing.assert_close(stored_tensors(job.saved()[8]), expected, rtol=0, atol=0)

    for manifest in job.checkpoints.glob("*/rank-0000/manifest.json"):
        manifest.unlink()
    before = sorted(job.checkpoints.rglob("*"))
    job.run().fails(2, "is whole", "nobody holds stage 0")
    assert sorted(job.checkpoints.rglob("*")) == before


def test_a_full_disk_keeps_the_earlier_checkpoint(job):
    job = job.variant("run", *SHARDED, "--keep-checkpoints", 1)
    result = job.run("--total-steps", 4, fault=partial(bad_disks.disk_full, 4, 1))
    result.fails(1, "without a new checkpoint", "rank 1 cannot write", "No space left")
    assert [step for step, folder in job.saved().items() if (folder / "complete").exists()] == [2]
    assert "step 4 was not saved" in job.run(fault=partial(bad_disks.disk_full, 4, 0)).ok().stderr
    assert list(job.saved()) == [6]


def test_keep_checkpoints_removes_only_what_was_written_by_training(job):
    job.run("--checkpoint-steps", 1, "--total-steps", 2).ok()
    first = job.saved()[1]
    mine = [job.checkpoints / "notes.txt", first / "notes.txt", first / "rank-0000" / "model.safetensors"]
    for path in mine:
        path.write_text("mine")
    job.run("--checkpoint-steps", 1, "--total-steps", 6, "--keep-checkpoints", 2).ok()
    assert list(job.saved()) == [1, 5, 6] and all(path.read_text() == "mine" for path in mine)
    assert {path for path in first.rglob("*") if path.is_file()} == set(mine[1:])


def test_a_second_job_on_the_same_path_is_refused(job):
    job.start("--total-steps", 10**6)
    wait_until(lambda: job.records())
    job.run(*layout(1, 2)).fails(2, "Another job is using --checkpoint-path")
    assert not job.metrics.with_suffix(".jsonl.1").exists()


def test_a_path_that_cannot_be_written_is_refused_before_training(job):
    job.run("--checkpoint-path", job.data / "inside-a-file").fails(2, "--checkpoint-path")
    job.run("--load-checkpoint-path", job.folder / "typo").fails(2, "holds no checkpoint")
    job.run().ok()
    job.run("--checkpoint-path", job.saved()[4]).fails(2, "one step's folder")


@pytest.mark.parametrize("flags", [[], SHARDED], ids=["one rank", "sharded"])
def test_a_save_on_a_disk_that_hangs_has_a_deadline_and_the_run_goes_on(job, flags):
    hang = partial(bad_disks.disk_hangs, 2, 1 if flags else 0)
    result = job.run(*flags, "--checkpoint-steps", 2, "--total-steps", 4, "--timeout", 4, fault=hang).ok()
    assert "step 2 was not saved" in result.stderr and "no answer within 4 s" in result.stderr
    assert list(job.saved()) == [4]


def test_a_newer_format_is_refused_and_not_mistaken_for_damage(job):
    job.run().ok()
    path = job.saved()[4] / "rank-0000" / "manifest.json"
    path.write_bytes(format.encode_manifest(format.decode_manifest(path.read_bytes(), "") | {"version": 99}))
    job.run("--total-steps", 6).fails(2, "format version 99")


def test_export_does_not_overwrite_unasked(job):
    job.run().ok()
    export = ["export", "--checkpoint-path", job.checkpoints, "--output", output := job.export()]
    (output / "notes.txt").write_text("mine")
    highball(*export).fails(2, "--overwrite")
    highball(*export, "--overwrite", "true").ok()
    assert (output / "notes.txt").read_text() == "mine"


class TestWithoutASharedDisk:
    def run(self, job, *flags, machines=("0-1", "2-3")):
        disks = [job.folder / f"disk-{number}" for number in range(len(machines))]
        common = ["--total-scheduler-steps", 6, *flags]
        return disks, job.run_machines(
            *([*common, "--ranks", r, "--checkpoint-path", d] for r, d in zip(machines, disks, strict=True))
        )

    def test_an_empty_disk_gets_replicated_state_from_a_peer(self, job):
        whole = job.variant("whole", *layout(2, 2), "--total-steps", 6)
        whole.run().ok()
        disks, _ = self.run(job, *layout(2, 2))
        shutil.rmtree(disks[0])
        _, results = self.run(job, *layout(2, 2), "--total-steps", 6)
        assert "Rank 0 takes" in results[0].ok().stdout and results[1].ok()
        assert job.column("loss") == whole.column("loss")
        for disk in disks:
            plain.assert_same_weights(job.exported_model("--checkpoint-path", disk), whole.exported_model(), atol=0)

    def test_ranks_agree_on_the_newest_step_that_is_whole_among_them(self, job):
        whole = job.variant("whole", *layout(2, 1), "--total-steps", 6)
        whole.run().ok()
        disks, _ = self.run(job, *layout(2, 1), "--checkpoint-steps", 2, machines="01")
        shutil.rmtree(job.saved(disks[1])[4])
        _, results = self.run(job, *layout(2, 1), "--total-steps", 6, machines="10")  # And they have swapped disks.
        assert "Resuming from step 2" in results[1].ok().stdout and results[0].ok()
        plain.assert_same_weights(job.exported_model("--checkpoint-path", *disks), whole.exported_model(), atol=0)
        export = ["export", "--checkpoint-path", disks[1], "--output", job.folder / "half"]
        job_part = [path for step, path in job.saved(disks[1]).items() if step == 6]
        highball(*export[:2], *job_part, *export[3:]).fails(2, "nobody holds stage 1 of 2")

    def test_a_compressed_replica_restarts_from_the_global_model(self, job):
        flags = [*layout(2, 2, "cocktail_sgd"), "--checkpoint-steps", 1]
        disks, _ = self.run(job, *flags)
        first, second = (stored_tensors(job.saved(disk)[4]) for disk in disks)
        shared = {key[1:]: tensor for key, tensor in first.items() if key[1] == "weights"}
        torch.testing.assert_close({k[1:]: t for k, t in second.items() if k[1] == "weights"}, shared, rtol=0, atol=0)
        shutil.rmtree(disks[1])
        # With next to nothing sent and no learning, the next checkpoint shows what was restored.
        _, results = self.run(job, *flags, "--total-steps", 5, "--lr", 0, "--randomp-ratio", 1e-9)
        assert "replica 1 is gone. It restarts from the global model" in results[0].ok().stderr and results[1].ok()
        for disk, expected in (
            (disks[0], {key[2]: t for key, t in first.items() if key[1] == "local"}),
            (disks[1], {key[1]: t for key, t in shared.items()}),
        ):
            for (_, kind, key), tensor in stored_tensors(job.saved(disk)[5]).items():
                assert kind != "local" or (tensor != expected[key]).sum() <= 2

    def test_a_compressed_run_that_lost_a_disk_carries_on_in_other_slices(self, job):
        disks, _ = self.run(job, *layout(1, 2, "cocktail_sgd"), machines="01")
        shutil.rmtree(disks[1])
        # The first replica's range of the error feedback now takes in some that was the lost one's.
        _, results = self.run(job, *layout(1, 2, "cocktail_sgd", tensor_size=2), "--total-steps", 5)
        assert "replica 1 is gone" in results[0].ok().stderr and results[1].ok()
        assert job.column("step") == [1, 2, 3, 4, 5]

    def test_one_full_disk_does_not_void_a_checkpoint_that_another_holds_whole(self, job):
        url = free_loopback_url()
        flags = [
            [*layout(1, 2), "--dist-url", url, "--rank", n, "--checkpoint-path", job.folder / str(n)] for n in (0, 1)
        ]
        machines = [job.start(*own, fault=partial(bad_disks.disk_full, 4, 1)) for own in flags]
        assert "rank 1 cannot write" in machines[0].wait().ok().stderr and machines[1].wait().ok()
        job.export("--checkpoint-path", job.folder / "0")

    def test_another_runs_checkpoints_on_one_disk_are_refused(self, job):
        job.run("--checkpoint-path", job.folder / "disk-0", "--total-steps", 2).ok()
        job.run("--checkpoint-path", job.folder / "disk-1").ok()
        for result in self.run(job, *layout(1, 2), "--total-steps", 6, machines="01")[1]:
            result.fails(2, "different runs", "disk-0 on rank 0", "disk-1 on rank 1")

    def test_a_shard_that_nobody_holds_is_named(self, job):
        disks, _ = self.run(job, *layout(1, 2, "sharded_ps"), machines="01")
        shutil.rmtree(disks[1])
        for result in self.run(job, *layout(1, 2, "sharded_ps"), "--total-steps", 6, machines="01")[1]:
            result.fails(2, "nobody holds shard 1 of stage 0 (rank-0001)")
        highball("export", "--checkpoint-path", disks[0], "--output", job.folder / "model").fails(
            2, "nobody holds shard 1"
        )
