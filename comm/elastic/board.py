"""The store, as an elastic job uses it: signed JSON that is posted again and again, so the store itself may be lost."""

import contextlib
import dataclasses
import json
import socket
import zlib
from typing import Any

import torch.distributed as dist

from highball.comm.elastic.roll import Epoch, Status
from highball.comm.secret import Secret
from highball.comm.store import StoreClient, host_store
from highball.errors import PeerError, UsageError

_EPOCH = "epoch"


class Board:
    def __init__(self, host: str, port: int, job: str, secret: Secret, ranks: int, patience: float) -> None:
        self.where = f"{host} port {port}"
        self.refused = False  # The store's machine answers, and runs no store. So nobody else is using one there.
        self.client: StoreClient | None = None
        self._address, self._job, self._secret, self._patience = (host, port), job, secret, patience
        self._keys = [f"rank/{rank}" for rank in range(ranks)] + [_EPOCH]
        self._server: dist.Store | None = None
        self._may_host = True
        self._posted_epoch: Any = b""

    def connect(self) -> None:
        """Any rank on the store's machine stands in for a rank that served it, but not for `highball store`."""
        self.disconnect()
        if self._may_host and self._server is None:
            with contextlib.suppress(UsageError):  # This is another machine.
                self._server = host_store(*self._address)
        try:
            socket.create_connection(self._address, self._patience).close()
        except OSError as error:
            self.refused = isinstance(error, ConnectionRefusedError)
            raise PeerError(f"There is no store on {self.where}: {error.strerror or error}") from None
        self.refused = False
        client = StoreClient(*self._address, self._job, self._secret, self._patience)
        self.client, self._may_host = client, not client.standalone
        client.enter("elastic")
        client.call(lambda store: [store.compare_set(key, "", "-") for key in self._keys])

    def disconnect(self) -> None:
        if self.client:
            self.client.close()
        self.client = None

    def exchange(self, rank: int, status: Status) -> tuple[dict[int, Status], Epoch | None]:
        assert self.client is not None
        posted = self._packed(self._keys[rank], dataclasses.asdict(status))
        *statuses, self._posted_epoch = self.client.call(
            lambda store: store.set(self._keys[rank], posted) or store.multi_get(self._keys)  # type: ignore[func-returns-value]
        )
        opened = {rank: self._opened(self._keys[rank], value) for rank, value in enumerate(statuses)}
        epoch = self._opened(_EPOCH, self._posted_epoch)
        return {rank: Status(**value) for rank, value in opened.items() if value}, epoch and Epoch(**epoch)

    def propose(self, epoch: Epoch) -> None:
        """It is taken only if the store still has what the last exchange saw."""
        assert self.client is not None
        packed = self._packed(_EPOCH, dataclasses.asdict(epoch))
        self.client.call(lambda store: store.compare_set(_EPOCH, self._posted_epoch, packed))

    def put(self, key: str, value: Any) -> None:
        if client := self.client:
            client.call(lambda store: store.set(key, self._packed(key, value)))

    def get(self, key: str) -> Any:
        client = self.client
        return client and self._opened(key, client.call(lambda store: store.get(key) if store.check([key]) else b""))

    def for_group(self, name: str) -> dist.Store:
        if (client := self.client) is None:
            raise PeerError(f"There is no store on {self.where}.")
        return client.for_group(name)

    def _packed(self, key: str, value: Any) -> Any:
        return self._secret.sign(key, zlib.compress(json.dumps(value).encode()))

    def _opened(self, key: str, signed: bytes) -> Any:
        try:
            return json.loads(zlib.decompress(self._secret.opened(key, bytes(signed)) or b""))
        except (zlib.error, ValueError):  # Nothing yet, or something from outside the job.
            return None
