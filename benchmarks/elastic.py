"""Elastic replicas on machines of their own, under real faults: recovery, a long soak, and the README's job."""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks import common
from benchmarks.convergence import WORKLOAD
from benchmarks.hosts import Fault, Host, hosts

REPLICAS = 4
HEARTBEAT_TIMEOUT = 3
_SOAK_UPDATE_SECONDS = 0.4
_SOAK_EVENT_SECONDS = 10
_SOAK_TIMEOUT = 20  # The flag. Outages of the store last longer.
_MID_MESSAGE = 5000  # Bytes. A sync's message has several times as many.
_DILOCO = "diloco --sync-steps 2 --sync-fragments 1 --quant-bits 8"
_CUT_PATH = "one path cut"
_COUNT_KEYS = "import sys, torch.distributed as d; print(d.TCPStore(sys.argv[1], 9000).num_keys())"

Note = dict[str, Any]


def _was_redone(note: Note, other: Note) -> bool:
    """A replica that is cut off may commit a last sync that the others redo without it."""
    return set(other["members"]) <= set(note["members"]) - {note["rank"]}


class Fleet:
    """Starts each machine's command, and checks the notes that the replicas write after every update."""

    def __init__(self, machines: list[Host], commands: list[list[str]], folder: Path) -> None:
        self.machines = machines
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.compared = 0
        self.latest: dict[int, Note] = {}
        self.falls: list[str] = []
        self._commands = commands
        self._folder = folder
        self._models: dict[tuple[str, int], dict[int, Note]] = {}  # By history and syncs, and then by rank.
        (folder / "notes").touch()
        self._notes = (folder / "notes").open()

    def start(self, number: int) -> None:
        if number in self.processes:
            self.processes[number].wait()
        variables = {"OMP_NUM_THREADS": "1", "HIGHBALL_CACHE": str(self._folder.parent), "HIGHBALL_SECRET": "soak"}
        with open(self._folder / f"log-{number}", "a") as log:
            self.processes[number] = subprocess.Popen(
                self._commands[number], env=os.environ | variables, cwd=common.ROOT, stdout=log, stderr=log
            )

    def bring_back(self, number: int, fault: object) -> None:
        self.machines[number].heal()
        if fault in (Fault.KILL, Fault.POWER_OFF):
            self.start(number)

    def logs(self) -> str:
        return "\n".join(f"--- {log.name}\n{log.read_text()[-2500:]}" for log in sorted(self._folder.glob("log-*")))

    def read(self) -> list[Note]:
        notes = [json.loads(line) for line in self._notes.readlines()]
        for note in notes:
            earlier = self._models.setdefault((note["history"], note["syncs"]), {})
            peers = [each for each in earlier.values() if not (_was_redone(note, each) or _was_redone(each, note))]
            earlier[note["rank"]] = note
            self.compared += bool(peers)
            if any(peer["model"] != note["model"] for peer in peers):
                sys.exit(f"The global model differs between members after {note['syncs']} syncs.")
            before = self.latest.get(note["rank"], note)
            if note["step"] < before["step"] or note["syncs"] < before["syncs"]:
                self.falls.append(f"rank {note['rank']} from step {before['step']} to {note['step']}")
            self.latest[note["rank"]] = note
        return notes

    def seconds_until(self, members: set[int], since: float, patience: float = 120) -> float:
        """Until each of these replicas has finished an update with just these members."""
        waiting = set(members)
        latest = since
        while waiting:
            for note in self.read():
                if note["time"] > since and set(note["members"]) == members and note["rank"] in waiting:
                    waiting.remove(note["rank"])
                    latest = note["time"]
            if time.time() - since > patience:
                sys.exit(f"A hang: replicas {waiting} never trained as {members}.\n{self.logs()}")
            time.sleep(0.05)
        return latest - since

    def wait_until(self, condition: Callable[[], object], what: str, patience: float = 600) -> None:
        deadline = time.time() + patience
        while self.read() or not condition():
            if time.time() > deadline:
                sys.exit(f"A hang while waiting for {what}.\n{self.logs()}")
            time.sleep(0.1)


def replica_command(host: Host, folder: Path, pace: float, flags: list[object]) -> list[str]:
    return host.command(sys.executable, "-m", "benchmarks.elastic_host", folder / "notes", pace, "--elastic", *flags)


def training_flags(corpus: Path, mode: str, updates: int) -> list[object]:
    flags = [*WORKLOAD.split(), "--model-name", common.MODELS / "tiny", "--optimizer", "muon", "--lr", 1e-2]
    flags += ["--task-name", corpus / "train.jsonl", "--evaluation-data", corpus / "valid.jsonl", "--compile", "false"]
    return [*flags, "--dp-mode", *mode.split(), "--total-steps", updates]


