"""The machines of a job meet, describe themselves, and measure each link in turn."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from highball.comm.config import NetworkConfig
from highball.comm.control.addresses import find_route
from highball.comm.control.link_meter import LinkMeter, measure
from highball.comm.control.secret import Secret
from highball.comm.control.store import StoreClient, host_store, is_listening, wait_for_listener
from highball.common.errors import PeerError, UsageError

_CONNECT_SECONDS = 5.0


class LinkSurvey(NamedTuple):
    machines: list[dict[str, Any]]  # By their first rank.
    links: list[dict[str, Any]]


def survey(network: NetworkConfig, secret: Secret, own: dict[str, Any], ranks: int, patience: float) -> LinkSurvey:
    """`own` describes this machine, and lists its "ranks". Machines that are not there in time are left out."""
    route = find_route(network, 0)
    host, port, address = route.host, route.port, route.own_address
    server = None
    if not is_listening(host, port, 1):
        with contextlib.suppress(UsageError):  # This is another machine.
            server = host_store(host, port)
    wait_for_listener(host, port, patience)
    client = StoreClient(host, port, network.job_id, secret, patience)
    client.enter("doctor")
    client.enter(f"doctor/{client.call(lambda store: store.add('surveys', 0))}")
    own = own | {"door": LinkMeter(address).door}
    client.call(lambda store: store.set(f"machine/{own['ranks'][0]}", json.dumps(own)))

    def present() -> list[dict[str, Any]]:
        return [json.loads(text) for rank in range(ranks) if (text := client.read(f"machine/{rank}"))]

    _until(lambda: client.read("machines") or {r for m in present() for r in m["ranks"]} >= set(range(ranks)), patience)
    listed = json.dumps(present())
    machines = json.loads(client.call(lambda store: store.compare_set("machines", "", listed)))
    links = [_link(client, own, *pair) for pair in itertools.permutations(machines, 2)]
    client.call(lambda store: store.add("done", 1))
    if server:
        _until(lambda: client.call(lambda store: store.add("done", 0)) >= len(machines), _CONNECT_SECONDS)
        time.sleep(0.2)
    elif machines[0]["door"] == own["door"]:
        with contextlib.suppress(PeerError):  # Only a store that stays needs to know.
            client.enter("doctor")
            client.call(lambda store: store.add("surveys", 1))
    return LinkSurvey(machines, links)


def _link(client: StoreClient, own: dict[str, Any], source: dict[str, Any], target: dict[str, Any]) -> dict[str, Any]:
    ends = {"from": source["ranks"], "to": target["ranks"]}
    key = f"link/{source['ranks'][0]}/{target['ranks'][0]}"
    if source["door"] == own["door"]:
        try:
            result = measure(target["door"][0], target["door"][1], _CONNECT_SECONDS)._asdict()
        except OSError as error:
            result = {"error": f"cannot reach {target['door'][0]} port {target['door'][1]}: {error.strerror or error}"}
        client.call(lambda store: store.set(key, json.dumps(result)))
    return ends | json.loads(_until(lambda: client.read(key), 4 * _CONNECT_SECONDS) or '{"error": "no report came"}')


def _until(found: Callable[[], Any], seconds: float) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := found()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result
