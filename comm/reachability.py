"""Finding a firewall before gloo does: it would wait out its timeout, and name nobody."""

import socket
from concurrent.futures import ThreadPoolExecutor

from highball.comm.addresses import listen
from highball.comm.rendezvous import Rendezvous
from highball.errors import HighballError

_CONNECT_SECONDS = 10.0


def check_reachable(rendezvous: Rendezvous) -> None:
    """Open a connection from every rank to every other, and name the pairs that fail."""
    if rendezvous.size == 1:
        return
    with listen(rendezvous.address) as listener:
        addresses = rendezvous.gather("listeners", [rendezvous.address, listener.getsockname()[1]])

        def trouble_reaching(rank: int) -> str | None:
            address, port = addresses[rank]
            try:
                socket.create_connection((address, port), min(rendezvous.timeout, _CONNECT_SECONDS)).close()
            except OSError as error:
                return (
                    f"  rank {rendezvous.rank} ({rendezvous.address}) cannot reach "
                    f"rank {rank} ({address} port {port}): {error.strerror or error}"
                )
            return None

        with ThreadPoolExecutor(32) as pool:
            mine = [line for line in pool.map(trouble_reaching, range(rendezvous.size)) if line]
        troubles = [line for lines in rendezvous.gather("reached", mine) for line in lines]
    if troubles:
        advice = "Ranks connect to each other on any port. Open the firewall between them, or set --net-interface."
        raise HighballError("\n".join(["Some ranks cannot reach each other:", *troubles[:16], advice]))
