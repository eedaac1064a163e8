"""--open-port against Debian's miniupnpd, on a home router that is a network namespace."""

import logging
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest

from benchmarks.hosts import hosts, why_unavailable
from highball.comm.rpc.invite import read_invite
from highball.common.errors import UsageError
from highball.sites.config import HostConfig
from highball.sites.host import launch as hosting
from highball.sites.host import reachability
from highball.sites.host import router as upnp
from highball.sites.host.folder import HostFolder
from highball.sites.host.handout import InviteHandout
from tests.support.jobs import Running, wait_until
from tests.support.pretending import on_host
from tests.support.sites import Run

UNAVAILABLE = why_unavailable() or (None if shutil.which("miniupnpd") else "miniupnpd is not installed.")
needs_a_router = pytest.mark.skipif(UNAVAILABLE is not None, reason=str(UNAVAILABLE))
PUBLIC, NEXT_PUBLIC = "11.77.0.1", "11.77.0.2"  # miniupnpd refuses the ranges that are reserved for examples.
GAME = """
import miniupnpc
upnp = miniupnpc.UPnP(multicastif="{address}", discoverdelay=200)
upnp.discover(), upnp.selectigd(), upnp.addportmapping({port}, "TCP", "{address}", 9000, "A game", "")
"""


def give_address(router, address):
    router.ip("address flush dev eth0")
    router.ip(f"address add {address}/24 dev eth0")


def forward_to_a_game(home, port, address="192.168.1.2"):
    subprocess.run(home.command(sys.executable, "-c", GAME.format(port=port, address=address)), check=True)


def forward_to_a_neighbour(home, port):
    home.ip("address add 192.168.1.3/24 dev eth0")
    home.ip("route add 192.168.1.1 dev eth0 src 192.168.1.3")
    forward_to_a_game(home, port, "192.168.1.3")
    home.ip("route delete 192.168.1.1")


def hurry():
    reachability._RENEWAL_SECONDS = 0.3
    upnp._DISCOVERY_MILLISECONDS = 300


def terminated_while_loading():
    hosting.open_run = lambda *_: signal.raise_signal(signal.SIGTERM)


@needs_a_router
def test_a_friend_joins_through_the_port_that_the_router_keeps_open_until_the_end(job, tmp_path):
    with hosts(2, behind_nat=[0]) as (home, friend):
        router = home.router
        give_address(router, PUBLIC)
        friend.ip("address add 11.77.0.9/24 dev eth0")
        run = Run(job, "--open-port", "--sync-steps", 2, address="0.0.0.0")
        with router.serving_upnp(tmp_path):
            forward_to_a_neighbour(home, run.port)
            forward_to_a_game(home, run.port + 1)
            host = run.start_host(fault=partial(on_host, home, hurry))
            assert read_invite(run.invite).address == f"{PUBLIC}:{run.port + 2}"
            assert sorted(router.forwarded_ports()) == [run.port, run.port + 1, run.port + 2]
        give_address(router, NEXT_PUBLIC)  # The router restarts, and gets another address.
        with router.serving_upnp(tmp_path):
            wait_until(lambda: NEXT_PUBLIC in run.invite_file.read_text())
            wait_until(lambda: "The public address is now" in host.output())
            host.kill()
            host = run.start_host(fault=partial(on_host, home, hurry))  # The lower ports are free by now.
            assert read_invite(run.invite).address == f"{NEXT_PUBLIC}:{run.port + 2}"
            run.join("friend", invite=run.invite_file, faults=[partial(on_host, friend)]).wait().ok()
            host.wait().ok()
            assert router.forwarded_ports() == []
            stopped = Running("host", *run.flags, fault=partial(on_host, home, hurry, terminated_while_loading))
            stopped.wait().fails(1, "Stopped by a signal")
            assert "The router forwards" in stopped.output() and router.forwarded_ports() == []
        run.assert_sites_have_the_hosts_model("friend")


@needs_a_router
def test_a_host_that_cannot_be_reached_says_why_and_gives_the_ways_out(job, tmp_path):
    with hosts(1, behind_nat=[0]) as (home,):
        host = partial(Running, "host", *job.flags, fault=partial(on_host, home, hurry))
        give_address(home.router, "100.64.7.7")
        with home.router.serving_upnp(tmp_path):
            host("--open-port").wait().fails(2, "--open-port", "carrier's NAT", "rented server")
            unasked = host()
            wait_until(lambda: "carrier's NAT" in unasked.output())
            assert "192.168.1.2 is a private address" in unasked.output() and "add --open-port" in unasked.output()
            assert home.router.forwarded_ports() == []
            unasked.kill()
        host("--open-port").wait().fails(1, "no router that answers UPnP", "Forward port 7070 by hand")


def test_a_host_that_returns_at_another_address_says_that_invites_are_out_of_date(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("highball"), "propagate", True)
    for address in (PUBLIC, PUBLIC, NEXT_PUBLIC):
        assert not caplog.messages
        InviteHandout(HostFolder(tmp_path), HostConfig()).follow(lambda address=address: (address, 7070))
    assert f"name {PUBLIC}:7070" in caplog.text and f"put {NEXT_PUBLIC}:7070" in caplog.text


@pytest.mark.parametrize("listen", ["127.0.0.1:7070", "localhost:7070", "[fd00::1]:7070", "0"])
def test_a_port_that_no_router_can_forward_is_refused(listen):
    with pytest.raises(UsageError, match=r"--open-port.*--listen"):
        HostConfig(listen=listen, open_port=True)
