"""A site's connection to its host. It only dials out, and dials again after any failure.

Reports have a connection of their own, so that they never queue behind a transfer. One that is not answered in time
closes all connections. Under a cap, they pass through `pacing_proxy`, which serves them in turns.
"""

import http.client
import math
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import highball
from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc import tls, wire
from highball.comm.rpc.caps import TrafficCaps, is_pacing_proxy
from highball.comm.rpc.invite import Invite
from highball.comm.rpc.outage import Outage
from highball.common.errors import HighballError, UsageError, first_line
from highball.common.retry import backoff_seconds

import grpc  # isort: skip  # After `wire`, which sets its variables.

T = TypeVar("T")

CONTROL_SECONDS = 6.0  # The deadline of a small call.
_DIAL_SECONDS = 4.0
_SMALL_CALL_BYTES = 1 << 15  # Under a cap, each deadline is longer by the time for these.
_LONGEST_PAUSE = 1.5
_MAX_DETAIL = 600  # Characters of the host's own words that are shown.
_TOO_LARGE = "message larger than max"  # gRPC has one code for this, and for a lack of resources that passes.
_CHANNELS = {"Report": "control", "GetStatus": "control", "Relay": "relay"}  # The other methods share "bulk".
_OPTIONS = {
    "grpc.ssl_target_name_override": tls.SERVER_NAME,
    "grpc.max_receive_message_length": wire.MAX_MESSAGE_BYTES,
    "grpc.use_local_subchannel_pool": 1,  # Each channel gets a TCP connection of its own.
    "grpc.enable_retries": 0,
    "grpc.service_config_disable_resolution": 1,
    # Pings keep a router's NAT entry alive. Their timeout is long, since they queue behind data on a slow link.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 60_000,
    "grpc.http2.ping_timeout_ms": 120_000,
    "grpc.http2.max_pings_without_data": 0,
}


class HostUnavailable(HighballError):
    """The call failed for a reason that may pass."""


class _Channels:
    """Separate connections, so that small calls do not queue behind transfers. Each is opened by its first call."""

    def __init__(self, invite: Invite, certificate: bytes, proxy: str | None) -> None:
        options = _OPTIONS | ({"grpc.http_proxy": proxy} if proxy else {"grpc.enable_http_proxy": 0})
        credentials = grpc.ssl_channel_credentials(certificate)
        self._channels: dict[str, Any] = {}
        for name in ("control", "bulk", "relay"):
            # Measuring the window pings the host after nearly every call, and small calls gain nothing from it.
            own = options | {"grpc.http2.bdp_probe": int(name != "control")}
            self._channels[name] = grpc.secure_channel(f"dns:///{invite.address}", credentials, list(own.items()))
        self.methods = {method.name: self._stub(method) for method in pb.DESCRIPTOR.services_by_name["Host"].methods}

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def _stub(self, method: Any) -> Any:
        channel = self._channels[_CHANNELS.get(method.name, "bulk")]
        kind = "_".join("stream" if flag else "unary" for flag in (method.client_streaming, method.server_streaming))
        request, reply = getattr(pb, method.input_type.name), getattr(pb, method.output_type.name)
        return getattr(channel, kind)(f"/{wire.SERVICE}/{method.name}", request.SerializeToString, reply.FromString)


