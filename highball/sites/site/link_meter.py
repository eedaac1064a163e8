"""What a site measures of its link and its waiting. The host shows it, and chooses the sync interval from it."""

import math
import os
import statistics
import time
from collections import deque
from typing import NamedTuple

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.client import HostClient
from highball.comm.rpc.wire import MAX_PROBE_BYTES

_FIRST_PROBE_BYTES = 1 << 15
_PROBE_SECONDS = 0.4  # A transfer that takes this long, beyond its round trips, says enough about the link.
_WAITING_MEMORY_SECONDS = 60.0


class _Sync(NamedTuple):
    seconds: float
    size: int


class LinkMeter:
    def __init__(self, fragments: int) -> None:
        self.round_trip = 0.0
        self.up_mbit = 0.0
        self.down_mbit = 0.0
        # A fault delays one sync of every fragment, which must not change the median.
        self._syncs: deque[_Sync] = deque(maxlen=2 * fragments + 3)
        self._costs: dict[tuple[int, str], float] = {}
        self._waited = 0.0
        self._passed = 0.0

    def probe(self, client: HostClient) -> None:
        self.round_trip = min(_timed_probe(client, 0, 0) for _ in range(3))
        self.up_mbit = self._probed_mbit(client, upwards=True)
        self.down_mbit = self._probed_mbit(client, upwards=False)

    def note_upload(self, size: int, seconds: float) -> None:
        self.up_mbit = self._blended(self.up_mbit, size, seconds)

    def note_download(self, size: int, seconds: float) -> None:
        self.down_mbit = self._blended(self.down_mbit, size, seconds)

    def note_sync(self, size: int, seconds: float) -> None:
        self._syncs.append(_Sync(max(0.0, seconds), size))

    def note_cost(self, fragment: int, part: str, seconds: float) -> None:
        """Note the time that one part of a fragment's latest sync took away from training."""
        self._costs[fragment, part] = seconds

    def note_time(self, seconds: float, waiting: bool) -> None:
        kept = math.exp(-seconds / _WAITING_MEMORY_SECONDS)
        self._waited = kept * self._waited + (1 - kept) * waiting
        self._passed = kept * self._passed + (1 - kept)

    def add_to(self, report: pb.SiteReport) -> None:
        report.round_trip, report.up_mbit, report.down_mbit = self.round_trip, self.up_mbit, self.down_mbit
        report.waiting_share = self._waited / self._passed if self._passed else 0.0
        report.round_compute_seconds = sum(self._costs.copy().values())
        syncs = self._syncs.copy()
        if 2 * len(syncs) > (syncs.maxlen or 0):  # The first ones also load the kernels.
            report.sync_seconds = statistics.median(sync.seconds for sync in syncs)
            report.sync_bytes = statistics.fmean(sync.size for sync in syncs)

    def _probed_mbit(self, client: HostClient, upwards: bool) -> float:
        size = _FIRST_PROBE_BYTES
        while True:
            seconds = _timed_probe(client, size, 0) if upwards else _timed_probe(client, 0, size)
            if seconds > _PROBE_SECONDS + 4 * self.round_trip or size >= MAX_PROBE_BYTES:
                return self._mbit(size, seconds)
            size *= 4

    def _blended(self, mbit: float, size: int, seconds: float) -> float:
        is_telling = seconds > _PROBE_SECONDS + 4 * self.round_trip and size >= _FIRST_PROBE_BYTES
        return (mbit + self._mbit(size, seconds)) / 2 if is_telling else mbit

    def _mbit(self, size: int, seconds: float) -> float:
        return 8e-6 * size / max(seconds - self.round_trip, seconds / 2)


def _timed_probe(client: HostClient, up_bytes: int, down_bytes: int) -> float:
    request = pb.ProbeRequest(data=os.urandom(up_bytes), reply_bytes=down_bytes)

    def attempt() -> float:
        started = time.perf_counter()
        client.call("Probe", request, seconds=None)
        return time.perf_counter() - started

    return client.patiently(attempt)
