"""`highball doctor`"""

import importlib.metadata
import os
import platform
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import highball
from highball.cli.train import own_ranks
from highball.common.digests import digest_of_json
from highball.common.errors import HighballError
from highball.common.logs import harmless
from highball.common.text import byte_size, counted, named_ranks, rank_list, table
from highball.training.config.flags import Parser, build_config
from highball.training.config.run_config import Config

if TYPE_CHECKING:
    from highball.comm.control.link_survey import LinkSurvey

_PATIENCE_SECONDS = 60.0
_FAST_MBIT, _FAST_MS = 5000, 2  # Exact traffic hides behind compute on such a link.


def main(arguments: Sequence[str], description: str) -> None:
    parser = Parser(
        "highball doctor", f"{description} Run it on every machine at once, with the flags of `highball train`."
    )
    parser.add_argument("--ranks", metavar="4-7", help="The ranks of this machine. Default: all.")
    parser.add_settings()
    parsed = parser.parse(arguments)
    config = build_config(parsed)
    own = _this_machine(config, own_ranks(parsed.ranks, config.layout))
    from highball.comm.control.addresses import interfaces
    from highball.comm.control.link_survey import LinkSurvey, survey
    from highball.comm.control.secret import Secret

    lines = [
        f"Host: {own['host']}",
        "Versions: " + ", ".join(f"{name} {number}" for name, number in own["versions"].items()),
    ]
    lines += [
        f"Devices: {own['devices']}",
        "Interfaces: " + ", ".join(f"{n} ({a[0]})" for n, a in interfaces().items()),
    ]
    print(harmless("\n".join(lines)), flush=True)
    found = LinkSurvey([own], [])
    if len(own["ranks"]) < config.layout.ranks:
        patience = config.network.timeout if parsed.timeout else _PATIENCE_SECONDS
        print(f"\nWaiting up to {patience:g} s for the other machines.", flush=True)
        found = survey(
            config.network, Secret(config.environment.secret, config.network.job_id), own, config.layout.ranks, patience
        )
        print(harmless(_tables(found)))
    print("\nAdvice:")
    for line in _advice(found, config) or ["The flags suit these machines."]:
        print(harmless(f"  {line}"))
    if problems := _problems(found, config):
        raise HighballError("\n  ".join(["This job would not run as it is:", *problems]))


def _this_machine(config: Config, ranks: Sequence[int]) -> dict[str, Any]:
    import psutil
    import torch

    versions = {"highball": highball.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    gpus = 0 if config.layout.use_cuda is False else torch.cuda.device_count()
    cards = [
        f"{card.name} ({byte_size(card.total_memory)})" for card in map(torch.cuda.get_device_properties, range(gpus))
    ]
    cpu = f"{counted(os.cpu_count() or 1, 'core')} with {byte_size(psutil.virtual_memory().total)}"
    return {
        "host": socket.gethostname(),
        "ranks": list(ranks),
        "versions": versions,
        "gpus": gpus,
        "shares_gpus": config.layout.cuda_id is not None,
        "devices": ", ".join([*cards, cpu]) + "; no GPU" * (not gpus),
        "kind": digest_of_json(cards[:1] or platform.machine()),
        "settings": config.shared_values(),
    }


def _tables(found: "LinkSurvey") -> str:
    machines = [
        [rank_list(m["ranks"]), m["host"], m["door"][0], m["versions"]["torch"], m["devices"]] for m in found.machines
    ]
    links = [
        [rank_list(link["from"]), rank_list(link["to"])]
        + (["", "", link["error"]] if "error" in link else [f"{link['mbit']:,.1f}", f"{link['round_trip_ms']:.1f}", ""])
        for link in found.links
    ]
    tables = [table(["ranks", "host", "address", "torch", "devices"], machines)]
    return "\n" + "\n\n".join(
        tables + [table(["from ranks", "to ranks", "Mbit/s", "round trip, ms", ""], links)] * bool(links)
    )


def _problems(found: "LinkSurvey", config: Config) -> list[str]:
    from highball.comm.control.rendezvous import differences

    ranks = [rank for machine in found.machines for rank in machine["ranks"]]
    first = found.machines[0]
    problems = [
        f"Rank {link['from'][0]} {link['error']} (rank {link['to'][0]})." for link in found.links if "error" in link
    ]
    if problems:
        problems.append("Ranks connect on any port: open the firewall, set --net-interface, or use a VPN.")
    if missing := set(range(config.layout.ranks)) - set(ranks):
        problems.append(
            f"No doctor came for {named_ranks(missing)}. Check --dist-url, --job-id and the firewall there."
        )
    if doubled := {rank for rank in ranks if ranks.count(rank) > 1}:
        problems.append(f"More than one machine claims {named_ranks(doubled)}.")
    for machine in found.machines:
        settings = [{**m["settings"], "Highball's version": m["versions"]["highball"]} for m in (first, machine)]
        if settings[0] != settings[1]:
            problems.append(str(differences(settings[0], first["ranks"][0], settings[1], machine["ranks"][0])))
        if 0 < machine["gpus"] < len(machine["ranks"]) and not machine["shares_gpus"]:
            problems.append(
                f"{machine['host']} runs {len(machine['ranks'])} ranks, but has {counted(machine['gpus'], 'GPU')}."
            )
    return problems


def _advice(found: "LinkSurvey", config: Config) -> list[str]:
    layout, advice = config.layout, []
    slow = [
        link
        for link in found.links
        if "mbit" in link and (link["mbit"] < _FAST_MBIT or link["round_trip_ms"] > _FAST_MS)
    ]

    def slowest_within(size: int, unless: int) -> float | None:
        """Of the links that join ranks of one run of `size`, but not of one run of `unless`."""
        joins = (
            link["mbit"]
            for link in slow
            for a in link["from"]
            for b in link["to"]
            if a // size == b // size and a // unless != b // unless
        )
        return min(joins, default=None)

    if mbit := slowest_within(layout.ranks, layout.topology.replica_size):
        mode = config.replicas.dp_mode if "quant_bits" in config.mode.defaults else "diloco"
        advice.append(f"--dp-mode {mode} --link-mbit {mbit:.3g}: that is the slowest link between replicas.")
        if not config.elastic.elastic:
            advice.append("--elastic true: the run then outlives any replica.")
        if config.network.dp_backend != "gloo" and found.machines[0]["gpus"] > 0:
            advice.append("--dp-backend gloo: NCCL is for one site.")
    if (mbit := slowest_within(layout.topology.replica_size, layout.tensor_group_size)) and not all(
        config.pipeline.bits
    ):
        bits = 4 if mbit < 200 else 8
        advice.append(
            f"--forward-bits {bits} --backward-bits {bits} --untie-embeddings: stages share {mbit:.3g} Mbit/s."
        )
    if slowest_within(layout.tensor_group_size, 1):
        advice.append("--tensor-group-size 1, or each stage's slices on one machine: they need a fast link.")
    if len({machine["kind"] for machine in found.machines}) > 1 and layout.data_group_size > 1:
        advice.append("--uneven-steps, with --dp-mode diloco: the machines' devices differ.")
    if len({str(machine["versions"]) for machine in found.machines}) > 1:
        advice.append("Install the same versions everywhere: they differ.")
    if found.links and not config.environment.secret:
        advice.append("Set HIGHBALL_SECRET on every machine: without it, anyone who can connect can join.")
    return advice
