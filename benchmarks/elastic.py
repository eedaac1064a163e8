"""Four elastic replicas of `tiny`, each on a host of its own: how soon they recover, and a long soak under churn."""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks import common
from benchmarks.convergence import WORKLOAD
from benchmarks.hosts import Host, hosts

REPLICAS, HEARTBEAT_TIMEOUT = 4, 3
_SOAK_UPDATE_SECONDS, _SOAK_EVENT_SECONDS = 0.4, 10


class Fleet:
    def __init__(self, machines: list[Host], launchers: list[subprocess.Popen[bytes]], folder: Path) -> None:
        self.machines, self.launchers, self._folder = machines, launchers, folder
        self._notes = (folder / "notes").open()
        self._models: dict[int, str] = {}
        self.compared = 0

    def rank(self, replica: int) -> psutil.Process:
        return next(
            p for p in psutil.Process(self.launchers[replica].pid).children() if p.status() != psutil.STATUS_ZOMBIE
        )

    def read(self) -> list[list[Any]]:
        rows = [json.loads(line) for line in self._notes.readlines()]
        for _, _, transactions, _, model in rows:
            self.compared += transactions in self._models
            if self._models.setdefault(transactions, model) != model:
                sys.exit(f"The shared model differs between members after {transactions} transactions.")
        return rows

    def seconds_until(self, members: set[int], since: float) -> float:
        """Until each of them has finished an update in just that company."""
        waiting, latest = set(members), since
        while waiting:
            for rank, when, _, company, _ in self.read():
                if when > since and set(company) == members and rank in waiting:
                    waiting.remove(rank)
                    latest = when
            if time.time() - since > 120:
                log = (self._folder / "log").read_text()
                sys.exit(f"A hang: replicas {waiting} never trained as {members}.\n{log[-5000:]}")
            time.sleep(0.05)
        return latest - since


def training_flags(corpus: Path, mode: str, updates: int) -> list[object]:
    flags = [*WORKLOAD.split(), "--model-name", common.MODELS / "tiny", "--optimizer", "muon", "--lr", 1e-2]
    flags += ["--task-name", corpus / "train.jsonl", "--evaluation-data", corpus / "valid.jsonl", "--compile", "false"]
    return [*flags, "--dp-mode", *mode.split(), "--total-steps", updates]


@contextlib.contextmanager
def fleet_of(flags: list[object], pace: float, folder: Path) -> Iterator[Fleet]:
    folder.mkdir()
    (folder / "notes").touch()
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HIGHBALL_CACHE": str(folder.parent), "HIGHBALL_SECRET": "soak"}
    with hosts(REPLICAS + 1) as (*machines, store), open(folder / "log", "w") as log, contextlib.ExitStack() as ends:
        url = ["--dist-url", f"tcp://{store.address}:9000"]
        commands = [store.command(*common.HIGHBALL, "store", *url)]
        for replica, host in enumerate(machines):
            own = ["--elastic", "--heartbeat-timeout", HEARTBEAT_TIMEOUT, "--max-restarts", 1000, "--rank", replica]
            own += ["--metrics-file", folder / f"metrics-{replica}.jsonl", "--min-replicas", 2, *url]
            commands.append(
                host.command(sys.executable, "-m", "benchmarks.elastic_host", folder / "notes", pace, *flags, *own)
            )
        processes = []
        for command in commands:
            processes.append(
                subprocess.Popen(command, env=environment, cwd=common.ROOT, stdout=log, stderr=log, process_group=0)
            )
            ends.callback(_end, processes[-1])
        fleet = Fleet(machines, processes[1:], folder)
        fleet.seconds_until(set(range(REPLICAS)), time.time())
        yield fleet


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def recovery(corpus: Path, scratch: Path, trials: int) -> None:
    generator, everyone = random.Random(0), set(range(REPLICAS))
    seconds: dict[str, list[float]] = {"SIGKILL": [], "SIGSTOP": [], "a cut link": []}
    compared = 0
    for mode in ("allreduce", "cocktail_sgd", "diloco --sync-steps 8"):
        with fleet_of(training_flags(corpus, mode, 10**6), 0, scratch / mode.split()[0]) as fleet:
            for fault in ["SIGKILL"] * trials + ["SIGSTOP", "a cut link"]:
                time.sleep(generator.random())
                victim = generator.randrange(REPLICAS)
                rank = fleet.rank(victim)
                launcher = fleet.launchers[victim]
                since = time.time()
                launcher.send_signal(signal.SIGSTOP)  # So that it starts nothing again yet.
                if fault == "a cut link":
                    fleet.machines[victim].ip("link set eth0 down")
                else:
                    rank.send_signal(signal.Signals[fault])
                seconds[fault].append(fleet.seconds_until(everyone - {victim}, since))
                fleet.machines[victim].ip("link set eth0 up")
                os.killpg(launcher.pid, signal.SIGCONT)
                back = fleet.seconds_until(everyone, time.time())
                print(f"{mode}, {fault}: {seconds[fault][-1]:.2f} s, and back in {back:.1f} s", file=sys.stderr)
            compared += fleet.compared
    common.print_table(
        ["fault", "seconds until the survivors have trained"], [[f, common.spread(s)] for f, s in seconds.items()]
    )
    limits = {fault: 2 + HEARTBEAT_TIMEOUT * (fault != "SIGKILL") for fault in seconds}
    common.print_targets([common.target_row(f"the longest after {f}", [max(s)], limits[f]) for f, s in seconds.items()])
    print(f"\nThe shared model was the same in all {compared:,} comparisons.")


