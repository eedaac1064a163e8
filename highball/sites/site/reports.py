"""A site's regular reports to its host, and the directives that answer them."""

import time
from collections.abc import Callable
from contextlib import suppress

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import is_measurement, is_name, require
from highball.common.background import Task, result_within, run_in_background
from highball.common.errors import HighballError
from highball.sites.site.session import Session, SettingsChanged

_LEAVING_SECONDS = 2.0
_SPARE_SECONDS = 0.25  # Between the reports of a spare.


class Reports:
    """The parts of a site add their own fields through `writers`, and see each new directive through `readers`."""

    def __init__(self, session: Session) -> None:
        self.writers: list[Callable[[pb.SiteReport], None]] = []
        self.readers: list[Callable[[pb.Directive], None]] = []
        self.has_left = False
        self._session = session
        self._serial = 0
        self._update_seconds = 0.0
        self._task: Task | None = None

    def start(self) -> None:
        self._task = self._task or Task("report", self._keep_reporting)

    def leave(self) -> None:
        """Tell the host, so that nobody waits for this site. Without that, it notices the silence soon enough."""
        if self.has_left:
            return
        self.has_left = True
        report = self._report()
        report.state = pb.SiteReport.LEAVING
        with suppress(TimeoutError, HighballError):
            sent = run_in_background("leave", lambda: self._session.client.call("Report", report))
            result_within(sent, _LEAVING_SECONDS)

    def _report(self) -> pb.SiteReport:
        session = self._session
        admission = session.admission
        self._serial += 1
        report = pb.SiteReport(
            site=session.id,
            serial=self._serial,
            name=admission.name,
            machine=admission.machine,
            settings_digest=admission.description.settings_digest,
            entries=session.entries or 0,
        )
        session.meter.add_to(report)
        for write in self.writers:
            write(report)
        self._update_seconds = report.update_seconds
        return report

    def _keep_reporting(self) -> None:
        session = self._session
        while not self.has_left and not session.directive.finished:
            directive = session.client.patiently(self._exchange)
            if directive is None:
                return
            self._take(directive)
            is_spare = directive.HasField("assignment") and not directive.assignment.pipeline
            usual = _SPARE_SECONDS if is_spare else self._update_seconds / 2
            time.sleep(min(max(directive.report_seconds, min(1.0, usual), 0.02), 10.0))

    def _exchange(self) -> pb.Directive | None:
        try:
            return None if self.has_left else self._session.client.call("Report", self._report())
        except HighballError:
            if self.has_left:  # The host refuses a report that arrives after the last one.
                return None
            raise

    def _take(self, directive: pb.Directive) -> None:
        session = self._session
        if directive.settings_digest != session.admission.description.settings_digest:
            raise SettingsChanged
        require(directive.host and is_name(directive.name), "name")
        require(len(directive.turn_ids) in (0, len(session.fragments)), "list of turns")
        require(is_measurement(directive.pace, directive.report_seconds, directive.log_bytes_per_second), "measurement")
        for read in self.readers:
            read(directive)
        session.directive_at = time.monotonic()
        session.directive = directive
        session.notify()
