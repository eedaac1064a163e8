"""Brings a copy of the global weights up to an entry of the host's log, for a reader that does not train."""

from collections.abc import Collection
from contextlib import closing
from typing import Any

from zlib_ng import zlib_ng

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.client import HostClient, HostUnavailable
from highball.comm.rpc.wire import NoLongerKept, require
from highball.sites.layout import Layout
from highball.sites.site.arriving_entry import ArrivingEntry
from highball.sites.site.downloads import DamagedDownload, Progress
from highball.sites.tensor_files import bytes_of
from highball.sites.weights_file import WeightsFile


class LogReplay:
    """Changes only these `segments`, which the file holds as they were at `start`. A broken transfer resumes."""

    def __init__(self, layout: Layout, weights: WeightsFile, segments: Collection[int], start: pb.Snapshot) -> None:
        self._layout = layout.only(segments)
        self._narrowed_to = sorted(segments) if len(segments) < len(layout.segments) else []
        self._weights = weights
        self._entries = start.entries
        self._history = start.history
        self._arriving = ArrivingEntry(self._check)
        size = start.log_bytes * sum(layout.segments[index].length for index in segments) // layout.trainable
        self._progress = Progress("the latest syncs", size, size)

    def run_to(self, end: pb.Progress, client: HostClient) -> None:
        """Raises `NoLongerKept` if the host's log does not lead from the start to there."""
        if self._entries < end.entries:
            client.patiently(lambda: self._follow(end.entries, client))
        if (self._entries, self._history) != (end.entries, end.history):
            raise NoLongerKept("The host's log has changed.")

    def _follow(self, last: int, client: HostClient) -> None:
        request = pb.FollowRequest(number=self._entries + 1, follows=self._history, segments=self._narrowed_to)
        request.offset = self._arriving.offset
        pieces: Any = client.stream("Follow", request)
        with closing(pieces):
            for piece in pieces:
                if piece.evaluate:
                    continue
                entry = self._arriving.add(piece)
                self._progress.add(len(piece.data))
                if entry:
                    self._apply(entry)
                if self._entries == last:
                    return
        raise HostUnavailable("The host has closed its log.")

    def _check(self, entry: pb.Entry) -> None:
        require(entry.number == self._entries + 1, "entry of the log")
        if size := entry.sync.payload_bytes:
            self._layout.check_turn(entry.sync.turn)
            require(size == sum(self._layout.payload_sizes(entry.sync.turn)), "payload size")

    def _apply(self, entry: pb.Entry) -> None:
        if entry.sync.payload_bytes and self._add_change(entry.sync.turn) != list(entry.sync.checksums):
            raise DamagedDownload(f"Sync {entry.number} has given other weights here than at the host.")
        self._entries = entry.number
        self._history = entry.history

    def _add_change(self, turn: pb.Turn) -> list[int] | None:
        """Return the checksums of the changed segments, or None if the payload cannot be decoded."""
        codec = self._layout.codec(turn)
        checksums = []
        for span, payload in self._layout.split(turn, self._arriving.payload).payloads:
            values = self._weights.read(span.segment)
            try:
                codec.add_decoded(span, payload, 1.0, values)
            except ValueError:
                return None
            self._weights.write(span.segment, values)
            checksums.append(zlib_ng.crc32(bytes_of(values)))
        return checksums
