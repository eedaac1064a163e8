"""Ranks as threads of the test's own process, over real sockets."""

from concurrent.futures import ThreadPoolExecutor

from highball.comm.config import NetworkConfig
from highball.comm.control.addresses import free_loopback_url
from highball.comm.control.rendezvous import Rendezvous


def on_ranks(size, body, timeout=60):
    """Each rank's result of body(rendezvous)."""
    network = NetworkConfig(dist_url=free_loopback_url(), timeout=timeout)

    def run(rank):
        rendezvous = Rendezvous(network, rank, size)
        try:
            return body(rendezvous)
        finally:
            rendezvous.close()

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))
