"""What someone on the path between two subnets can read. The elastic tests of network faults listen too."""

from functools import partial

import pytest
import torch

from benchmarks.hosts import hosts, why_unavailable
from tests.support import pretending
from tests.support.jobs import layout, stored_tensors
from tests.support.sites import Run
from tests.support.wiretap import Wiretap

pytestmark = pytest.mark.skipif(why_unavailable() is not None, reason="needs network namespaces")


def test_by_default_nothing_can_be_read_and_the_weights_are_those_of_gloo(job, tmp_path):
    shared_home = {"HIGHBALL_SECRET": "", "HOME": str(tmp_path)}

    def run(name, *flags):
        variant = job.variant(name, *layout(2, 2), *flags)
        with hosts(2, routed=True) as machines, Wiretap(machines[0], variant.folder) as tap:
            url = f"tcp://{machines[0].address}:9000"
            running = []
            for host, ranks in zip(machines, ("0,3", "1,2"), strict=True):  # Every group crosses.
                fault = partial(pretending.on_host, host, tap.fault)
                running.append(variant.start("--dist-url", url, "--ranks", ranks, env=shared_home, fault=fault))
            results = [machine.wait().ok() for machine in running]
        assert tap.sampled() == {"pipeline", "data", "tied-weights"}
        return tap, results[0], stored_tensors(variant.saved()[4])

    tap, result, expected = run("plain", "--dist-backend", "gloo", "--dp-backend", "gloo")
    assert tap.overheard() == tap.sampled() and "--dp-backend gloo does not encrypt" in result.stderr
    tap, result, tensors = run("default")
    assert not tap.overheard() and "encrypted with TLS" in result.stdout
    assert (tmp_path / ".highball" / "secret").read_bytes().strip() not in tap.packets
    assert tensors.keys() == expected.keys() and all(torch.equal(tensors[key], expected[key]) for key in expected)


def test_the_tokens_and_weights_of_a_site_on_two_subnets_cannot_be_read(job):
    with hosts(2, routed=True) as machines, Wiretap(machines[1], job.folder) as tap:
        run = Run(job, "--sync-steps", 2, "--linger", 0, address=machines[0].address)
        run.start_host(fault=partial(pretending.on_host, machines[0]))
        flags = ["--name", "lab", "--data-group-size", 2, "--dist-url", f"tcp://{machines[0].address}:9000"]
        processes = [
            run.join(f"lab-{rank}", *flags, "--ranks", rank, faults=[partial(pretending.on_host, host), tap.fault])
            for rank, host in enumerate(machines)
        ]
        for process in processes:
            process.wait().ok()
    assert tap.sampled() == {"site", "data", "sync"} and not tap.overheard()
