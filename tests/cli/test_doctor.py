import re
from functools import partial

import pytest

from benchmarks.hosts import hosts, why_unavailable
from highball.comm.control.addresses import free_loopback_url
from highball.training.kernel_report import mismatches
from tests.support import pretending
from tests.support.jobs import Running, highball, layout


def test_alone_it_describes_the_machine():
    printed = highball("doctor").ok().stdout
    assert "torch 2." in printed and "no GPU" in printed and "lo (127.0.0.1)" in printed
    assert "Builds: torch for" in printed and "flash attention" in printed and "fused CPU kernels" in printed


def test_it_names_builds_that_do_not_match():
    assert mismatches(None, "13.0", [], False) == mismatches("580.1", "13.0", ["cupy-cuda13x"], True) == []
    assert "cupy-cuda13x" in mismatches("580.1", "13.0", ["cupy-cuda12x"], True)[0]
    assert "needs driver 580" in mismatches("550.1", "13.0", ["cupy-cuda13x"], False)[0]
    assert "cannot use a GPU" in mismatches("580.1", None, [], False)[0]


def test_it_names_a_missing_machine_and_a_flag_that_differs():
    flags = ["doctor", *layout(1, 4), "--dist-url", free_loopback_url(), "--timeout", 3]
    for running in [Running(*flags, "--ranks", "0-1"), Running(*flags, "--rank", 2, "--lr", 1)]:
        running.wait().fails(1, "No doctor came for rank 3", "--lr: 0.0001 on rank 0, but 1.0 on rank 2")


@pytest.mark.skipif(why_unavailable() is not None, reason="needs network namespaces")
def test_it_measures_a_slow_link_and_advises_flags_for_it():
    with hosts(2, mbit=8) as pair:
        command = ["doctor", *layout(1, 2), "--dist-url", f"tcp://{pair[0].address}:9000"]
        doctors = [
            Running(*command, "--rank", n, fault=partial(pretending.on_host, host)) for n, host in enumerate(pair)
        ]
        outputs = [doctor.wait().ok().stdout for doctor in doctors]
    for output in outputs:
        assert 2 < float(re.search(r"--dp-mode diloco --link-mbit ([\d.]+)", output)[1]) < 12, output
