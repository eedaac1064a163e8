"""Finding a firewall or NAT before gloo does: it would wait out its timeout, and name nobody."""

from highball.comm.control.liveness import Probe, nat_explanation, probe
from highball.comm.control.rendezvous import Rendezvous
from highball.common.errors import HighballError

_CONNECT_SECONDS = 10.0


def check_reachable(rendezvous: Rendezvous) -> None:
    """Open a connection from every rank to every other, and name the pairs that fail."""
    if rendezvous.size == 1:
        return
    listeners = rendezvous.listeners()
    own_rank = rendezvous.first + rendezvous.rank
    outcomes = probe(listeners, min(rendezvous.timeout, _CONNECT_SECONDS))
    own_failures = [
        f"  rank {own_rank} ({rendezvous.address}) cannot reach rank {rendezvous.first + rank} "
        f"({listeners[rank][0]} port {listeners[rank][1]}): {outcome.value}"
        for rank, outcome in outcomes.items()
        if outcome is not Probe.ACCEPTED
    ]
    failures = [line for lines in rendezvous.gather("reached", own_failures) for line in lines]
    if not failures:
        return
    reached = [listeners[rank] for rank, outcome in outcomes.items() if outcome is Probe.ACCEPTED]
    nat = nat_explanation(rendezvous.address, reached)
    causes = [cause for cause in rendezvous.gather("nat", nat and f"Rank {own_rank} {nat}") if cause]
    advice = causes[:4] or [
        "Ranks connect to each other on any port. Open the firewall between them, or set --net-interface. "
        "Machines behind NAT need a VPN."
    ]
    raise HighballError("\n".join(["Some ranks cannot reach each other:", *failures[:16], *advice]))
