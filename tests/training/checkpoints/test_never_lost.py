"""Saving by time and in an emergency, who may use a checkpoint folder, and what a run says about its members."""

import json
import os
import re
import signal
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from highball.comm.control.addresses import free_loopback_url
from highball.training.checkpoints import format
from highball.training.checkpoints.retention import Retention
from highball.training.checkpoints.storage import Storage
from tests.support import bad_disks, faults, plain, pretending
from tests.support.elastic import Fleet, stop
from tests.support.jobs import Running, config_of, layout, stored_tensors, wait_until


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_saving_by_time_is_exact_and_is_the_default(job):
    assert config_of("--checkpoint-path x").checkpoints.seconds_between_saves == 30 * 60
    assert config_of("--checkpoint-path x --checkpoint-steps 5").checkpoints.seconds_between_saves is None
    job = job.variant("timed", *layout(2, 2, "diloco"), "--sync-steps", 4, "--total-steps", 30)
    timed = ["--checkpoint-minutes", 0.01, "--keep-checkpoints", 0]
    result = job.run(*timed, fault=partial(faults.slow_replica, 0, (0.05, 0.05))).ok()
    first, *_, last = job.saved()
    size = float(
        re.search(r"every 0.01 minutes and at the end. A checkpoint takes about ([\d.]+) MB", result.stdout)[1]
    )
    assert size * 1e6 == pytest.approx(sum(map(len, contents(job.saved()[first]).values())), rel=0.15)
    assert re.search("kB/update to replicas .* kB/update to stages", result.stdout)
    resumed = job.variant("resumed")
    resumed.run("--load-checkpoint-path", job.saved()[first]).ok()
    torch.testing.assert_close(stored_tensors(resumed.saved()[last]), stored_tensors(job.saved()[last]), rtol=0, atol=0)


def test_a_crash_saves_the_state_once_and_the_run_goes_on_from_it(job):
    whole, crashed = (job.variant(name, *layout(2, 2), "--total-steps", 8) for name in ("whole", "crashed"))
    whole.run().ok()
    assert crashed.run(fault=partial(faults.crash, 3, 5)).status == 1
    assert list(crashed.saved()) == [5] and len(list(crashed.saved()[5].glob("rank-*"))) == 2
    crashed.run().ok()
    assert crashed.column("loss") == whole.column("loss")
    plain.assert_same_weights(crashed.exported_model(), whole.exported_model(), atol=0)


def test_stages_that_saved_one_update_apart_resume_together(job):
    job = job.variant("run", *layout(2, 1), "--total-steps", 8)
    job.run(fault=partial(faults.crash, 1, 5))
    saved = job.saved()[5]
    earlier = saved.with_name(saved.name.replace("000000005", "000000004"))
    earlier.mkdir()
    (saved / "rank-0001").rename(earlier / "rank-0001")
    assert "Resuming from step 5" in job.run().ok().stdout
    assert job.column("step")[-3:] == [6, 7, 8]


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_ranks_save_when_their_terminal_closes_or_their_launcher_is_killed(job, number):
    running = job.start(*layout(1, 2), "--total-steps", 10**6)
    wait_until(lambda: job.records())
    os.kill(running.process.pid, number)
    wait_until(lambda: list(job.checkpoints.glob("*/complete")), 20)


def test_a_folder_belongs_to_one_live_job_and_to_one_run(job):
    first = Fleet(job, 1, 2, "allreduce", "--keep-checkpoints", 1)
    first.start(0, "--total-steps", 2).wait().ok()
    member = first.start(0)
    first.wait_for_members(0)
    before = contents(job.checkpoints)
    elsewhere = ["--dist-url", free_loopback_url()]
    strangers = [first.start(1, *elsewhere), first.start(1, "--job-id", "other"), job.start("--keep-checkpoints", 1)]
    for stranger in strangers:
        stranger.wait().fails(2, "Another job is using --checkpoint-path")
    assert contents(job.checkpoints) == before

    other = job.variant("other")
    other.run("--total-steps", 1).ok()
    first.start(1, "--checkpoint-path", other.checkpoints).wait().fails(2, "holds step 1 of another run")
    sharer = first.start(1)
    first.wait_for_members(0, 1)
    assert "Rank 1 was refused: --checkpoint-path holds" in member.output()
    foreign = other.saved()[1].rename(job.checkpoints / other.saved()[1].name)
    assert not any("was not saved" in result.stderr for result in stop(member, sharer))
    assert foreign.exists() and len(list(job.checkpoints.glob("step-*"))) == 2


