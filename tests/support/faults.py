"""Ways to break a job from inside. Bind the arguments with `functools.partial`, and pass the result as `fault`."""

import errno
import itertools
import os
import signal
import sys
import time

import torch

from highball.cli import launcher
from highball.comm import topology
from highball.comm.slices import gathered
from highball.optimizer.rules import Rules
from highball.optimizer.updater import Updater
from highball.training import loop
from highball.training.checkpoint.storage import Storage


def _before_update(action, rank, updates):
    original = loop.update

    def update(run, reporter):
        if run.config.layout.rank == rank and run.clock.update in updates:
            action(run)
        original(run, reporter)

    loop.update = update


def crash(rank, update):
    def fail(run):
        raise ZeroDivisionError("the first cause")

    _before_update(fail, rank, [update])


def send_signal(rank, update, number):
    def send(run):
        os.kill(os.getpid(), number)
        time.sleep(1.5)  # Every rank hears of it during this update.

    _before_update(send, rank, [update])


def overflow(rank, updates):
    """One of the rank's gradients becomes infinite, as in fp16."""

    def poison(run):
        def once(gradient):
            hook.remove()
            return gradient * torch.inf

        hook = next(run.model.stage.blocks[0].parameters()).register_hook(once)

    _before_update(poison, rank, updates)


def nan_weights(rank, update):
    def poison(run):
        run.saver.wait()
        run.model.weights.chunks[-1].master.fill_(torch.nan)
        run.model.weights.publish()

    _before_update(poison, rank, [update])


def _on_write(action, step, rank, nth):
    original, count = Storage.write, itertools.count()

    def write(storage, name, data):
        if name.startswith(f"step-{step:09}") and f"rank-{rank:04}" in name and next(count) == nth:
            original(storage, name, data[: len(data) // 2])
            action()
        original(storage, name, data)

    Storage.write = write


def killed_while_saving(step, rank, nth):
    _on_write(lambda: os.killpg(0, signal.SIGKILL), step, rank, nth)


def disk_full(step, rank):
    def fail():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _on_write(fail, step, rank, 1)


def disk_hangs(step, rank):
    _on_write(lambda: time.sleep(600), step, rank, 0)


def slow_disk():
    """Training overtakes each save."""
    original = Storage.write

    def write(storage, name, data):
        time.sleep(0.1)
        original(storage, name, data)

    Storage.write = write


def gpus(count):
    torch.cuda.device_count = lambda: count


def start_ranks_by(method, *others):
    """Spawned ranks, as on a GPU, import everything anew, so only forked ones have the other faults."""
    launcher.start_method = lambda config: method
    for other in others:
        other()


def hide_wandb():
    sys.modules["wandb"] = None


def another_device(number):
    """A device with a name of its own, whose optimizer rounds in a way of its own."""
    original = Rules.step

    def step(rules, rate_factor, gradient_divisor):
        original(rules, rate_factor * (1 + 1e-4 * number), gradient_divisor)

    Rules.step, topology._identify = step, lambda device: (None, f"device {number}")


def repeat_a_block():
    """GPT-2's first block runs again in the place of its last."""
    from transformers import GPT2Model

    original = GPT2Model.__init__

    def init(model, config):
        original(model, config)
        model.h[2] = model.h[0]

    GPT2Model.__init__ = init


def assert_slices_agree():

    original = Updater.step

    def step(updater, update, loss, measured, replicas):
        unsliced = [shard.master for shard in measured if not shard.chunk.sliced]
        for tensor in (loss.view(1), *unsliced):
            assert torch.equal(*gathered(tensor, updater._groups.tensor))
        return original(updater, update, loss, measured, replicas)

    Updater.step = step
