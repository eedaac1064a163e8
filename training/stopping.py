"""Stopping on a signal: every rank ends at the same update, so that they can save together.

A signalled rank says so in the store. On hearing it, each rank holds at its next update and names the last one it
began; the highest number is where all stop. Threads do the talking, so a rank that waits on a link still answers,
and an update costs no message.
"""

import contextlib
import logging
import os
import signal
import socket
import threading
import time
from typing import TYPE_CHECKING

from highball.errors import HighballError, PeerError

if TYPE_CHECKING:  # The launcher needs the signals below before torch is imported.
    from highball.comm.rendezvous import Rendezvous

log = logging.getLogger(__name__)

RELAYED = signal.SIGUSR1  # From `highball train`, or Slurm's warning. It never counts as a second signal.
SIGNALS = (signal.SIGINT, signal.SIGTERM, RELAYED)
ECHO_SECONDS = 0.05  # Some tools signal a process and then its group.
_POLL_SECONDS = 0.5


class Stopper:
    def __init__(self, rendezvous: "Rendezvous") -> None:
        self._rendezvous = rendezvous
        self._begun = 0
        self._limit: int | None = None
        self._gate = threading.Lock()
        self._signalled = threading.Event()
        self._closed = False
        self._failure: HighballError | None = None

    def __enter__(self) -> "Stopper":
        # Python runs handlers only between bytecodes. The wake-up socket hears a signal during a long wait too.
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._handlers = {number: signal.signal(number, lambda *_: None) for number in SIGNALS}
        self._wakeup = signal.set_wakeup_fd(self._writer.fileno())
        for task in (self._listen, self._agree):
            threading.Thread(target=task, name="stopper", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        signal.set_wakeup_fd(self._wakeup)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._writer.close()

    def may_begin(self, update: int) -> bool:
        """Updates are counted from this launch's first."""
        with self._gate:
            if self._failure:
                raise self._failure
            if self._limit is not None and update >= self._limit:
                return False
            self._begun = update + 1
            return True

    def _listen(self) -> None:
        first = None
        with self._reader:
            while heard := self._reader.recv(1):
                if heard[0] in (signal.SIGINT, signal.SIGTERM):
                    first = first or time.monotonic()
                    if time.monotonic() - first > ECHO_SECONDS:
                        os.write(2, b"Stopped at once by a second signal.\n")
                        os._exit(1)
                if heard[0] in SIGNALS:
                    self._signalled.set()

    def _agree(self) -> None:
        rendezvous = self._rendezvous
        while not self._signalled.wait(_POLL_SECONDS):
            with contextlib.suppress(PeerError):  # Training reports a lost rank, and may outlive another job's store.
                if self._closed or (rendezvous.size > 1 and rendezvous.store.read("stop")):
                    break
        if self._closed:
            return
        log.info("Stopping after this update. A second signal stops at once.")
        with self._gate:
            try:
                if rendezvous.size > 1:
                    rendezvous.store.call(lambda store: store.set("stop", "1"))
                self._limit = max(rendezvous.gather("stop", self._begun))
            except HighballError as error:
                self._failure = error
