"""CUDA streams and events, which do nothing on a CPU, where all work is synchronous."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

CPU = torch.device("cpu")


class StreamEvent:
    """An event, recorded on the current stream when it is constructed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def reached(self) -> bool:
        """Return whether the work before the event has finished, without waiting."""
        return self._event is None or self._event.query()

    def block_stream(self) -> None:
        """Make the current stream's later work wait for the event. The host does not wait."""
        if self._event is not None:
            torch.cuda.current_stream(self._device).wait_event(self._event)

    def synchronize(self) -> None:
        """Block the calling thread until the work before the event has finished."""
        if self._event is not None:
            self._event.synchronize()


class SideStream:
    """A high-priority stream whose work overlaps that of the compute stream.

    The tensors that it uses must be kept alive until the compute stream has waited for it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    @property
    def pointer(self) -> int:
        """The raw `cudaStream_t`."""
        return 0 if self._stream is None else self._stream.cuda_stream

    @contextmanager
    def after(self, event: StreamEvent | None) -> Iterator[None]:
        """Make this the current stream inside the `with` block. Its work starts after `event`, if one is given."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):  # A new thread starts on GPU 0.
            if event is not None:
                event.block_stream()
            yield


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to the device. It is pinned first, or the copy would wait for all the GPU's queued work."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def default_generator_of(device: torch.device) -> torch.Generator:
    """Return the device's default generator, which dropout draws from."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
