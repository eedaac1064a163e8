"""Ctrl-C, absurd numbers, a lack of memory and a shortened run each get a true message, and no traceback."""

import importlib
import os
import re
import resource
import signal
import sys
from functools import partial

import psutil
import pytest

from highball.cli import report
from highball.cli.main import main
from highball.common.settings import flag_name
from highball.sites.config import HostConfig, SiteConfig
from highball.sites.host import setup
from highball.training.config.flags import sections, typed_fields
from highball.training.plan.config import PlanConfig
from tests.support import pretending
from tests.support.jobs import ROOT, highball, wait_until
from tests.support.sites import Run

LARGE_MODEL = ["--model-name", ROOT / "benchmarks/models/70b", "--load-pretrained-model", "false"]


def test_every_number_has_a_limit(capsys):
    commands = dict.fromkeys(sections().values(), "train") | {
        HostConfig: "host",
        SiteConfig: "join",
        PlanConfig: "plan",
    }
    for section, command in commands.items():
        for field, kind in typed_fields(section):
            if kind in (int, float) and field.name != "seed":  # A seed is hashed.
                assert main([command, flag_name(field.name), "1e20" if kind is int else "1e300"]) == 2
                assert re.fullmatch(f"Error: {flag_name(field.name)} is 1.*, but must be .*\n", capsys.readouterr().err)


@pytest.mark.parametrize("address", ["0.0.0.0:7070", "[::]:7070", "0:1", "[::0]:1", "[::ffff:0.0.0.0]:1", "fd00::1"])
def test_an_address_that_nobody_can_dial_is_refused(capsys, address):
    assert main(["host", "--address", address]) == 2
    assert capsys.readouterr().err.startswith("Error: --address is ")


def test_a_host_refuses_numbers_that_its_messages_cannot_hold(job):
    for flag, value in {"--seed": 2**63, "--sync-steps": 2**32, "--total-steps": 10**18}.items():
        highball("host", *job.flags, "--listen", "127.0.0.1:0", flag, value).fails(2, flag)


def write_only_ascii():
    sys.stdout.reconfigure(encoding="ascii", errors="strict")


def test_a_terminal_without_unicode_gets_escapes(job):
    assert "\\xd7 1 replica" in job.run(fault=write_only_ascii).ok().stdout


def cap_address_space():
    limit = psutil.Process().memory_info().vms + 2 * 10**9
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def cap_container(size):
    setup.usable_ram = lambda: size


def test_a_model_that_does_not_fit_in_memory_gets_one_line(job):
    host = ["host", *job.flags, "--listen", "127.0.0.1:0"]
    for result in (
        highball(*host, *LARGE_MODEL, fault=cap_address_space).fails(1, "not enough memory", "smaller model"),
        job.run(*LARGE_MODEL, fault=cap_address_space).fails(1, "not enough memory", "highball plan"),
        highball(*host, fault=partial(cap_container, 50_000)).fails(2, "one block", "may use 50 kB"),
    ):
        assert result.stderr.count("\n") == 1


def interrupt_an_import(folder):
    """Like some libraries, this one catches everything while it loads."""
    (folder / "library.py").write_text("import signal\ntry: signal.raise_signal(signal.SIGINT)\nexcept: pass")
    sys.path.insert(0, str(folder))
    report.main = lambda *_: importlib.import_module("library")


def interrupt_the_work():
    report.main = lambda *_: signal.raise_signal(signal.SIGINT)


def test_ctrl_c_is_no_error_and_no_library_swallows_it(tmp_path):
    for fault in (interrupt_the_work, partial(interrupt_an_import, tmp_path)):
        assert highball("report", fault=fault).fails(1).stderr == "Stopped by a signal.\n"


def test_ctrl_c_while_a_spawned_rank_imports_is_no_error(job):
    running = job.start(fault=partial(pretending.start_ranks_by, "spawn"))
    wait_until(lambda: any("torch" in mapped.path for rank in running.ranks() for mapped in rank.memory_maps()))
    os.killpg(running.process.pid, signal.SIGINT)
    assert running.wait().fails(1).stderr == "Stopped by a signal before training began.\n"


def test_a_host_whose_run_is_past_its_new_length_ends_at_the_step_that_it_has_reached(job):
    run = Run(job, "--sync-steps", 4, "--linger", 1)
    run.start_host("--total-steps", 10**5)
    site = run.join("a", pace=0.02)
    wait_until(lambda: max(job.column("step"), default=0) > 4)
    os.killpg(run.host.process.pid, signal.SIGINT)
    reached = re.match(r"The run was stopped by a signal at step (\d+)", run.host.wait().fails(1).stderr)[1]
    output = run.start_host("--total-steps", 2).wait().ok().stdout
    assert f"The run is at step {reached}, which --total-steps does not exceed" in output and "loss nan" not in output
    assert set(re.findall(r"step (\d+)/(\d+)", output)) <= {(reached, reached)}
    assert site.wait().ok() and max(job.saved()) == int(reached)
