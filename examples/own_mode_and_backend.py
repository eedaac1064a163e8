"""Add a DP mode and a communication backend. Usage: python own_mode_and_backend.py MODEL DATA OUTPUT"""

import sys
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

import highball


class HalfPrecision(highball.GradientMode):
    """Gradients travel in bf16, and what rounding loses is sent with the next update."""

    keeps_state = True

    def reduce(self, name: str, gradient: Tensor, state: Tensor | None, group: highball.Group) -> None:
        assert state is not None
        everyones = state.add_(gradient).bfloat16().repeat(group.size, 1)
        state -= everyones[group.index]
        outgoing = dict.fromkeys(group.peers, everyones[group.index])
        group.exchange(outgoing, {peer: everyones[peer] for peer in group.peers}).wait()
        gradient.copy_(everyones.float().sum(dim=0))


class ThroughTheStore:
    """Slow, but the ranks send their tensors to nothing but --dist-url."""

    def __init__(self, store, index: int, size: int, address: str, timeout: float, device: torch.device) -> None:
        self._store, self._index, self._size = store, index, size
        self._messages = Counter[tuple[int, int]]()

    def exchange(
        self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], lone: bool
    ) -> list[highball.Work]:
        for peer, tensor in outgoing.items():
            self._store.set(self._next_key(self._index, peer), tensor.to("cpu", copy=True).numpy().tobytes())
        return [self._receive(self._next_key(peer, self._index), tensor) for peer, tensor in incoming.items()]

    def all_reduce(self, tensor: Tensor) -> list[highball.Work]:
        everyones = tensor.repeat(self._size, 1)
        rows = {peer: everyones[peer].view(torch.uint8) for peer in range(self._size) if peer != self._index}
        for work in self.exchange(dict.fromkeys(rows, tensor.view(torch.uint8)), rows, lone=False):
            work.wait()
        tensor.copy_(everyones.sum(dim=0))
        return []

    def _next_key(self, sender: int, receiver: int) -> str:
        self._messages[sender, receiver] += 1
        return f"{sender}/{receiver}/{self._messages[sender, receiver]}"

    def _receive(self, key: str, tensor: Tensor) -> highball.Work:
        def wait() -> None:
            tensor.copy_(torch.frombuffer(bytearray(self._store.get(key)), dtype=torch.uint8))
            self._store.delete_key(key)

        return highball.Work(wait)


if __name__ == "__main__":
    model, data, output = sys.argv[1:]
    highball.register_mode("half", HalfPrecision)
    highball.register_backend("store", ThroughTheStore)
    config = highball.Config(model_name=model, tokenizer_name="bytes", task_name=data, seq_length=32, total_steps=4)
    config = config.replace(data_group_size=2, batch_size=16, dp_mode="half", dp_backend="store")
    highball.train(config.replace(checkpoint_path=output, metrics_file=f"{output}/metrics.jsonl"))
