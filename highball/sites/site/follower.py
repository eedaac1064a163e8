"""Keeps a site's global model equal to the host's: it loads a snapshot, and then applies the log as it grows."""

import logging
import time

import torch

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.client import HostUnavailable
from highball.comm.rpc.wire import NoLongerKept, is_measurement, require
from highball.common.errors import HighballError
from highball.common.logs import escape_control_characters
from highball.common.retry import WaitNotice
from highball.sites.layout import bytes_of, read_values
from highball.sites.site.description import blobs_in, describe
from highball.sites.site.downloads import Downloads
from highball.sites.site.fragment import Contribution, Fragment, WrongChecksum
from highball.sites.site.session import Session, SettingsChanged

log = logging.getLogger(__name__)

_RELOAD_PAUSE_SECONDS = 0.5
_MISSES_WORTH_A_WARNING = 3


class Follower:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._layout = session.layout
        self._downloads = Downloads(session.admission.folder)
        self._entry: pb.Entry | None = None  # That is arriving,
        self._payload = torch.empty(0, dtype=torch.uint8)
        self._received = 0  # and how much of its payload has.
        self._mismatched_entry = 0
        self._notice = WaitNotice(0)

    def run(self) -> None:
        session = self._session
        if not session.meter.up_mbit:
            session.meter.probe(session.client)
        while True:
            try:
                self._load_snapshot()
                session.client.patiently(self._follow)
            except NoLongerKept:
                log.info("The host no longer has what this site lacks, so it loads a newer snapshot.")
            except WrongChecksum:
                self._note_mismatch()
            session.entries = None
            time.sleep(_RELOAD_PAUSE_SECONDS)

    def _load_snapshot(self) -> None:
        """Take the snapshot from which the least is left to download."""
        session = self._session
        downloads = self._downloads
        description = describe(session.client)
        if description.settings_digest != session.admission.description.settings_digest:
            raise SettingsChanged
        require(description.snapshots, "list of snapshots")
        for offered in description.snapshots:
            self._layout.check_snapshot(offered)
        held = set(self._layout.held)

        def blobs_of(snapshot: pb.Snapshot) -> list[pb.Blob]:
            return [tensor.blob for tensor in snapshot.tensors if tensor.segment in held]

        snapshot = min(
            reversed(description.snapshots),
            key=lambda offered: downloads.missing_bytes(blobs_of(offered)) + offered.log_bytes,
        )
        downloads.keep_only(blobs_in(description))
        downloads.fetch(session.client, blobs_of(snapshot), "this stage" if session.admission.offer else "the model")
        for fragment in session.fragments:
            with fragment.lock:
                fragment.clear()
                for tensor in snapshot.tensors:
                    segment = self._layout.segments[tensor.segment]
                    if segment in fragment.global_weights:
                        read_values(downloads.path(tensor.blob), tensor.dtype, fragment.tensor(tensor.kind, segment))
        self._entry = None
        self._advance(snapshot.entries, snapshot.step, list(snapshot.turns))

    def _follow(self) -> None:
        session = self._session
        assert session.entries is not None
        offset = self._received if self._entry else 0
        request = pb.FollowRequest(site=session.followed_id, number=session.entries + 1, offset=offset)
        if session.admission.offer:
            request.segments[:] = self._layout.held
        started = time.monotonic()
        for piece in session.client.stream("Follow", request):
            if piece.HasField("entry"):
                self._begin(piece.entry)
            require(self._entry and self._received + len(piece.data) <= len(self._payload), "piece of the log")
            if not piece.HasField("entry"):  # Only a later piece's time is the link's alone.
                session.meter.note_download(len(piece.data), time.monotonic() - started)
            bytes_of(self._payload)[self._received : self._received + len(piece.data)] = piece.data
            self._received += len(piece.data)
            if self._entry and self._received == len(self._payload):
                entry, self._entry = self._entry, None
                self._apply(entry)
            started = time.monotonic()
        raise HostUnavailable("The host has closed its log.")

    def _begin(self, entry: pb.Entry) -> None:
        """Check an entry, and only then make room for its payload. After a break, the same entry comes again."""
        require(entry.number - 1 == self._session.entries and len(entry.shares) <= 1, "entry of the log")
        if self._entry:
            require(entry == self._entry, "entry of the log")
            return
        for turn in entry.turns:
            self._layout.check_turn(turn)
        size = entry.sync.payload_bytes
        if entry.HasField("sync"):
            turn = entry.sync.turn
            self._layout.check_turn(turn)
            require(turn == self._session.fragments[turn.fragment].turn and turn.kind != pb.Turn.NONE, "turn")
            require(size in (0, sum(self._layout.payload_sizes(turn))), "payload size")
        self._entry = entry
        self._payload = torch.empty(size, dtype=torch.uint8)
        self._received = 0

    def _apply(self, entry: pb.Entry) -> None:
        if entry.HasField("sync"):
            require([turn.fragment for turn in entry.turns] == [entry.sync.turn.fragment], "turn")
            fragment = self._session.fragments[entry.sync.turn.fragment]
            share = entry.shares[0] if entry.shares else None
            with fragment.lock:
                started = time.thread_time()
                contribution = fragment.pending
                fragment.apply(entry.sync, self._payload, share)
                fragment.set_turn(entry.turns[0])
                self._session.note_background_cost(fragment, "apply", started)
            if contribution:
                self._learn_from(fragment, contribution, share)
        self._advance(entry.number, entry.step, [] if entry.HasField("sync") else list(entry.turns))

    def _advance(self, entries: int, step: int, turns: list[pb.Turn]) -> None:
        session = self._session
        for turn in turns:
            with session.fragments[turn.fragment].lock:
                session.fragments[turn.fragment].set_turn(turn)
        session.log_step = step
        session.entries = entries
        session.notify()

    def _learn_from(self, fragment: Fragment, contribution: Contribution, share: pb.Share | None) -> None:
        session = self._session
        if share is None:
            session.early_steps = min(2 * session.early_steps + 1, contribution.turn.settings.sync_steps // 2)
            if fragment.misses >= _MISSES_WORTH_A_WARNING:
                self._notice.show("This site's contributions keep arriving too late. Its upload may be too slow.")
            return
        require(is_measurement(share.held_seconds), "measurement")
        seconds = time.monotonic() - contribution.started_at
        if share.held_seconds > seconds / 2:
            session.early_steps = max(0, session.early_steps - 1)
        if contribution.attempts == 1 and contribution.payload is not None:
            session.meter.note_sync(len(contribution.payload), seconds - share.held_seconds)
        reason = escape_control_characters(share.reason[:200])
        if share.outcome == pb.Share.REJECTED:
            self._notice.show(f"The host has rejected a contribution for {reason}. Going on from the global model.")
        elif share.outcome == pb.Share.CLIPPED:
            self._notice.show(f"The host has scaled a contribution down, for {reason}.")

    def _note_mismatch(self) -> None:
        number = (self._session.entries or 0) + 1
        if number == self._mismatched_entry:
            raise HighballError(
                f"Sync {number} has twice given other weights here than at the host, so this site stops. "
                "Install the host's version of Highball. If it is the same, test this machine's memory."
            )
        self._mismatched_entry = number
        log.warning("Sync %d has given other weights here than at the host, so the model is loaded again.", number)