def test_a_checkpoint_that_another_replica_is_writing_is_left_alone(tmp_path):
    storage = Storage("--checkpoint-path", str(tmp_path))
    retention = Retention(storage, config_of("--keep-checkpoints 1").checkpoints, shared=True, timeout=0.2)
    slower, faster = format.checkpoint_name(5, "a" * 16), format.checkpoint_name(6, "b" * 16)
    storage.write(f"{slower}/rank-0000/weights-00001.safetensors", b"")
    storage.write(f"{faster}/complete", b"")
    assert retention.keep_newest(1, faster, "run") is None and (tmp_path / slower).exists()
    storage.write(f"{slower}/complete", b"")
    assert retention.keep_newest(1, slower, "run") == faster and storage.list() == [faster]

    storage.write(f"{slower}/rank-0000/weights-00001.safetensors", b"")  # This time its writer has died.
    retention.keep_newest(1, faster, "run")
    time.sleep(0.5)
    retention.keep_newest(1, faster, "run")
    assert storage.list() == [faster]


def test_a_latecomer_with_a_later_checkpoint_of_the_run_takes_it_over(job):
    fleet = Fleet(job, 1, 2, "allreduce", "--scheduler", "constant")
    ahead, behind = job.folder / "ahead", job.folder / "behind"
    fleet.start(1, "--checkpoint-path", ahead, "--total-steps", 2, "--data-group-size", 2).wait().ok()
    job.run("--load-checkpoint-path", ahead, "--checkpoint-path", behind, "--total-steps", 3).ok()
    job.run("--checkpoint-path", ahead, "--total-steps", 400, "--batch-size", 1).ok()
    member = fleet.start(0, "--checkpoint-path", behind)
    wait_until(lambda: "Resuming from step 3" in member.output() and fleet.updates_of(0))
    assert "They will join it" not in member.output()
    latecomer = fleet.start(1, "--checkpoint-path", ahead)
    fleet.wait_for_members(0, 1)
    assert "They will join it" in latecomer.output() and fleet.updates_of(1)[2] == 401


def test_a_store_remembers_an_ended_run_and_its_keys_do_not_grow(job):
    fleet = Fleet(job, 1, 2, "allreduce")
    store = Running("store", "--dist-url", fleet.url)
    wait_until(lambda: "Serving" in store.output())
    client = dist.TCPStore("127.0.0.1", int(fleet.url.rsplit(":")[-1]))
    result = fleet.start(0, "--total-steps", 3).wait().ok()
    assert "Missing: 1" in result.stdout and "never trained with this one: 1" in result.stderr
    late = fleet.start(1, "--total-steps", 3, "--checkpoint-path", job.folder / "late").wait().ok()
    assert "already ended" in late.stdout and "another --job-id" in late.stdout
    assert not job.saved(job.folder / "late") and not fleet.updates_of(1)

    running = fleet.start(None, "--checkpoint-path", job.folder / "new")  # Other settings make it a new run.
    keys = []
    for _ in range(3):
        fleet.wait_for_members(0, 1)
        keys.append(client.num_keys())
        max(running.ranks(), key=lambda rank: rank.pid).kill()
        wait_until(lambda: len(fleet.rows()[-1][4]) == 1)
    assert keys[1] == keys[2]


def test_a_joining_replica_that_hangs_holds_the_others_up_for_one_timeout(job):
    fleet = Fleet(job, 1, 2, "allreduce", "--timeout", 4)
    fleet.start(0)
    fleet.wait_for_members(0)
    hanging = job.start(*fleet.flags, "--rank", 1, fault=faults.hang_while_joining)
    wait_until(lambda: "Taking the state" in hanging.output())
    time.sleep(1)
    assert 1 < fleet.wait_for_members(0) < 10


