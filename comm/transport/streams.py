"""CUDA streams and events. On a CPU, where all work is done when its call returns, each of these does nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

CPU = torch.device("cpu")


class Mark:
    """The point that the current stream has reached."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def reached(self) -> bool:
        return self._event is None or self._event.query()

    def hold_stream(self) -> None:
        """What the current stream is given from now on runs after this point. The host goes on."""
        if self._event is not None:
            torch.cuda.current_stream(self._device).wait_event(self._event)

    def hold_thread(self) -> None:
        if self._event is not None:
            self._event.synchronize()


class SideStream:
    """Work beside the compute stream. Its tensors must be kept alive until that stream has waited for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    @property
    def pointer(self) -> int:
        return 0 if self._stream is None else self._stream.cuda_stream

    @contextmanager
    def after(self, mark: Mark | None) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):  # A new thread starts on GPU 0.
            if mark is not None:
                mark.hold_stream()
            yield


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From ordinary memory, the copy would wait for all the GPU's queued work."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def generator_of(device: torch.device) -> torch.Generator:
    """The one that dropout draws from."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