class HostClient:
    """Calls the methods of sites.proto by name. Any thread may use it. Do not fork once it has made a call."""

    def __init__(self, invite: Invite, give_up_after: float = math.inf) -> None:
        self.caps = TrafficCaps.in_force()
        self._invite = invite
        self._proxy = tls.proxy_for(invite)
        self._metadata = (
            (wire.TOKEN_KEY, invite.token),
            (wire.PROTOCOL_KEY, str(wire.PROTOCOL)),
            (wire.VERSION_KEY, highball.__version__),
        )
        self._lock = threading.Lock()
        self._channels: _Channels | None = None
        self._has_connected = False
        self._outage = Outage(give_up_after)

    def call(self, method: str, request: Any, seconds: float | None = CONTROL_SECONDS) -> Any:
        """Make one attempt. For `Upload`, the request is an iterator of messages."""
        if seconds is not None:
            seconds += self.caps.seconds_for(_SMALL_CALL_BYTES)
        with self._attempt() as channels:
            reply = channels.methods[method](request, timeout=seconds, metadata=self._metadata)
        self._outage.note_success()
        if isinstance(reply, pb.Directive):
            self._outage.hear(reply)
        return reply

    def stream(self, method: str, request: Any) -> Iterator[Any]:
        """Make one attempt at a call that replies with a stream. It has no deadline: the pings watch over it."""
        with self._attempt() as channels:
            replies = channels.methods[method](request, metadata=self._metadata)
            try:
                for reply in replies:
                    self._outage.note_success()
                    yield reply
            finally:
                replies.cancel()

    def patiently(self, attempt: Callable[[], T]) -> T:
        """Repeat an attempt for as long as the host is unavailable, up to --give-up-after."""
        failures = 0
        while True:
            try:
                return attempt()
            except HostUnavailable as error:
                self._outage.note_failure(error, self._has_connected)
            failures += 1
            time.sleep(backoff_seconds(failures, _LONGEST_PAUSE))

    def close(self) -> None:
        self._drop(self._channels)

    @contextmanager
    def _attempt(self) -> Iterator[_Channels]:
        channels = self._connect()
        try:
            yield channels
        except grpc.RpcError as error:
            raise self._translate(error, channels) from None
        except ValueError:
            if channels is self._channels:
                raise
            raise HostUnavailable("The connection to the host was closed.") from None  # By another thread.

    def _connect(self) -> _Channels:
        with self._lock:
            if self._channels is None:
                self._channels = _Channels(self._invite, self._verified_certificate(), self._proxy)
                self._has_connected = True
            return self._channels

    def _verified_certificate(self) -> bytes:
        """The channels trust this certificate alone, so the token reaches nobody else."""
        address = self._invite.address
        seconds = _DIAL_SECONDS + self.caps.seconds_for(_SMALL_CALL_BYTES)
        try:
            certificate = tls.fetch_certificate(self._invite, self._proxy, seconds)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            if isinstance(error, TimeoutError):
                reason = "it does not answer"
            elif isinstance(error, ssl.SSLError):
                reason = "the TLS handshake broke off"
            route = " through HTTPS_PROXY" if self._proxy else ""
            if is_pacing_proxy(self._proxy):  # It passes on the reason, and the user need not hear of it.
                reason = reason.removeprefix("Tunnel connection failed: 502 ")
                route = ""
            raise HostUnavailable(
                f"Cannot reach the host at {address}{route} ({reason}). "
                "Check that it is running, and that its port is open or forwarded."
            ) from None
        if tls.fingerprint_of(certificate) == self._invite.fingerprint:
            return certificate
        problem = (
            f"The certificate at {address} does not match the invite's fingerprint, so the token was not sent. "
            "If the host was set up anew, ask for a new invite. If not, something else is answering in its place."
        )
        # In the middle of a run, it is more likely a captive portal or a reassigned address, which may pass.
        raise HostUnavailable(problem) if self._has_connected else UsageError(problem)

    def _translate(self, error: Any, channels: _Channels) -> Exception:
        code = grpc.StatusCode
        detail = (error.details() or "")[:_MAX_DETAIL]
        match error.code():
            case code.UNAUTHENTICATED:
                return UsageError("The host does not accept this invite: it is wrong or revoked. Ask for a new one.")
            case code.FAILED_PRECONDITION:
                return UsageError(f"The host refuses: {detail}")
            case code.UNIMPLEMENTED:
                return UsageError(
                    f"The host does not know the protocol of Highball {highball.__version__}. "
                    "Install the version that it runs."
                )
            case code.RESOURCE_EXHAUSTED if _TOO_LARGE not in detail:
                return HostUnavailable(f"The host at {self._invite.address} is short of resources ({detail}).")
            case code.INVALID_ARGUMENT | code.RESOURCE_EXHAUSTED:
                return wire.BadMessage(f"The host and this site do not understand each other: {detail}")
            case code.NOT_FOUND:
                return wire.NoLongerKept(detail)
            case code.ABORTED:  # The connection is sound.
                return HostUnavailable(detail)
        self._drop(channels)
        reason = "it does not answer" if error.code() is code.DEADLINE_EXCEEDED else "it was closed"
        return HostUnavailable(f"The connection to the host at {self._invite.address} is lost: {reason}.")

    def _drop(self, channels: _Channels | None) -> None:
        """Close the channels, which also ends any transfer that is stuck on them."""
        if channels and channels is self._channels:
            self._channels = None
            channels.close()