def test_a_joining_replica_is_refused_another_precision_and_prints_the_runs_compression(job):
    fleet = Fleet(job, 1, 2, "diloco", "--link-mbit", 2)
    member = fleet.start(0)
    fleet.wait_for_members(0)
    other = job.start(*fleet.flags, "--rank", 1, fault=partial(pretending.pretend_precision, "bf16"))
    other.wait().fails(2, "the precision: fp32 on rank 0, but bf16 on rank 1", "the same --precision")
    wait_until(lambda: "Rank 1 was refused" in member.output() and "the precision" in member.output())
    slower = job.start(*fleet.flags, "--rank", 1, fault=partial(faults.slow_dry_run, 0.5))
    wait_until(lambda: "Replica 1 joined" in member.output() and "compression" in slower.output())
    chosen = re.search(r"the compression is (.*?):", member.output())[1]
    assert re.findall(r"compression.*?(--sync-steps.*?)[:.]\s", slower.output()) == [chosen]


@pytest.mark.parametrize(("mode", "kind"), [("diloco", "outer_momentum"), ("sparseloco", "residual")])
def test_outer_state_carries_over_to_another_number_of_replicas(job, mode, kind):
    flags = ["--sync-steps", 4, *(["--sync-fragments", 1, "--sync-delay", 0] if mode == "diloco" else [])]
    job.run(*layout(1, 2, mode), *flags).ok()
    job.run(*layout(1, 3, mode), *flags, "--total-steps", 5).ok()

    def mean(step):
        by_key = {}
        for (_, stored_kind, key), tensor in stored_tensors(job.saved()[step]).items():
            by_key.setdefault(key, []).extend([tensor] if stored_kind == kind else [])
        return {key: torch.stack(tensors).mean(dim=0) for key, tensors in by_key.items() if tensors}

    assert all(tensor.any() for tensor in mean(4).values() if len(tensor) > 1000)
    torch.testing.assert_close(mean(5), mean(4))


def test_each_record_has_the_loss_of_its_own_update(job):
    local, diloco = (job.variant(name, "--lr", 0, "--total-steps", 8) for name in ("local", "diloco"))
    local.run(*layout(1, 2, "local"), "--sync-steps", 100).ok()
    job.run(*layout(1, 2), "--lr", 0, "--total-steps", 8).ok()
    diloco.run(*layout(1, 2, "diloco"), "--sync-steps", 4, "--sync-fragments", 1).ok()
    own, mean = local.column("loss"), job.column("loss")
    assert diloco.column("loss") == pytest.approx([mean[n] if n % 4 == 3 else own[n] for n in range(8)], abs=1e-5)
    assert len(set(own)) == 8


def test_the_place_in_the_data_is_kept_in_tokens(job, corpus):
    job.run("--lr", 0, "--total-steps", 3).ok()
    assert "repeat" not in job.run("--lr", 0, "--seq-length", 8).ok().stderr
    expected = plain.byte_sequences(corpus, 8)[3 * 4 * 2 :][:4]
    model = job.exported_model()
    assert job.column("loss")[-1] == pytest.approx(model(expected, labels=expected).loss.item(), abs=1e-5)
    assert "will repeat what was trained on" in job.run("--shuffle", "true", "--total-steps", 5).ok().stderr


def test_start_up_says_what_will_not_be_saved(job):
    job.run(fault=partial(bad_disks.little_free_space, 1000)).fails(2, "A checkpoint takes", "only 1 kB free")
    crowded = job.run("--checkpoint-steps", 1, fault=partial(bad_disks.little_free_space, 10**6)).ok()
    assert "too little for 3" in crowded.stderr
    empty = job.folder / "empty"
    empty.mkdir()
    assert "the trained model will not be saved" in job.run("--checkpoint-path", "none", cwd=empty).ok().stdout
    assert not any(empty.iterdir())


def test_a_password_in_the_checkpoint_url_goes_nowhere(job, tmp_path):
    url = "memory://user:hunter2@host/run?signature=hunter2"
    env = {"WANDB_PROJECT": "test", "WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path)}
    results = [job.run("--checkpoint-path", url, env=env).ok(), job.run("--load-checkpoint-path", url).fails(2)]
    results.append(job.run("--checkpoint-path", "unknown://user:hun/ter2@host/run").fails(2, "unknown://host/run"))
    assert "Saved step 4 to memory://host/run" in results[0].stdout
    assert "ter2" not in json.dumps([vars(result) for result in results])
    assert not any(b"hunter2" in data for data in contents(tmp_path).values())


def test_exported_files_follow_the_umask(job):
    job.run().ok()
    assert len({path.stat().st_mode for path in job.export().iterdir()}) == 1
