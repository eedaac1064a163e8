"""Compresses a site's contributions and sends them, one at a time. A transfer that breaks goes on where it stopped."""

import time
from collections.abc import Iterator

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import PIECE_BYTES, require
from highball.sites.layout import bytes_of
from highball.sites.site.fragment import Contribution, Fragment
from highball.sites.site.session import Session


class Uploader:
    def __init__(self, session: Session) -> None:
        self._session = session

    def run(self) -> None:
        session = self._session
        while True:
            known = session.news
            # A host that has restarted has lost its uploads, so they are sent again.
            unsettled = [
                (contribution, fragment)
                for fragment in session.fragments
                if (contribution := fragment.pending) and contribution.settled_with != session.directive.host
            ]
            if unsettled:
                self._deliver(*min(unsettled, key=lambda pair: pair[0].started_at))
            else:
                session.wait_for_news(known, 1.0)

    def _deliver(self, contribution: Contribution, fragment: Fragment) -> None:
        session = self._session
        if contribution.payload is None:
            with fragment.lock:
                if fragment.pending is not contribution:
                    return
                started = time.thread_time()
                fragment.compress(contribution, session.admission.name)
                session.note_background_cost(fragment, "compress", started)
        session.client.patiently(lambda: self._upload(contribution, fragment))

    def _upload(self, contribution: Contribution, fragment: Fragment) -> None:
        session = self._session
        assert contribution.payload is not None
        payload = bytes_of(contribution.payload)
        host = session.directive.host
        contribution.attempts += 1
        started = time.monotonic()
        # After a break, an empty first piece asks how much has arrived.
        offset, stop = 0, len(payload) if contribution.attempts == 1 else 0
        while fragment.pending is contribution:
            receipt = session.client.call("Upload", self._pieces(contribution, payload, offset, stop), seconds=None)
            if receipt.settled:
                contribution.settled_with = host
                if contribution.attempts == 1 and receipt.received == len(payload):
                    session.meter.note_upload(len(payload), time.monotonic() - started)
                return
            require(receipt.received < len(payload), "receipt")
            offset, stop = receipt.received, len(payload)

    def _pieces(
        self, contribution: Contribution, payload: memoryview, start: int, stop: int
    ) -> Iterator[pb.UploadPiece]:
        for offset in range(start, max(stop, start + 1), PIECE_BYTES):
            data = bytes(payload[offset : min(stop, offset + PIECE_BYTES)])
            self._session.bytes_sent += len(data)
            yield pb.UploadPiece(
                contribution=contribution.header if offset == start else None, offset=offset, data=data
            )
