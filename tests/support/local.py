"""A stage in the test's own process."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from highball.comm.group import Group
from highball.modules.config import ModelConfig
from highball.modules.loading import fill
from highball.pipeline_parallel.executor import Executor, MicroBatch
from highball.pipeline_parallel.schedules import gpipe
from highball.training.hardware import Hardware
from highball.training.model import ModelPart, open_model


def load_part(folder, stages=1, index=0, seed=1, **settings):
    settings = ModelConfig(model_name=str(folder), tokenizer_name="bytes", **settings)
    part = ModelPart(*open_model(settings), settings, 16, stages, index)
    fill(part.stage, settings, seed)
    return part


def executor_for(part, pipeline=None, schedule=gpipe, device="cpu"):
    part.start(Hardware(torch.device(device), "fp32"))
    return Executor(part.stage, part.weights, pipeline or Group.alone("pipeline"), schedule, torch.float32)


def micro_batches(count, sequences=2, length=16):
    tokens = torch.randint(256, (count, sequences, length), generator=torch.Generator().manual_seed(0))
    return [MicroBatch(part, torch.ones_like(part, dtype=torch.bool)) for part in tokens]


def logits_through(parts, tokens):
    hidden = None
    with torch.no_grad():
        for part in parts:
            with part.stage.evaluating():
                hidden, _ = part.stage.forward(tokens, hidden)
        return parts[-1].stage.head.logits(hidden)


class Allocations(TorchDispatchMode):
    """The peak of the bytes that operations allocated and that are still alive, and the largest allocation."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.largest = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {id(leaf.untyped_storage()) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
                self.largest = max(self.largest, storage.nbytes())
        self.peak = max(self.peak, sum(self.live.values()))
        return result