@contextlib.contextmanager
def fleet_of(flags: list[object], pace: float, folder: Path, mbit: float | None = None) -> Iterator[Fleet]:
    """The replicas are machines 0 to 3, and `highball store` is on machine 4."""
    folder.mkdir()
    with hosts(REPLICAS + 1, mbit) as machines:
        url = ["--dist-url", f"tcp://{machines[-1].address}:9000"]
        commands = []
        for replica, host in enumerate(machines[:-1]):
            own = ["--heartbeat-timeout", HEARTBEAT_TIMEOUT, "--rank", replica, "--min-replicas", 2, *url]
            own += ["--metrics-file", folder / f"metrics-{replica}.jsonl", "--max-restarts", 0]
            own += ["--checkpoint-path", folder / f"disk-{replica}", "--keep-checkpoints", 1]
            commands.append(replica_command(host, folder, pace, [*flags, *own]))
        fleet = Fleet(machines, [*commands, machines[-1].command(*common.HIGHBALL, "store", *url)], folder)
        for number in reversed(range(REPLICAS + 1)):
            fleet.start(number)
        fleet.seconds_until(set(range(REPLICAS)), time.time())
        yield fleet


def recovery(corpus: Path, scratch: Path, trials: int) -> None:
    generator = random.Random(0)
    everyone = set(range(REPLICAS))
    faults = [Fault.KILL, Fault.DROP, Fault.UNPLUG, Fault.FREEZE]
    seconds: dict[Fault, list[float]] = {fault: [] for fault in faults}
    for mode in ("allreduce", _DILOCO):
        with fleet_of(training_flags(corpus, mode, 10**6), 0.02, scratch / mode.split()[0]) as fleet:
            for fault in faults * trials:
                victim = generator.randrange(REPLICAS)
                struck = fleet.machines[victim].inflict(fault, generator.randrange(_MID_MESSAGE, 20 * _MID_MESSAGE))
                seconds[fault].append(fleet.seconds_until(everyone - {victim}, struck))
                fleet.bring_back(victim, fault)
                back = fleet.seconds_until(everyone, time.time())
                print(f"{mode}, {fault}: {seconds[fault][-1]:.2f} s, and back in {back:.1f} s", file=sys.stderr)
    rows = [[fault, common.spread(times)] for fault, times in seconds.items()]
    common.print_table(["fault, in mid-message", "seconds until the survivors have trained"], rows)
    limits = {fault: 2 + HEARTBEAT_TIMEOUT * (fault != Fault.KILL) for fault in faults}
    common.print_targets([common.target_row(f"the longest, {f}", [max(s)], limits[f]) for f, s in seconds.items()])


def _strike(fleet: Fleet, generator: random.Random, victim: int) -> str:
    """Inflict one fault, let it last for a while, and mend it."""
    machine = fleet.machines[victim]
    is_store = victim == REPLICAS
    fault = generator.choice([*Fault] if is_store else [*Fault, _CUT_PATH])
    point = None if is_store else generator.randrange(_MID_MESSAGE, 20 * _MID_MESSAGE)
    if isinstance(fault, Fault):
        machine.inflict(fault, point)
    else:
        other = generator.choice([number for number in range(REPLICAS - 1) if number != victim])
        machine.inflict(Fault.DROP, point, towards=[fleet.machines[other]])
    outlasts_timeout = is_store and generator.random() < 0.15
    time.sleep(_SOAK_TIMEOUT + 2 if outlasts_timeout else generator.uniform(0.5, 2 * HEARTBEAT_TIMEOUT))
    fleet.bring_back(victim, fault)
    return f"{fault}, at {'the store' if is_store else 'a replica'}"


