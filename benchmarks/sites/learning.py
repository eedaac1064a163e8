"""What sites learn on the convergence workload: against peers, beside a faulty site, and at unequal speeds.

Four sites would overload two cores, so each sleeps until its update has taken as long as its speed calls for.
"""

import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import common, convergence
from benchmarks.sites.run import HOST, convergence_flags, site_run

_SECONDS_A_SEQUENCE = 0.02
_FAULTS = ("NaN", "huge values", "noise", "reversed")


class Case(NamedTuple):
    flags: str
    speeds: Sequence[float]
    fault: str | None = None  # Of the last site.


# A peer sends one and a half payloads in a round, and a site sends one. So 24 updates here match 36 there.
_SAME_BYTES = "--sync-steps 24"
_FREQUENT = "--sync-steps 4 --sync-fragments 1 --outer-momentum 0 --outer-lr 1.4 --error-decay 0.8"
SITES = {
    "four sites": Case(_SAME_BYTES, [1] * 4),
    "three sites": Case(_SAME_BYTES, [1] * 3),
    **{f"three sites and {fault}": Case(_SAME_BYTES, [1] * 4, fault) for fault in _FAULTS},
    "speeds 1, 1/2, 1/4": Case(_FREQUENT, [1, 0.5, 0.25]),
}
JOBS = {
    "four peers": convergence.CASES["diloco"],
    "the fastest alone": convergence.CASES["alone"],
    "exact, on the tokens of all three": convergence.Case(
        "--data-group-size 1 --batch-size 14 --micro-batch-size 14 --evaluation-num-batch 73"
    ),
}


def run_sites(case: Case, seed: int, corpus: Path, folder: Path) -> dict[str, float]:
    count = len(case.speeds)
    flags = [*convergence_flags(corpus), *case.flags.split(), "--seed", seed, "--min-sites", count]
    with site_run(count, flags, folder) as run:
        for site, speed in enumerate(case.speeds, start=1):
            spoiled = ["--spoil", case.fault] if case.fault and site == count else []
            run.join(site, "--pace", _SECONDS_A_SEQUENCE / speed, *spoiled)
        run.wait_for_the_end()
    healthy = range(1, count + (not case.fault))
    steps = common.records(run.metrics)[-1]["step"]
    return {
        "loss": run.held_out_loss(),
        "sent": max(sum(record["dp_bytes"] for record in run.site_records(site)) for site in healthy) / steps,
        "screened": sum(run.log(HOST).count(f"The contribution of site-{site} ") for site in healthy),
    }


def measure(corpus: Path, scratch: Path, seeds: int, results: common.Results) -> None:
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in (*JOBS, *SITES)}
    for seed in range(seeds):
        for name, job in JOBS.items():
            runs[name].append(results.of(f"{name}, {seed}", partial(convergence.measure, job, seed, corpus, scratch)))
        for number, (name, case) in enumerate(SITES.items()):
            folder = scratch / f"run-{seed}-{number}"
            runs[name].append(results.of(f"{name}, {seed}", partial(run_sites, case, seed, corpus, folder)))
    loss = {name: [run["loss"] for run in own] for name, own in runs.items()}
    sent = {name: statistics.mean(run["sent"] for run in own) for name, own in runs.items()}
    rows = [[name, common.spread(loss[name], ".4f"), f"{sent[name]:,.0f}"] for name in runs]
    common.print_table(["run", "held-out loss", "bytes sent for an update"], rows)

    def ratio(top: str, bottom: str, limit: float) -> list[str]:
        ratios = [a / b for a, b in zip(loss[top], loss[bottom], strict=True)]
        return common.target_row(f"loss of {top} / {bottom}", ratios, limit)

    unequal = "speeds 1, 1/2, 1/4"
    triples = zip(loss["the fastest alone"], loss[unequal], loss["exact, on the tokens of all three"], strict=True)
    kept = [(alone - ours) / (alone - exact) for alone, ours, exact in triples]
    screened = sum(run["screened"] for name in SITES for run in runs[name])
    common.print_targets(
        [
            ratio("four sites", "four peers", 1),
            common.target_row("bytes of four sites / four peers", [sent["four sites"] / sent["four peers"]], 1),
            *(ratio(f"three sites and {fault}", "three sites", 1.02) for fault in _FAULTS),
            common.target_row("healthy sites' contributions that were screened", [screened], 0),
            common.target_row(f"gain kept at {unequal}", kept, 0.6, at_most=False),
            common.target_row("16-bit allreduce's bytes / theirs", [convergence.ring(3) / sent[unequal]], 80, False),
        ]
    )
