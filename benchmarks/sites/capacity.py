"""How much one host carries. Its sites are simulated: they speak the real protocol, but send random signs."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from benchmarks import common
from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.bucket_client import BucketClient
from highball.comm.rpc.client import HostClient, HostUnavailable
from highball.comm.rpc.invite import Invite, read_invite
from highball.comm.rpc.wire import PIECE_BYTES
from highball.sites.host.site_limit import SiteLimit
from highball.sites.layout import Layout
from highball.sites.tensor_files import bytes_of

SITE_COUNTS = (16, 64, 256, 1024)
_SEQ_LENGTH = 128
_THREADS = 8
_RESTING_SECONDS = 10
_BILLION = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 17, "vocab_size": 32_000}
_BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 32}


class SimulatedSite:
    """Like a real site, it repeats a call whose connection was closed, as an idle one is."""

    def __init__(self, name: str, invite: Invite, settings_digest: str) -> None:
        self.client = BucketClient(invite, give_up_after=600)
        self.client.note_speeds(1, 1)  # So that a busy machine does not pass for a slow bucket.
        self._report = pb.SiteReport(site=name, name=name, settings_digest=settings_digest, state="TRAINING")
        self._report.MergeFrom(pb.SiteReport(sequences=1, full_sequences=1, update_seconds=1, up_mbit=10))
        self._next = pb.FollowRequest(site=name, number=1)
        self._log: Iterator[pb.LogPiece] | None = None

    def close(self) -> None:
        self._log = None  # This ends its call.
        self.client.close()

    def report(self, new_updates: int = 0) -> pb.Directive:
        self._report.serial += 1
        self._report.updates += new_updates
        return self.client.patiently(lambda: self.client.call("Report", self._report, seconds=60))

    def lease(self) -> None:
        request = pb.LeaseRequest(site=self._report.site, number=self._report.leases + 1, count=1, needed=1)
        self._report.trained[:] = self.client.patiently(lambda: self.client.call("Lease", request, seconds=60)).ranges
        self._report.leases += 1

    def upload(self, turn: pb.Turn, payload: bytes) -> float:
        """Returns the time at which the host had all of it."""
        self.report(turn.settings.sync_steps // turn.settings.sync_fragments)
        header = pb.Contribution(site=self._report.site, fragment=turn.fragment, turn_id=turn.id)
        work = pb.Contribution(updates=1, tokens=_SEQ_LENGTH, ranges=self._report.trained, checksum=zlib.crc32(payload))
        header.MergeFrom(work)
        receipt = self.client.patiently(
            lambda: self.client.upload_to_bucket(header, memoryview(payload), lambda _: None)
        )
        if not receipt.settled:
            receipt = self.client.patiently(lambda: self.client.call("Upload", _pieces(header, payload), seconds=None))
        assert receipt.received == len(payload), "The sync closed early."
        return time.perf_counter()

    def next_entry(self) -> tuple[pb.Entry, float]:
        """Also returns when its first piece arrived."""
        return self.client.patiently(self._read_entry)

    def _read_entry(self) -> tuple[pb.Entry, float]:
        self._log = self._log or self.client.stream("Follow", self._next)
        try:
            first = next(self._log)
            arrived = time.perf_counter()
            missing = first.entry.sync.payload_bytes - len(first.data)
            while missing:
                missing -= len(next(self._log).data)
        except HostUnavailable:
            self._log = None
            raise
        self._next.number += 1
        self._next.follows = first.entry.history
        return first.entry, arrived


def _pieces(header: pb.Contribution, payload: bytes) -> Iterator[pb.UploadPiece]:
    yield pb.UploadPiece(contribution=header, data=payload[:PIECE_BYTES])
    for start in range(PIECE_BYTES, len(payload), PIECE_BYTES):
        yield pb.UploadPiece(offset=start, data=payload[start : start + PIECE_BYTES])


class SyncCost(NamedTuple):
    megabits: float  # Of all contributions.
    closing_seconds: float  # From the last upload to the first site's hearing of the result.
    entry_bytes: int  # Of the result's payload.
    cpu_seconds: float  # Of the whole host, with TLS, reports and the result's way to every site.


def _random_payload(layout: Layout, turn: pb.Turn) -> bytes:
    payload = torch.empty(sum(layout.payload_sizes(turn)), dtype=torch.uint8)
    vector = layout.split(turn, payload)
    for span, part in vector.payloads:
        vector.codec.encode(span, torch.rand(span.length).sub_(0.5).mul_(1e-4), None, ("site", 0), part)
    return bytes(bytes_of(payload))


def _cpu_seconds(host: psutil.Process) -> float:
    return float(sum(host.cpu_times()[:2]))


class Crowd:
    """Simulated sites that take part in every sync of one host, `threads` of them at a time."""

    def __init__(self, host: psutil.Process, invite: Invite, count: int, threads: int, cleanup: ExitStack) -> None:
        description = cleanup.enter_context(closing(HostClient(invite))).call("Describe", pb.DescribeRequest())
        self.host = host
        self.layout = Layout(description.run)
        self._sites = [SimulatedSite(f"site-{number}", invite, description.settings_digest) for number in range(count)]
        self._pool = cleanup.enter_context(ThreadPoolExecutor(threads))
        for site in self._sites:
            cleanup.callback(site.close)
            site.report()
        plans = [site.next_entry()[0] for site in self._sites]
        self._turns = {turn.fragment: turn for turn in plans[0].turns}
        self._cpu_seconds = _cpu_seconds(host)

    def rounds(self, count: int) -> list[SyncCost]:
        return [self.sync() for _ in range(count * len(self._turns))]

    def sync(self) -> SyncCost:
        """Take the next turn. Its cost includes all that the host has done since the one before."""
        sites = self._sites
        turn = min(self._turns.values(), key=lambda turn: turn.clock)
        payload = _random_payload(self.layout, turn)
        if turn.fragment == 0:
            list(self._pool.map(SimulatedSite.lease, sites))
        uploaded = max(self._pool.map(partial(SimulatedSite.upload, turn=turn, payload=payload), sites))
        self._train_until(turn.clock)
        entries = list(self._pool.map(SimulatedSite.next_entry, sites))
        assert all(entry.shares[0].outcome == pb.Share.ACCEPTED for entry, _ in entries)
        self._turns[turn.fragment] = entries[0][0].turns[0]
        closed = min(arrived for _, arrived in entries)
        before, self._cpu_seconds = self._cpu_seconds, _cpu_seconds(self.host)
        return SyncCost(8e-6 * len(sites) * len(payload), closed - uploaded, len(payload), self._cpu_seconds - before)

    def load_between_syncs(self) -> float:
        """Return the share of a core that the host takes while the sites only report, as often as it asks."""
        pause = self._sites[0].report().report_seconds / len(self._sites)
        before = _cpu_seconds(self.host)
        started = time.monotonic()
        for number, site in enumerate(itertools.islice(itertools.cycle(self._sites), int(_RESTING_SECONDS / pause))):
            time.sleep(max(0, started + number * pause - time.monotonic()))
            site.report()
        return (_cpu_seconds(self.host) - before) / _RESTING_SECONDS

    def peak_memory(self) -> int:
        status = Path(f"/proc/{self.host.pid}/status").read_text()
        return next(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM")) * 1024

    def _train_until(self, clock: int) -> None:
        """Go on training, as real sites do, until the host finds the turn due.

        Its clock follows one site at a time, so it lags when that changes between two reports of a site.
        """
        first = self._sites[0]  # Among equally fast sites that have just reported, the host follows this one.
        missing = clock - first.report().clock
        while missing > 0:
            time.sleep(0.05)
            missing = clock - first.report(missing).clock


@contextmanager
def started_crowd(
    model: Path,
    corpus: Path,
    folder: Path,
    sites: int,
    *more: str,
    cores: int = 0,
    threads: int = _THREADS,
    **environment: str,
) -> Iterator[Crowd]:
    """Start a host that waits for every site, and its sites. It uses all cores, unless their number is given."""
    folder.mkdir()
    invite = folder / "invite"
    # In a warm-up, the rate would be too low for a lone site's payload to pass screening.
    flags = (
        f"""--load-pretrained-model false --tokenizer-name bytes --seq-length {_SEQ_LENGTH} --sync-steps 36
        --warmup-steps 0
        --total-steps 1000000 --min-sites {sites} --quorum {sites} --heartbeat-timeout 3000 --listen 127.0.0.1:0
        --linger 3000""".split()
        + list(more)
    )
    paths = {"model-name": model, "task-name": corpus / "valid.jsonl", "invite-file": invite}
    paths |= {"checkpoint-path": folder / "run", "cache-dir": folder}
    command = [*common.HIGHBALL, "host", *flags, *(f"--{name}={path}" for name, path in paths.items())]
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | environment
    if cores:
        variables["OMP_NUM_THREADS"] = str(cores)
    SiteLimit.of_this_process()  # The sites need as many sockets as their host.
    with ExitStack() as cleanup:
        host = subprocess.Popen(command, cwd=common.ROOT, env=variables, stdout=subprocess.DEVNULL)
        cleanup.callback(host.wait)
        cleanup.callback(host.kill)
        while not invite.exists():
            if host.poll() is not None:
                sys.exit("The host has failed.")
            time.sleep(0.1)
        yield Crowd(psutil.Process(host.pid), read_invite(str(invite)), sites, threads, cleanup)


def measure_scale(corpus: Path, scratch: Path, counts: Sequence[int]) -> None:
    rows = []
    targets = []
    for count in counts:
        with started_crowd(common.MODELS / "small", corpus, scratch / str(count), count) as crowd:
            crowd.rounds(1)
            costs = crowd.rounds(max(1, 512 // count))
            megabits, closing_seconds, _, cpu_seconds = map(sum, zip(*costs, strict=True))
            figures = [megabits / closing_seconds, megabits / cpu_seconds, crowd.peak_memory() / 1e6]
            load = f"{crowd.load_between_syncs():.0%}"
        rows.append([count, f"{closing_seconds / len(costs):.3f}", *(f"{figure:.0f}" for figure in figures), load])
        targets.append(common.target_row(f"Mbit for a CPU second, {count} sites", [figures[1]], 400, at_most=False))
    header = ["sites", "seconds to close a sync", "Mbit/s aggregated", "Mbit for a CPU second, all told", "peak MB"]
    common.print_table([*header, "of a core, for reports"], rows)
    common.print_targets(targets)


def measure_cost(corpus: Path, scratch: Path, model: str) -> None:
    """Measure what the syncs of four sites cost the host's whole process, for signs and for other formats."""
    formats = {
        "signs": [],
        "4 bits": ["--quant-bits=4"],
        "8 bits": ["--quant-bits=8"],
        "sparseloco": ["--dp-mode=sparseloco"],
        "signs, with the model on disk": ["--cpu-memory-limit=1MB"],
    }
    nanoseconds = {}
    for number, (name, flags) in enumerate(formats.items()):
        with started_crowd(common.MODELS / model, corpus, scratch / str(number), 4, *flags) as crowd:
            crowd.rounds(1)
            weights = crowd.layout.trainable
            rounds = [sum(cost.cpu_seconds for cost in crowd.rounds(1)) for _ in range(max(3, 10**8 // weights))]
        nanoseconds[name] = 1e9 * statistics.fmean(rounds) / weights
    common.print_table(["format", "ns of CPU for a weight"], [[name, f"{n:.2f}"] for name, n in nanoseconds.items()])
    common.print_targets([common.target_row("the host's ns for a weight, four sites", [nanoseconds["signs"]], 6)])


def measure_cores(corpus: Path, scratch: Path) -> None:
    """Measure how much sooner a sync of 16 sites closes on all cores than on one."""
    seconds: list[float] = []
    for cores in (1, torch.get_num_threads()):
        with started_crowd(common.MODELS / "medium", corpus, scratch / str(len(seconds)), 16, cores=cores) as crowd:
            crowd.rounds(1)
            costs = crowd.rounds(3)
        seconds.append(statistics.fmean(cost.closing_seconds for cost in costs))
    print(f"\nA sync closes in {seconds[0]:.3f} s on one core, and in {seconds[1]:.3f} s on {cores}.")
    megabits = sum(cost.megabits for cost in costs) / sum(cost.cpu_seconds for cost in costs)
    common.print_targets([common.target_row("Mbit for a CPU second, with large payloads", [megabits], 400, False)])


def measure_memory(corpus: Path, scratch: Path) -> None:
    """With the model on disk, from the host's start to a checkpoint."""
    config = json.loads((common.MODELS / "small" / "config.json").read_text()) | _BILLION
    (scratch / "config.json").write_text(json.dumps(config))
    flags = ["--cpu-memory-limit=1GB", "--batch-size=1", "--checkpoint-steps=1"]
    with started_crowd(scratch, corpus, scratch / "host", 8, *flags) as crowd:
        costs = crowd.rounds(1)
        while not list((scratch / "host" / "run").glob("step-*/complete")):
            time.sleep(0.5)
        peak = crowd.peak_memory()
    layout = crowd.layout
    chunk = 4 * max(segment.length for segment in layout.segments)
    seconds = statistics.median(cost.closing_seconds for cost in costs)
    print(f"\n{layout.trainable:,} parameters in chunks of up to {chunk / 1e6:.0f} MB, {len(costs)} syncs of 8 sites.")
    print(f"A regular sync, of a quarter of the model, closed in {seconds:.1f} s.")
    common.print_targets([common.target_row("the host's peak resident GB", [peak / 1e9], 1 + 4 * chunk / 1e9)])


def measure_crowd_memory(corpus: Path, scratch: Path) -> None:
    """Measure what each site adds to the host's memory if all upload at once, and their payloads go to disk."""
    count = 64
    peaks: list[int] = []
    for sites in (4, count):
        flags = ["--cpu-memory-limit=1MB", "--quant-bits=4"]
        with started_crowd(
            common.MODELS / "medium", corpus, scratch / str(len(peaks)), sites, *flags, threads=sites
        ) as crowd:
            payload_bytes = crowd.sync().entry_bytes
            peaks.append(crowd.peak_memory())
    each = (peaks[1] - peaks[0]) / (count - 4)
    print(f"\nWith {count} sites that send {payload_bytes / 1e6:.1f} MB each, the peak is {peaks[1] / 1e9:.2f} GB.")
    common.print_targets([common.target_row("the host's MB for each further site", [each / 1e6], 6)])


def measure_disk(corpus: Path, scratch: Path) -> None:
    """What the kernel counts as the host's writes to its disk, over syncs among which no snapshot falls."""
    ratios = {}
    for where, flags in (("in RAM", []), ("on disk", ["--cpu-memory-limit=1MB"])):
        with started_crowd(common.MODELS / "small", corpus, scratch / where, 4, *flags) as crowd:
            crowd.sync()
            before = crowd.host.io_counters().write_bytes
            logged = 0
            for _ in range(16):
                logged += crowd.sync().entry_bytes
                os.sync()  # Or a page that is written again would count only once.
            ratios[where] = (crowd.host.io_counters().write_bytes - before) / logged
    print(f"\nWith the model on disk, a sync writes {ratios['on disk']:.0f} times its entry.")
    common.print_targets([common.target_row("bytes written / a sync's entry, in RAM", [ratios["in RAM"]], 2)])
