"""Hosts on one machine: a network namespace each, joined by a bridge, with a cap on each uplink."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *arguments: object) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *map(str, arguments)]

    def ip(self, arguments: str) -> None:
        _run(f"ip -n {self.namespace} {arguments}")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)


def why_unavailable() -> str | None:
    if sys.platform != "linux" or os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        return "Network namespaces need Linux, root and iproute2."
    trial = subprocess.run(["unshare", "--net", "true"], capture_output=True, text=True)
    return f"This machine refuses to make a network namespace: {trial.stderr}" if trial.returncode else None


@contextlib.contextmanager
def hosts(count: int, mbit: float | None = None, round_trip_ms: float = 0) -> Iterator[list[Host]]:
    """A delay is possible between two hosts."""
    if reason := why_unavailable():
        sys.exit(reason)
    prefix = f"highball-{secrets.token_hex(3)}"
    switch = Host(f"{prefix}-switch", "")
    made = [Host(f"{prefix}-{number}", f"10.77.0.{number + 1}") for number in range(count)]
    with contextlib.ExitStack() as cleanup:
        for number in (signal.SIGTERM, signal.SIGHUP):
            cleanup.callback(signal.signal, number, signal.signal(number, lambda *_: sys.exit(1)))
        for host in (switch, *made):
            _run(f"ip netns add {host.namespace}")
            cleanup.callback(_run, f"ip netns delete {host.namespace}")
        switch.ip("link add name bridge0 up type bridge")
        if round_trip_ms:
            command = switch.command(
                "nice", "-n", "-5", sys.executable, Path(__file__).with_name("relay.py"), round_trip_ms / 2e3
            )
            relay = cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            cleanup.callback(relay.kill)
            if not (relay.stdout and relay.stdout.readline()):
                sys.exit("A delay needs /dev/net/tun.")
        for port, host in enumerate(made):
            if round_trip_ms:
                switch.ip(f"link set tap{port} netns {host.namespace} name eth0")
            else:
                switch.ip(f"link add port{port} up master bridge0 type veth peer name eth0 netns {host.namespace}")
            for setting in (f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                host.ip(setting)
            if mbit:
                host.ip("link set eth0 gso_max_segs 1")  # Real packets, so that the counters include every header.
                _run(f"tc -n {host.namespace} qdisc add dev eth0 root tbf rate {mbit}mbit burst 16kb latency 400ms")
        yield made


def bytes_sent(pid: int) -> int:
    """By the host that this process runs on."""
    with open(f"/proc/{pid}/net/dev") as devices:
        return next(int(line.split(":")[1].split()[8]) for line in devices if line.strip().startswith("eth0:"))
