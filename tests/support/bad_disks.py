"""Disks that are slow, full or broken. Pass these as `fault`, like those of `faults`."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import signal
import time
import types

import torch

from highball.sites.host import folder as host_folder
from highball.sites.host import global_model
from highball.training.checkpoints.saver import Saver
from highball.training.checkpoints.storage import Storage


def _on_write(action, step, rank, nth):
    original, count = Storage._write, itertools.count()

    def write(storage, path, data):
        if f"/step-{step:09}" in path and f"rank-{rank:04}" in path and next(count) >= nth:
            original(storage, path, data[: len(data) // 2])
            action()
        original(storage, path, data)

    Storage._write = write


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


def note_what_is_saved(folder):
    """On a slow disk, keep a copy of each checkpoint's tensors as they were when its save began."""
    original = Saver.start

    def start(saver, step, tensor_shards, *others, **options):
        copies = {
            (tensor_shard.kind, f"{tensor_shard.name}@{tensor_shard.start}"): tensor_shard.tensor.clone()
            for tensor_shard in tensor_shards
        }
        if not (path := folder / f"{saver._config.layout.rank}-{step}.pt").exists():
            torch.save(copies, path)
        original(saver, step, tensor_shards, *others, **options)

    Saver.start = start
    slow_disk()


def small_disk(root, capacity, patch=setattr):
    """The folder `root` has room for this many bytes of checkpoints and of a host's files."""
    write_checkpoint, write_at_host = Storage._write, host_folder.write_at

    def usage(_):
        used = 0
        for folder, _, names in os.walk(root):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    used += os.path.getsize(os.path.join(folder, name))
        return types.SimpleNamespace(free=capacity - used)

    def if_it_fits(data, write):
        if memoryview(data).nbytes > max(100, usage(root).free):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write()

    def write_at(path, data, *others, **options):
        if_it_fits(data, lambda: write_at_host(path, data, *others, **options))

    patch(Storage, "_write", lambda self, path, data: if_it_fits(data, lambda: write_checkpoint(self, path, data)))
    patch(host_folder, "write_at", write_at)
    patch(global_model, "write_at", write_at)
    patch(shutil, "disk_usage", usage)


def no_flock(number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    fcntl.flock = flock


def little_free_space(count):
    Storage.free_bytes = lambda storage: count
