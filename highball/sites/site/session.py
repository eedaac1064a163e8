"""What the threads of a site's leader share."""

import secrets
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.client import HostClient
from highball.comm.rpc.invite import Invite
from highball.common.errors import HighballError
from highball.sites.layout import Layout
from highball.sites.site.fragment import Fragment
from highball.sites.site.link_meter import LinkMeter


class MustStartAgain(HighballError):
    """Makes `highball join` start its ranks again. The message says why."""

    exit_status = 3


class SettingsChanged(MustStartAgain):
    def __init__(self) -> None:
        super().__init__("The host's settings have changed, so this site starts again.")


@dataclass(frozen=True)
class Admission:
    """What `highball join` has found out before it starts its ranks."""

    invite: Invite
    description: pb.Description
    folder: Path  # For this run, in the cache.
    name: str
    machine: str
    give_up_after: float
    has_fixed_batch: bool
    offer: pb.StageOffer | None = None  # If this machine holds one stage of a chained pipeline.


class Session:
    def __init__(self, admission: Admission, layout: Layout, uses_cpu: bool) -> None:
        self.admission = admission
        self.id = secrets.token_hex(12)
        self.client = HostClient(admission.invite, admission.give_up_after)
        self.lockstep = admission.description.lockstep
        self.meter = LinkMeter(len(layout.fragments))
        self.uses_cpu = uses_cpu  # Then the syncs' arithmetic takes time from training.
        self.followed_id = self.id  # Of the site whose contributions these are. A stage's are its pipeline's.
        self.hold(layout)
        self.entries: int | None = None  # Of the log, that the global model has. None while it is being loaded.
        self.log_step = 0  # Of the last of them.
        self.directive = pb.Directive()  # The host's latest.
        self.directive_at = time.monotonic()
        self.early_steps = 0  # By how much a site whose contributions came late now sends them ahead of their turns.
        self.bytes_sent = 0
        self._news = threading.Condition()
        self.news = 0  # Counts the events that a thread may be waiting for.

    def hold(self, layout: Layout) -> None:
        """Allocate the global model of this layout's segments."""
        self.layout = layout
        self.fragments = [Fragment(layout, number) for number in range(len(layout.fragments))]

    def notify(self) -> None:
        with self._news:
            self.news += 1
            self._news.notify_all()

    def wait_for_news(self, known: int, seconds: float) -> None:
        """`known` is the value of `news` from before the caller found that it has nothing to do."""
        with self._news:
            self._news.wait_for(lambda: self.news != known, seconds)

    def note_background_cost(self, fragment: Fragment, part: str, started: float) -> None:
        if self.uses_cpu:
            self.meter.note_cost(fragment.number, part, time.thread_time() - started)
