"""Keeps a site's global weights equal to the host's: it loads them once, and then applies the log as it grows."""

import logging
import time
from collections import deque

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.bucket import SHOWS_SPEED_BYTES
from highball.comm.rpc.client import HostUnavailable
from highball.comm.rpc.wire import PIECE_BYTES, NoLongerKept, is_measurement, require
from highball.common.errors import HighballError
from highball.common.logs import escape_control_characters
from highball.common.retry import WaitNotice
from highball.sites.layout import Layout
from highball.sites.site.arriving_entry import ArrivingEntry
from highball.sites.site.downloads import DamagedDownload, Progress
from highball.sites.site.saved_state import SavedState
from highball.sites.site.session import Session
from highball.sites.site.starting_point import choose_starting_point
from highball.sites.site.sync_thread import SyncThread, WrongChecksum
from highball.sites.site.syncs import Result
from highball.sites.site.weight_sources import WeightSources
from highball.sites.tensor_files import read_values

log = logging.getLogger(__name__)

_RELOAD_PAUSE_SECONDS = 0.5
_MISSES_WORTH_A_WARNING = 3
_MOST_FAILED_LOADS = 8  # In a row.


class Follower:
    def __init__(
        self, session: Session, layout: Layout, weights: SyncThread, saved: SavedState, sources: WeightSources
    ) -> None:
        self._session = session
        self._layout = layout
        self._sync_thread = weights
        self._saved: SavedState | None = saved  # It is tried only once.
        self._sources = sources
        self._backlog: Progress | None = None  # Of the log that the host had when the weights were loaded.
        self._arriving = ArrivingEntry(self._check)
        self._mismatched_entry = 0
        self._failed_loads = 0
        self._notice = WaitNotice(0)
        self._progress: deque[pb.Progress] = deque(maxlen=3)  # Of the latest entries for which the host has sent it.

    def progress_at(self, entries: int) -> pb.Progress | None:
        """Return how far the run had come after so many entries, or else after the last before that is known."""
        return next((each for each in reversed(self._progress.copy()) if each.entries <= entries), None)

    def run(self) -> None:
        session = self._session
        if not session.meter.up_mbit:
            session.meter.probe(session.client)
        session.client.note_speeds(session.meter.up_mbit, session.meter.down_mbit)
        suspects_damage = False
        while True:
            try:
                self._load(suspects_damage)
                session.client.patiently(self._follow)
            except (NoLongerKept, DamagedDownload) as error:
                suspects_damage = self._failed_loads > 0
                if self._failed_loads >= _MOST_FAILED_LOADS:
                    raise HighballError(f"The model cannot be loaded from the host. {error}") from None
                log.info("%s So this site loads a newer snapshot.", escape_control_characters(str(error)))
            except WrongChecksum:
                suspects_damage = True
            session.wait_for(lambda protocol: protocol.unload(time.monotonic()) or None)
            session.notify()
            time.sleep(_RELOAD_PAUSE_SECONDS)

    def _load(self, suspects_damage: bool) -> None:
        """Begin from the weights that this site has kept, or from a snapshot."""
        session = self._session
        self._arriving.discard()
        self._failed_loads += 1
        saved, self._saved = self._saved, None
        kept = saved.place_in_the_log() if saved else None
        snapshot = choose_starting_point(session, self._layout, self._sources, kept, suspects_damage)
        if saved and snapshot is kept:
            if self._load_saved(saved, snapshot):
                return
            snapshot = choose_starting_point(session, self._layout, self._sources, None, suspects_damage=False)
        tensors = snapshot.tensors
        locate = self._sources.fetch(session.client, tensors, "this stage" if session.admission.offer else "the model")
        stored = {self._layout.segments[tensor.segment]: tensor for tensor in tensors}
        self._sync_thread.load(lambda segment, to: read_values(locate(stored[segment].blob), stored[segment].dtype, to))
        self._loaded(snapshot)

    def _load_saved(self, saved: SavedState, place: pb.Snapshot) -> bool:
        for turn in place.turns:
            self._layout.check_turn(turn)
        if not saved.read_global_weights(self._sync_thread):
            return False
        log.info("Going on from the global weights that this site has kept.")
        self._failed_loads = 0
        self._loaded(place)
        return True

    def _loaded(self, snapshot: pb.Snapshot) -> None:
        self._progress.append(snapshot.progress)
        size = snapshot.log_bytes
        self._backlog = Progress("the syncs so far", size, size) if size > PIECE_BYTES else None
        with self._session.protocol() as protocol:
            protocol.loaded(snapshot, time.monotonic())

    def _follow(self) -> None:
        session = self._session
        request = pb.FollowRequest(site=session.followed_id, offset=self._arriving.offset)
        with session.protocol(notify=False) as protocol:
            request.number = (protocol.entries or 0) + 1
            request.follows = protocol.history
        if session.admission.offer:
            request.segments[:] = self._layout.held
        started = time.monotonic()
        for piece in session.client.stream("Follow", request):
            if piece.evaluate:
                self._evaluate()
                continue
            entry = self._arriving.add(piece)
            if piece.HasField("progress") and piece.progress not in self._progress:
                self._progress.append(piece.progress)
            # Only a later piece's time is the link's alone.
            if not piece.HasField("entry") and not 0 < piece.object.size < SHOWS_SPEED_BYTES:
                session.meter.note_download(len(piece.data), time.monotonic() - started)
            if self._backlog:
                self._backlog.add(len(piece.data))
            if entry:
                self._apply(entry)
            started = time.monotonic()
        raise HostUnavailable("The host has closed its log.")

    def _evaluate(self) -> None:
        """Keep the global weights as they are, for as long as the host has held-out sequences for this site."""
        session = self._session
        require(not session.admission.offer, "piece of the log")
        has_more = True
        while has_more:
            request = session.wait_for(lambda protocol: protocol.evaluation_request(time.monotonic()))
            reply = session.client.call("Evaluate", request, seconds=None)
            with session.protocol() as protocol:
                has_more = protocol.evaluation.lease(request, reply, time.monotonic())

    def _check(self, entry: pb.Entry) -> None:
        with self._session.protocol(notify=False) as protocol:
            require(entry.number - 1 == protocol.entries and len(entry.shares) <= 1, "entry of the log")
            turns = [fragment.turn for fragment in protocol.fragments]
        for turn in entry.turns:
            self._layout.check_turn(turn)
        size = entry.sync.payload_bytes
        if entry.HasField("sync"):
            turn = entry.sync.turn
            self._layout.check_turn(turn)
            require(turn == turns[turn.fragment] and turn.kind != pb.Turn.NONE, "turn")
            require([following.fragment for following in entry.turns] == [turn.fragment], "turn")
            require(size in (0, sum(self._layout.payload_sizes(turn))), "payload size")
            require(is_measurement(*(share.held_seconds for share in entry.shares)), "measurement")

    def _apply(self, entry: pb.Entry) -> None:
        session = self._session
        result = session.wait_for(lambda protocol: protocol.begin_entry(entry, time.monotonic()))
        if entry.HasField("sync"):
            self._apply_sync(entry.sync, result)
        else:
            for turn in entry.turns:
                self._sync_thread.end_turn(turn.fragment)
        with session.protocol() as protocol:
            protocol.end_entry(entry, result, time.monotonic())
            misses = protocol.fragments[entry.sync.turn.fragment].misses
        self._failed_loads = 0
        if result.contribution:
            self._tell_of(result, misses)

    def _apply_sync(self, sync: pb.Sync, result: Result) -> None:
        session = self._session
        try:
            self._sync_thread.apply(sync, self._arriving.payload, result.share is not None, result.must_reset)
        except WrongChecksum:
            with session.protocol() as protocol:
                number = (protocol.entries or 0) + 1
                protocol.release(sync.turn.fragment)
                protocol.unload(time.monotonic())
            self._note_mismatch(number)
            raise

    def _tell_of(self, result: Result, misses: int) -> None:
        contribution, share, _ = result
        assert contribution is not None
        if share is None:
            if misses >= _MISSES_WORTH_A_WARNING:
                self._notice.show("This site's contributions keep arriving too late. Its upload may be too slow.")
            return
        if contribution.attempts == 1:
            seconds = time.monotonic() - contribution.started_at - share.held_seconds
            self._session.meter.note_sync(sum(self._layout.payload_sizes(contribution.turn)), seconds)
        reason = escape_control_characters(share.reason[:200])
        if share.outcome == pb.Share.REJECTED:
            self._notice.show(f"The host has rejected a contribution for {reason}. Going on from the global model.")
        elif share.outcome == pb.Share.CLIPPED:
            self._notice.show(f"The host has scaled a contribution down, for {reason}.")

    def _note_mismatch(self, number: int) -> None:
        if number == self._mismatched_entry:
            raise HighballError(
                f"Sync {number} has twice given other weights here than at the host, so this site stops. "
                "Install the host's version of Highball. If it is the same, test this machine's memory."
            )
        self._mismatched_entry = number
        log.warning("Sync %d has given other weights here than at the host, so the model is loaded again.", number)