def soak(corpus: Path, scratch: Path, minutes: float) -> None:
    """The last replica is spared, so that growth can show in it. Updates are paced, to make the run last."""
    generator = random.Random(0)
    updates = round(minutes * 60 / _SOAK_UPDATE_SECONDS)
    folder = scratch / "soak"
    metrics = folder / f"metrics-{REPLICAS - 1}.jsonl"
    absent = set[int]()
    usage = []
    events = 0
    with fleet_of(training_flags(corpus, "cocktail_sgd", updates), _SOAK_UPDATE_SECONDS, folder) as fleet:
        spared, started = fleet.rank(REPLICAS - 1), time.time()
        while len(common.records(metrics)) < updates - 2 * _SOAK_EVENT_SECONDS / _SOAK_UPDATE_SECONDS:
            due = time.time() + _SOAK_EVENT_SECONDS * generator.uniform(0.7, 1.3)
            replica = generator.choice(
                sorted(absent) if len(absent) == 2 or (absent and generator.random() < 0.7) else range(REPLICAS - 1)
            )
            fleet.launchers[replica].send_signal(signal.SIGCONT if replica in absent else signal.SIGSTOP)
            if replica not in absent:
                fleet.rank(replica).kill()
            absent, events = absent ^ {replica}, events + 1
            fleet.seconds_until(set(range(REPLICAS)) - absent, time.time())
            time.sleep(max(0, due - time.time()))
            usage += [] if absent else [(spared.memory_info().rss / 1e6, spared.num_threads(), spared.num_fds())]
        if fleet.launchers[-1].wait(300):
            sys.exit((folder / "log").read_text()[-5000:])
        fleet.read()
    print(f"\n{events} kills and joins in {(time.time() - started) / 60:.1f} min.")
    print(f"The shared model was the same in all {fleet.compared:,} comparisons.")
    quarter = max(1, len(usage) // 4)
    rows = [
        [name, common.spread(column[:quarter], ".0f"), common.spread(column[-quarter:], ".0f")]
        for name, column in zip(("resident MB", "threads", "descriptors"), zip(*usage, strict=True), strict=True)
    ]
    common.print_table(["the spared replica, with all present", "first quarter", "last quarter"], rows)
    calm, tokens = scratch / "calm.jsonl", common.records(metrics)[-1]["tokens"]
    flags = training_flags(corpus, "cocktail_sgd", round(tokens / (REPLICAS * 8 * 64)))
    common.run_quietly([*common.HIGHBALL, "train", *flags, "--metrics-file", calm, "--cache-dir", scratch])
    losses = [common.records(path, "valid")[-1]["valid.loss"] for path in (metrics, calm)]
    print(f"\nHeld-out loss on {tokens:,} tokens: {losses[0]:.4f}, and {losses[1]:.4f} undisturbed.")
    common.print_targets([common.target_row("loss under churn / undisturbed", [losses[0] / losses[1]], 1.03)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=("recovery", "soak"), default=["recovery", "soak"])
    parser.add_argument("--kills", type=int, default=5, help="For each mode.")
    parser.add_argument("--minutes", type=float, default=20)
    common.add_corpus_flag(parser)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        corpus = common.corpus_or_default(flags.corpus, Path(scratch))
        if "recovery" in flags.parts:
            recovery(corpus, Path(scratch), flags.kills)
        if "soak" in flags.parts:
            soak(corpus, Path(scratch), flags.minutes)


if __name__ == "__main__":
    main()
