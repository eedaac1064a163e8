"""Serves the status as a live page. The browser talks to this process alone, and so never sees the invite."""

import ipaddress
import json
import socket
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any
from urllib.parse import urlsplit

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.client import HostClient
from highball.common.errors import HighballError, UsageError
from highball.sites.status.summary import as_data

_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; frame-ancestors 'none'"
_FRESH_SECONDS = 0.5  # However many browsers look, the host is asked no more often than this.


class StatusServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, client: HostClient, first: pb.Status, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise UsageError(f"Cannot serve on port {port} of {host} (--serve): {error.strerror}.") from None
        self._client = client
        self._lock = threading.Lock()
        self._latest = as_data(first)
        self._asked_at = time.monotonic()

    def latest(self) -> dict[str, Any]:
        """While the host is out of reach, this is its last status with an `error`."""
        with self._lock:
            if time.monotonic() - self._asked_at > _FRESH_SECONDS:
                try:
                    self._latest = as_data(self._client.call("GetStatus", pb.Empty()))
                except HighballError as error:
                    self._latest["error"] = str(error)
                self._asked_at = time.monotonic()
            return dict(self._latest)

    def accepts(self, host_header: str) -> bool:
        """On loopback, refuse other names: a web page could point one of its own at this machine."""
        if not ipaddress.ip_address(str(self.server_address[0])).is_loopback:
            return True
        try:
            name = urlsplit(f"//{host_header}").hostname or ""
            return name == "localhost" or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False

    def handle_error(self, request: object, client_address: object) -> None:
        """A browser may close its connection at any time."""


class _Handler(BaseHTTPRequestHandler):
    server: StatusServer
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if not self.server.accepts(self.headers.get("Host", "")):
            self.send_error(HTTPStatus.FORBIDDEN)
        elif path == "/status.json":
            self._send(json.dumps(self.server.latest()).encode(), "application/json")
        elif path in _FILES:
            name, kind = _FILES[path]
            self._send(resources.files(__package__).joinpath(name).read_bytes(), kind)
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not worth a line each."""

    def _send(self, body: bytes, kind: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", _POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)
