import ipaddress
import os
import signal
import socket
import subprocess
import sys
from functools import partial

import psutil
import pytest

from benchmarks import hosts
from highball.comm.control.addresses import free_loopback_url
from tests.support import faults, pretending, samples
from tests.support.jobs import ROOT, Running, highball, layout, wait_until

ENDLESS = ["--total-steps", 10**6]


def training(job, *flags, **options):
    running = job.start(*ENDLESS, *flags, **options)
    wait_until(lambda: job.records())
    return running, running.ranks()


def all_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


def test_a_run_on_one_machine_listens_on_loopback_only(job):
    _, ranks = training(job, *layout(2, 2))
    addresses = [c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(addresses) > 4 and all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_more_ranks_than_gpus_gives_both_numbers_before_any_loading(job):
    unloadable = ["--model-name", "./nowhere"]
    job.run(*layout(1, 3), *unloadable, fault=partial(pretending.gpus, 2)).fails(2, "runs 3 ranks, but has 2 GPUs")
    job.run(*layout(1, 2), *unloadable, "--use-cuda").fails(2, "ask for --device cuda, but torch")
    job.run(*unloadable, "--cuda-id", 5, fault=partial(pretending.gpus, 2)).fails(2, "--cuda-id is 5", "2 GPUs")


@pytest.mark.parametrize(("started", "forgotten"), [("0,2", "rank 1 of 3"), ("1-2", "for rank 0 on 127.0.0.1")])
def test_a_forgotten_rank_is_named_within_the_timeout(job, started, forgotten):
    job.run(*layout(1, 3), "--ranks", started, "--timeout", 5, "--dist-url", free_loopback_url()).fails(1, forgotten)


def test_a_rank_started_twice_is_refused(job):
    machines = job.start_machines(*([*layout(1, 3), "--rank", rank, "--timeout", 8] for rank in (0, 1, 1)))
    assert sum("already has a rank 1" in running.wait().stderr for running in machines) == 1


def test_jobs_with_different_ids_share_an_address(job):
    url = ["--dist-url", free_loopback_url(), *layout(1, 2)]
    training(job, *url, "--job-id", "first")
    second = job.variant("second")
    second.run(*url, "--job-id", "second").ok()
    assert second.column("step") == [1, 2, 3, 4]


def test_a_port_that_something_else_holds_is_an_error_and_no_hang(job):
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"tcp://127.0.0.1:{other.getsockname()[1]}"
        job.run(*layout(1, 2), "--dist-url", url, "--timeout", 2).fails(2, "does not answer as a store")


def test_a_wrong_interface_gets_the_list_of_real_ones(job):
    job.run(*layout(1, 2), "--net-interface", "ib7").fails(2, "'ib7'", "(127.0.0.1)")


def test_nccl_without_gpus_is_refused_by_name(job):
    job.run(*layout(1, 2), "--dp-backend", "nccl").fails(2, "--dp-backend nccl", "CPU")


@pytest.mark.skipif(bool(hosts.why_unavailable()), reason="needs root and iproute2")
def test_a_firewall_between_two_ranks_names_the_pair_and_the_addresses(job):
    with hosts.hosts(3) as machines:
        machines[1].ip(f"route add prohibit {machines[2].address}")
        flags = [*layout(1, 3), "--dist-url", f"tcp://{machines[0].address}:9000"]
        for command, trouble in (
            (["train", *job.flags], "rank 1 (10.77.0.2) cannot reach rank 2 (10.77.0.3 port"),
            (["doctor"], "Rank 1 cannot reach 10.77.0.3 port"),
        ):
            ranks = [
                Running(*command, *flags, "--rank", rank, fault=partial(pretending.on_host, host))
                for rank, host in enumerate(machines)
            ]
            for error in [running.wait().fails(1, trouble).stderr for running in ranks]:
                assert "reach rank 0" not in error and "reach 10.77.0.1" not in error


@pytest.mark.parametrize("difference", ["flag", "config", "weights", "data"])
def test_ranks_that_differ_are_told_the_setting_and_both_values(job, models, tmp_path, difference):
    samples.tiny_model("gpt2", seed=1).save_pretrained(tmp_path / "retrained")
    other_text = samples.write_rows(tmp_path / "other.jsonl", [{"text": text} for text in samples.prose(60, seed=1)])
    flags, message = {
        "flag": (["--lr", 0.5], "--lr: 0.01 on rank 0, but 0.5 on rank 1"),
        "config": (["--model-name", models(layer_norm_epsilon=0.1)], "layer_norm_epsilon: 1e-05 on rank 0, but 0.1"),
        "weights": (["--model-name", tmp_path / "retrained"], "different weights under --model-name"),
        "data": (["--task-name", other_text], "the tokens of --task-name"),
    }[difference]
    for result in job.run_machines([*layout(1, 2), "--rank", 0], [*layout(1, 2), "--rank", 1, *flags]):
        result.fails(2, message)


def test_bad_input_on_one_machine_stops_the_others_with_its_cause(job):
    first, second = job.run_machines(
        [*layout(1, 2), "--rank", 0], [*layout(1, 2), "--rank", 1, "--task-name", "./gone.jsonl"]
    )
    first.fails(2, "Rank 1 stopped the job", "./gone.jsonl")
    second.fails(2, "./gone.jsonl")


def test_a_crash_shows_its_first_cause_once_and_leaves_no_process(job):
    running, ranks = training(job, *layout(2, 2, "cocktail_sgd"), fault=partial(faults.crash, 3, 30))
    result = running.wait()
    assert result.status == 1 and all_gone(ranks)
    assert result.stderr.count("ZeroDivisionError: the first cause") == result.stderr.count("Error: Rank 3") == 1
    assert "Gave up" not in result.stderr


def test_a_killed_rank_is_named_on_its_machine_and_on_the_others(job):
    machines = job.start_machines(*([*layout(3, 1), *ENDLESS, "--rank", rank] for rank in range(3)))
    wait_until(lambda: job.records())
    machines[2].ranks()[0].kill()
    machines[2].wait().fails(1, "Rank 2 was killed by SIGKILL")
    machines[0].wait().fails(1, "No sign of life from rank 2")


def test_a_frozen_rank_is_named_after_the_timeout(job):
    running, ranks = training(job, *layout(1, 3), "--timeout", 6)
    ranks[1].suspend()
    running.wait().fails(1, "No sign of life from rank 1")
    assert all_gone(ranks)


def test_ctrl_c_is_reported_once_and_leaves_no_process(job):
    running, ranks = training(job, *layout(2, 2))
    os.killpg(running.process.pid, signal.SIGINT)
    (line,) = running.wait().fails(1).stderr.splitlines()
    assert line.startswith("The run was stopped by a signal")
    assert all_gone(ranks) and list(job.saved()) == job.column("step")[-1:]


def test_ranks_can_be_spawned_as_they_are_on_gpus(job):
    job.run(fault=partial(pretending.start_ranks_by, "spawn")).ok()
    assert job.column("step") == [1, 2, 3, 4]


def test_ranks_do_not_outlive_a_killed_launcher(job):
    running, ranks = training(job, *layout(1, 2))
    running.process.kill()
    wait_until(lambda: all_gone(ranks), 20)


def test_without_a_compiler_the_blocks_run_eagerly_with_a_notice(job, tmp_path):
    environment = os.environ | {"CXX": "/no/such/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    command = [sys.executable, ROOT / "dist_lm_train.py", *map(str, job.flags), "--compile", "true"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("run eagerly") == 1, done.stderr
    eager = job.variant("eager")
    eager.run("--compile", "false").ok()
    assert job.column("loss") == eager.column("loss")


def test_the_demo_shows_the_loss_the_traffic_saved_and_a_sample():
    lines = highball("demo", "--total-steps", 30).ok().stdout.split("\nLoss: ")[1].splitlines()
    words = lines[0].split()
    assert float(words[4]) < float(words[0]) - 1
    assert 80 < float(lines[1].split()[-3]) < 88 and lines[2].startswith("A sample: The value of ")
