"""The gloo backend, for tensors on the host or on a GPU. Members of both kinds can share a group."""

import contextlib
import re
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from highball.comm.transport.group import ConnectionLost, Work
from highball.comm.transport.streams import Mark, SideStream
from highball.common.background import Task, Worker

# gloo's timeout covers a whole operation, so a slow link gets a fresh deadline for each piece.
PIECE_BYTES = 4 << 20
_UNUSED_TAG = 1
_ABORTED = "the transfer was given up"


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.split(PIECE_BYTES // tensor.element_size())


class Gloo:
    """A gloo group that can be aborted.

    Nothing wakes a gloo wait for a message that has half arrived, not even the connection's end. So waits run on
    helper threads, which `abort` abandons. An abandoned thread ends when its operation times out.
    """

    posts_early = True

    def __init__(self, store: dist.Store, index: int, size: int, address: str, timeout: float) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = timedelta(seconds=timeout)
        options._devices = [gloo.create_device(hostname=address)]
        try:
            self._backend = gloo(store, index, size, options)
        except RuntimeError as error:
            raise _in_our_words(error, timeout) from None
        self._peers = [peer for peer in range(size) if peer != index]
        self._timeout = timedelta(seconds=timeout)
        self._lock = threading.Lock()
        self._idle_waiters: list[Worker] = []
        self._open_waits: set[threading.Event] = set()
        weakref.finalize(self, _close_all, self._idle_waiters)

    def set_timeout(self, timeout: float) -> None:
        """For operations, where building the group had a shorter one."""
        self._timeout = timedelta(seconds=timeout)

    def sum(self, piece: Tensor) -> Callable[[], object]:
        options: Any = dist.AllreduceOptions()
        options.timeout = self._timeout
        return partial(self._wait, self._start("allreduce", [piece], options).wait)

    def carry(self, direction: str, piece: Tensor, peer: int) -> Callable[[], object]:
        return partial(self._wait, partial(self._start(direction, [piece], peer, 0).wait, self._timeout))

    def abort(self) -> None:
        with self._lock:
            if self._backend is None:
                return
            holder = [self._backend]
            self._backend = None
            for wait in self._open_waits:
                wait.set()
            _close_all(self._idle_waiters)
        Task("gloo disposal", partial(_dispose, holder, self._peers))

    def _start(self, operation: str, *arguments: Any) -> Any:
        with self._lock:
            if self._backend is None:
                raise ConnectionLost(_ABORTED)
            try:
                return getattr(self._backend, operation)(*arguments)
            except RuntimeError as error:
                raise _in_our_words(error, self._timeout.total_seconds()) from None

    def _wait(self, blocking_wait: Callable[[], object]) -> None:
        ended = threading.Event()
        with self._lock:
            if self._backend is None:
                raise ConnectionLost(_ABORTED)
            waiter = self._idle_waiters.pop() if self._idle_waiters else Worker("gloo wait")
            self._open_waits.add(ended)
        outcome = waiter.submit(blocking_wait)
        outcome.add_done_callback(lambda _: ended.set())
        ended.wait()
        with self._lock:
            self._open_waits.remove(ended)
            if self._backend is None:
                waiter.close()
            else:
                self._idle_waiters.append(waiter)
        if not outcome.done():
            raise ConnectionLost(_ABORTED)
        if error := outcome.exception():
            raise _in_our_words(error, self._timeout.total_seconds())

    def all_reduce(self, tensor: Tensor) -> list[Work]:
        return [Work(self.sum(piece)) for piece in _pieces(tensor)]

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], lone: bool) -> list[Work]:
        return [
            Work(self.carry(direction, piece, peer), [peer])
            for direction, tensors in (("recv", incoming), ("send", outgoing))
            for peer, tensor in tensors.items()
            for piece in _pieces(tensor)
        ]


def _close_all(waiters: list[Worker]) -> None:
    while waiters:
        waiters.pop().close()


def _dispose(holder: list[Any], peers: list[int]) -> None:
    """Close a group's connections, and drop the last reference to it, which waits for gloo's own threads to end.

    gloo's own abort does nothing. But a receive that times out closes every connection.
    """
    backend = holder.pop()
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _in_our_words(error: BaseException, timeout: float) -> "ConnectionLost":
    if re.search("timed out|timeout", str(error), re.IGNORECASE) and "pair closure" not in str(error):
        return ConnectionLost(
            f"nothing arrived for {timeout:g} s. If the link or the rank is only slow, raise --timeout"
        )
    return ConnectionLost("the connection was closed or reset")


class StagedGloo:
    """gloo reads host memory, so a GPU's tensors pass through pinned buffers, and the caller waits for no copy."""

    posts_early = True

    def __init__(self, gloo: Gloo, device: torch.device) -> None:
        self._gloo, self._device = gloo, device
        self._lanes: dict[tuple[str, int | None], _Lane] = {}
        weakref.finalize(self, _close, self._lanes)

    def all_reduce(self, tensor: Tensor) -> list[Work]:
        return [self._start("allreduce", None, tensor)]

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], lone: bool) -> list[Work]:
        directions = (("recv", incoming), ("send", outgoing))
        return [self._start(name, peer, tensor) for name, tensors in directions for peer, tensor in tensors.items()]

    def abort(self) -> None:
        self._gloo.abort()

    def _start(self, name: str, peer: int | None, tensor: Tensor) -> Work:
        def operate(host: Tensor) -> None:
            (self._gloo.sum(host) if peer is None else self._gloo.carry(name, host, peer))()

        # A lane for each peer and direction: a receive that was posted early must not hold up a send.
        if (name, peer) not in self._lanes:
            self._lanes[name, peer] = _Lane(self._device)
        lane = self._lanes[name, peer]
        done = lane.worker.submit(
            partial(lane.carry, tensor, Mark(self._device), operate, name != "recv", name != "send")
        )
        return Work(lambda: done.result().hold_stream(), None if peer is None else [peer])


def _close(lanes: Mapping[Any, "_Lane"]) -> None:
    for lane in lanes.values():
        lane.worker.close()


class _Lane:
    """Two buffers: while one piece is on the wire, the next is copied down and the last is copied back up."""

    def __init__(self, device: torch.device) -> None:
        self.worker = Worker("staging")
        self._device, self._stream = device, SideStream(device)
        self._buffers = torch.empty(2, PIECE_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")

    def carry(self, tensor: Tensor, ready: Mark, operate: Callable[[Tensor], None], reads: bool, writes: bool) -> Mark:
        pieces = _pieces(tensor)
        hosts = [self._buffers[number % 2, : piece.nbytes].view(piece.dtype) for number, piece in enumerate(pieces)]

        def prepare(number: int) -> Mark:
            """Once the mark is reached, the buffer's last upload is over, and it holds this piece."""
            if reads:
                if tensor.device.type != self._device.type:  # A copy from the host does not queue behind that upload.
                    Mark(self._device).hold_thread()
                hosts[number].copy_(pieces[number], non_blocking=True)
            return Mark(self._device)

        with self._stream.after(ready):
            prepared = prepare(0)
            for number, (piece, host) in enumerate(zip(pieces, hosts, strict=True)):
                current = prepared
                prepared = prepare(number + 1) if number + 1 < len(pieces) else prepared
                current.hold_thread()
                operate(host)
                if writes:
                    piece.copy_(host, non_blocking=True)
            return Mark(self._device)
