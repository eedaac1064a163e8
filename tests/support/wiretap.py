"""Records the packets at one of `benchmarks.hosts`, to look in them for what the ranks are known to have sent."""

import math
import socket
import threading
import time
from functools import partial

import torch

from highball.comm.transport.group import Group
from tests.support import pretending

_ALL_PROTOCOLS = 3
_SO_RCVBUFFORCE = 33
_LAST_SECONDS = 2  # For reading the packets that are still queued at the end.
_SAMPLE_BYTES = 32
_SAMPLES_PER_GROUP = 40


class Wiretap:
    """A rank that is started with `fault` notes a few bytes of the tensors that it sends."""

    def __init__(self, host, folder):
        folder.mkdir(exist_ok=True)
        self.packets = bytearray()
        self._samples = folder / "samples"
        self.fault = partial(_note_samples, self._samples)
        self._listening, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._record, args=(host,))

    def __enter__(self):
        self._thread.start()
        assert self._listening.wait(30)
        return self

    def __exit__(self, *error):
        self._stopped.set()
        self._thread.join()

    def sampled(self):
        """The names of the groups that have sent something recognizable."""
        return {name for name, _ in self._rows()}

    def overheard(self):
        """The names of the groups whose tensors are in the packets."""
        assert self.packets
        return {name for name, sample in self._rows() if bytes.fromhex(sample) in self.packets}

    def _rows(self):
        return [line.split(":") for line in self._samples.read_text().splitlines()]

    def _record(self, host):
        pretending.on_host(host)  # This moves only this thread.
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap:
            tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 64 << 20)
            tap.bind(("eth0", _ALL_PROTOCOLS))
            tap.settimeout(0.1)
            self._listening.set()
            deadline = math.inf
            while time.monotonic() < deadline:  # Ranks that go on training may never leave a gap.
                if self._stopped.is_set():
                    deadline = min(deadline, time.monotonic() + _LAST_SECONDS)
                try:
                    self.packets += tap.recv(1 << 16)
                except TimeoutError:
                    if self._stopped.is_set():
                        return


def _note_samples(path):
    all_reduce, exchange, counts = Group.all_reduce, Group._exchange, {}

    def note(group, tensors):
        for tensor in tensors if group.size > 1 else ():
            sample = bytes(tensor.detach().view(-1).view(torch.uint8)[:_SAMPLE_BYTES].tolist())
            if len(set(sample)) > 6 and counts.get(group.name, 0) < _SAMPLES_PER_GROUP:
                counts[group.name] = counts.get(group.name, 0) + 1
                with open(path, "a") as file:
                    file.write(f"{group.name}:{sample.hex()}\n")

    def noting_all_reduce(group, tensor):
        note(group, [tensor])
        return all_reduce(group, tensor)

    def noting_exchange(group, outgoing, incoming, lone):
        note(group, [tensor for tensor in outgoing.values() if tensor.numel()])
        return exchange(group, outgoing, incoming, lone)

    Group.all_reduce, Group._exchange = noting_all_reduce, noting_exchange
