"""Puts an entry of the host's log together from the pieces of a `Follow` call, which may break and be made again."""

from collections.abc import Callable

import torch

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import NoLongerKept, require
from highball.sites.tensor_files import bytes_of


class ArrivingEntry:
    """`check` raises for an entry that its reader cannot use. Only then is room made for the payload."""

    def __init__(self, check: Callable[[pb.Entry], None]) -> None:
        self.payload = torch.empty(0, dtype=torch.uint8)
        self.offset = 0  # The bytes of the payload that have arrived, from which a new call goes on.
        self._check = check
        self._entry: pb.Entry | None = None

    def add(self, piece: pb.LogPiece) -> pb.Entry | None:
        """Return the entry if this piece has completed its payload."""
        if piece.HasField("entry"):
            self._begin(piece.entry)
        stop = self.offset + len(piece.data)
        require(self._entry and stop <= len(self.payload), "piece of the log")
        bytes_of(self.payload)[self.offset : stop] = piece.data
        self.offset = stop
        if stop < len(self.payload):
            return None
        entry = self._entry
        self.discard()
        return entry

    def discard(self) -> None:
        self._entry = None
        self.offset = 0

    def _begin(self, entry: pb.Entry) -> None:
        """After a break, the same entry comes again."""
        if self._entry is None:
            self._check(entry)
            self._entry = entry
            self.payload = torch.empty(entry.sync.payload_bytes, dtype=torch.uint8)
        elif entry != self._entry:
            raise NoLongerKept("The host's log has changed.")