def soak(corpus: Path, scratch: Path, minutes: float) -> None:
    """The last replica is spared, so that growth can show in it. Updates are paced, to make the run last."""
    generator = random.Random(0)
    flags = [*training_flags(corpus, _DILOCO, 10**6), "--timeout", _SOAK_TIMEOUT, "--checkpoint-minutes", 1]
    events = Counter[str]()
    usage = []
    keys = []
    with fleet_of(flags, _SOAK_UPDATE_SECONDS, scratch / "soak") as fleet:
        (spared,) = psutil.Process(fleet.processes[REPLICAS - 1].pid).children()
        started = time.time()
        while time.time() - started < 60 * minutes:
            fleet.wait_until(lambda: time.time() - fleet.latest[REPLICAS - 1]["time"] < 1, "training", 120)
            # A replica that is not training sends nothing that a fault could interrupt.
            training = [rank for rank in fleet.latest[REPLICAS - 1]["members"] if rank != REPLICAS - 1]
            training = [rank for rank in training if time.time() - fleet.latest[rank]["time"] < 1]
            victim = generator.choice([*training, REPLICAS]) if len(training) == REPLICAS - 1 else None
            victim = generator.choice(training) if len(training) == REPLICAS - 2 else victim
            if victim is None or (len(training) < REPLICAS - 1 and time.time() < started + events.total() * 10.5):
                time.sleep(0.5)
                continue
            events[_strike(fleet, generator, victim)] += 1
            time.sleep(max(1, started + events.total() * _SOAK_EVENT_SECONDS - time.time()))
            usage.append((spared.memory_info().rss / 1e6, spared.num_threads(), spared.num_fds()))
            if events.total() % 10 == 1:
                fleet.seconds_until(set(range(REPLICAS)), time.time())
                store = fleet.machines[-1]
                keys.append(int(common.run_quietly(store.command(sys.executable, "-c", _COUNT_KEYS, store.address))))
        fleet.seconds_until(set(range(REPLICAS)), time.time())
        ended = [number for number, process in fleet.processes.items() if process.poll() is not None]
    print(f"\n{events.total()} faults in {(time.time() - started) / 60:.1f} min, over {fleet.latest[0]['step']} steps.")
    common.print_table(["fault", "times"], sorted(events.items()))
    print(f"\nThe global model was the same in all {fleet.compared:,} comparisons.")
    columns = dict(zip(("resident MB", "threads", "descriptors"), zip(*usage, strict=True), strict=True))
    rows = []
    for name, column in (columns | {"store keys": tuple(keys)}).items():
        quarter = max(1, len(column) // 4)
        rows.append([name, common.spread(column[:quarter], ".0f"), common.spread(column[-quarter:], ".0f")])
    common.print_table(["the spared replica, and the store", "first quarter", "last quarter"], rows)
    if fleet.falls or ended:
        sys.exit(f"The step fell: {fleet.falls}. Machines that gave up: {ended}.\n{fleet.logs()}")
    print("\nThe step never fell, and no machine gave up.")


def real_model(corpus: Path, scratch: Path) -> None:
    """Two machines fine-tune a Hub model over 20 Mbit/s. Each in turn is cut off and killed."""
    from huggingface_hub import snapshot_download

    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    folder = scratch / "real-model"
    folder.mkdir()
    flags = ["--model-name", model, "--task-name", corpus / "valid.jsonl", "--lora-rank", 8, "--data-group-size", 2]
    flags += ["--dp-mode", "diloco", "--link-mbit", 20, "--seq-length", 128, "--batch-size", 2, "--lr", 1e-3]
    flags += ["--total-steps", 100, "--compile", "false", "--evaluation-data", corpus / "valid.jsonl"]
    with hosts(2, mbit=20) as machines:
        commands = []
        for rank, host in enumerate(machines):
            own = ["--rank", rank, "--dist-url", f"tcp://{machines[0].address}:9000"]
            own += ["--checkpoint-path", folder / f"disk-{rank}", "--metrics-file", folder / f"metrics-{rank}.jsonl"]
            commands.append(replica_command(host, folder, 0, [*flags, *own]))
        fleet = Fleet(machines, commands, folder)
        for rank in range(2):
            fleet.start(rank)
        for victim in range(2):
            fleet.seconds_until({0, 1}, time.time(), patience=600)
            goal = fleet.latest[1]["step"] + 8
            fleet.wait_until(lambda goal=goal: fleet.latest[1]["step"] >= goal, "training")  # type: ignore[misc]
            machines[victim].inflict(Fault.POWER_OFF, _MID_MESSAGE)
            time.sleep(20)
            fleet.read()
            print(f"Machine {victim} was cut off and killed at step {fleet.latest[victim]['step']}.")
            fleet.bring_back(victim, Fault.POWER_OFF)
        fleet.wait_until(lambda: all(p.poll() is not None for p in fleet.processes.values()), "the end", 1800)
    if fleet.falls or any(process.returncode for process in fleet.processes.values()):
        sys.exit(f"The step fell, or a machine failed: {fleet.falls}\n{fleet.logs()}")
    survivor = common.records(folder / "metrics-1.jsonl") + common.records(folder / "metrics-0.jsonl")
    losses = [record["loss"] for record in sorted(survivor, key=lambda record: record["step"])]
    print(f"Both finished step {fleet.latest[0]['step']} after {fleet.latest[0]['syncs']} syncs. No step or sync fell.")
    print(f"The global model was the same in all {fleet.compared} comparisons.")
    print(f"The training loss went from {sum(losses[:10]) / 10:.3f} to {sum(losses[-10:]) / 10:.3f}.")


def main() -> None:
    parts = ["recovery", "soak", "real-model"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--trials", type=int, default=3, help="Of each fault, for each mode.")
    parser.add_argument("--minutes", type=float, default=20)
    common.add_corpus_flag(parser)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        corpus = common.corpus_or_default(flags.corpus, Path(scratch))
        if "recovery" in flags.parts:
            recovery(corpus, Path(scratch), flags.trials)
        if "soak" in flags.parts:
            soak(corpus, Path(scratch), flags.minutes)
        if "real-model" in flags.parts:
            real_model(corpus, Path(scratch))


if __name__ == "__main__":
    main()
