"""The job's key-value store: a `torch.distributed.TCPStore` with a deadline on every call."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from highball.comm.control.addresses import listen
from highball.comm.control.secret import Secret
from highball.common.background import JobThread, result_within
from highball.common.errors import HighballError, NetworkError, UsageError

T = TypeVar("T")

STANDALONE = "highball-store"  # `highball store` sets this key, to show that the store outlives its jobs.


def host_store(address: str, port: int) -> dist.Store | None:
    """Serve a store. Return None if the port is taken, as it is if `highball store` or torchrun serves one."""
    try:
        listener = listen(address, port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise UsageError(
            f"Cannot listen on {address} port {port} (--dist-url): {error.strerror}. "
            "Start rank 0, or `highball store`, on the machine that has this address."
        ) from None
    # Connections inherit this, so those of a machine that has vanished are closed within two minutes.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, option):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    # Without a socket that is already bound, TCPStore listens on every interface.
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def is_listening(address: str, port: int, seconds: float) -> bool:
    try:
        socket.create_connection((address, port), seconds).close()
    except OSError:
        return False
    return True


def wait_for_listener(address: str, port: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not is_listening(address, port, min(timeout, 5)):
        if time.monotonic() > deadline:
            raise HighballError(
                f"Waited {timeout:g} s (--timeout) for rank 0 on {address} port {port}. "
                "Start rank 0, and check --dist-url and the firewall."
            )
        time.sleep(0.1)


class StoreClient:
    """A connection to the store, on which every call has a deadline.

    torch's client ignores its timeout when the server is frozen, so calls run on a background thread that can be
    abandoned. Keys are prefixed with the job's id and a fingerprint of its secret, so a process that lacks the secret
    can never take a rank's place.
    """

    def __init__(self, address: str, port: int, job: str, secret: Secret, timeout: float) -> None:
        self.where = f"{address} port {port}"
        self._job = job
        self._secret = secret
        self._timeout = timeout
        self._prefix = f"highball/{job}/{secret.fingerprint}"
        self._fingerprint_key = f"highball/{job}/guard"
        self._address = (address, port)
        self._worker = JobThread("store")
        self._connect = lambda: dist.TCPStore(address, port, timeout=timedelta(seconds=timeout))
        self._store: dist.Store
        self._has_blocked_call = False
        try:
            self._root = self._store = result_within(self._worker.submit(self._connect), min(timeout, 30))
        except (TimeoutError, RuntimeError):
            self._has_blocked_call = True
            self.close()
            raise NoStore(
                f"Something listens on {self.where} (--dist-url), but it does not answer as a store."
            ) from None
        self.standalone = False
        try:
            self.standalone = self.call(lambda store: store.check([STANDALONE]))
            self.check_secret()
        except HighballError:
            self.close()
            raise

    def check_secret(self) -> None:
        """Raise if this process has a different secret from the first process of the job that connected."""
        mine = self._secret.fingerprint
        if (
            self.call(lambda _: self._root.compare_set(self._fingerprint_key, "", mine)).decode(errors="replace")
            != mine
        ):
            problem = "has another HIGHBALL_SECRET" if mine else "needs HIGHBALL_SECRET, which is not set here"
            raise UsageError(f"Job {self._job!r} on {self.where} {problem}. Give every rank the same one.")

    def enter(self, scope: str) -> None:
        """Put the keys of all later calls under `scope`."""
        self._scope = f"{self._prefix}/{scope}"
        self._store = dist.PrefixStore(self._scope, self._root)

    def call(self, request: Callable[[dist.Store], T], timeout: float | None = None) -> T:
        """Run `request` on the store. Raise `NetworkError` if it fails or takes more than `timeout` seconds."""
        try:
            return result_within(self._worker.submit(lambda: request(self._store)), timeout or self._timeout)
        except TimeoutError as error:
            self._has_blocked_call = True
            cause = str(error)
        except RuntimeError:
            cause = "the connection was closed or reset"
        host = "`highball store`" if self.standalone else "the rank that serves it"
        raise NetworkError(f"Lost the store on {self.where}, or {host}: {cause}.")

    def read(self, key: str, timeout: float | None = None) -> str | None:
        """Return a key's value, or None if it is not set. This does not wait for the key."""
        return self.call(lambda store: store.get(key).decode() if store.check([key]) else None, timeout)

    def for_group(self, name: str) -> dist.Store:
        """Open a separate connection for a process group, which blocks on it while it waits for its members."""
        return dist.PrefixStore(f"{self._scope}/{name}", self.call(lambda _: self._connect()))

    def close(self) -> None:
        self._worker.close()
        if self._has_blocked_call:
            _shut_down_connections_to(self._address)


def _shut_down_connections_to(address: tuple[str, int]) -> None:
    """Wake any thread that waits for this store. torch's client has no way to do so, and would wait for ever."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # Most are not sockets.
            duplicate = os.dup(descriptor)
            try:
                connection = socket.socket(fileno=duplicate)
            except OSError:
                os.close(duplicate)
                raise
            with connection:
                if connection.family != socket.AF_UNIX:
                    host, port, *_ = connection.getpeername()
                    if (host.removeprefix("::ffff:"), port) == address:
                        connection.shutdown(socket.SHUT_RDWR)


class NoStore(NetworkError):
    """The process that listens at the store's address is not a store, or is frozen."""
