"""Which of this machine's addresses a rank listens on."""

import ipaddress
import os
import socket

from highball.comm.config import NetworkConfig
from highball.errors import UsageError


def interfaces() -> dict[str, list[str]]:
    """Those that have addresses, with IPv4 first."""
    import psutil

    found = {
        name: [a.address for family in (socket.AF_INET, socket.AF_INET6) for a in addresses if a.family == family]
        for name, addresses in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def interface_address(name: str) -> str:
    usable = {interface: addresses[0] for interface, addresses in interfaces().items()}
    if name not in usable:
        listed = ", ".join(f"{interface} ({address})" for interface, address in sorted(usable.items()))
        raise UsageError(
            f"--net-interface (or GLOO_SOCKET_IFNAME) is {name!r}, but this machine has no such interface "
            f"with an address. It has: {listed}."
        )
    return usable[name]


def steer_nccl(address: str, interface: str | None) -> None:
    """NCCL would pick an interface by itself, and never loopback. It takes the choice only from this variable."""
    if interface is None and ipaddress.ip_address(address).is_loopback:
        interface = "lo"
    if chosen := interface or next((name for name, owned in interfaces().items() if address in owned), None):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={chosen}")


def resolve(host: str) -> str:
    """The host's address, IPv4 if it has one, so that every rank picks the same."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise UsageError(f"--dist-url names the host {host!r}, which does not resolve: {error.strerror}.") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def address_towards(address: str) -> str:
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 9))  # Only picks a route: nothing is sent.
        except OSError as error:
            raise UsageError(f"This machine has no route to {address} (--dist-url): {error.strerror}.") from None
        return str(probe.getsockname()[0])


def listen(address: str, port: int = 0) -> socket.socket:
    return socket.create_server((address, port), family=family_of(address), backlog=1024)


def free_url(address: str) -> str:
    with listen(address) as listener:
        return f"tcp://{f'[{address}]' if ':' in address else address}:{listener.getsockname()[1]}"


def free_loopback_url() -> str:
    return free_url("127.0.0.1")


def own_address(network: NetworkConfig) -> tuple[str, int, str, str]:
    """The store's address and port, this rank's address, and a hint for when nobody comes."""
    name, port = network.address()
    host, hint = resolve(name), ""
    address = interface_address(network.net_interface) if network.net_interface else None
    # Debian's /etc/hosts gives a machine's own name a loopback address, which no other machine can reach.
    if host.startswith("127.") and name not in (host, "localhost"):
        if address:
            host = address
        else:
            hint = f" {name} is a loopback address here: for other machines to connect, set --net-interface."
    return host, port, address or address_towards(host), hint
