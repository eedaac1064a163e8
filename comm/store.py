"""The job's key-value store, with a deadline on every call."""

import errno
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from highball.background import Worker
from highball.comm.addresses import listen
from highball.errors import HighballError, PeerError, UsageError, first_line

T = TypeVar("T")


def host_store(address: str, port: int) -> dist.Store | None:
    """Serve a store, or return None if the port is taken: torchrun or another job may serve one there."""
    try:
        listener = listen(address, port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise UsageError(
            f"Rank 0 cannot listen on {address} port {port} (--dist-url): {error.strerror}. "
            "Start rank 0 on the machine that has this address."
        ) from None
    # Without a socket that is already bound, TCPStore listens on every interface.
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class StoreClient:
    """torch's client ignores its timeout when the server is frozen, so its calls run on a thread that can be left."""

    def __init__(self, address: str, port: int, prefix: str, timeout: float) -> None:
        self.where = f"{address} port {port}"
        self._timeout = timeout
        self._wait_for_listener(address, port)
        self._worker = Worker("store")
        patience = timedelta(seconds=timeout)
        self._connect = lambda: dist.PrefixStore(prefix, dist.TCPStore(address, port, timeout=patience))
        try:
            self._store = self._worker.submit(self._connect).result(min(timeout, 30))
        except (TimeoutError, RuntimeError):
            raise UsageError(
                f"Something listens on {self.where} (--dist-url), but it does not answer as a store. Pick another port."
            ) from None

    def call(self, request: Callable[[dist.Store], T], timeout: float | None = None) -> T:
        try:
            return self._worker.submit(lambda: request(self._store)).result(timeout or self._timeout)
        except (TimeoutError, RuntimeError) as error:
            raise PeerError(f"Lost rank 0, which serves the store on {self.where}: {first_line(error)}") from None

    def read(self, key: str, timeout: float | None = None) -> str | None:
        return self.call(lambda store: store.get(key).decode() if store.check([key]) else None, timeout)

    def for_group(self, name: str) -> dist.Store:
        """A connection of its own: a group blocks on it while it waits for its members."""
        return dist.PrefixStore(name, self.call(lambda _: self._connect()))

    def close(self) -> None:
        self._worker.close()

    def _wait_for_listener(self, address: str, port: int) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                socket.create_connection((address, port), timeout=min(self._timeout, 5)).close()
                return
            except OSError as error:
                if time.monotonic() > deadline:
                    raise HighballError(
                        f"Waited {self._timeout:g} s (--timeout) for rank 0 on {self.where}: {error}. "
                        "Start rank 0, and check --dist-url and the firewall."
                    ) from None
                time.sleep(0.1)
