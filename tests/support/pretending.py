"""Makes a job see another machine than this one. Pass these as `fault`, like those of `faults`."""

import ctypes
import dataclasses
import functools
import os
import sys
import traceback

import torch

import highball
from highball.cli import launcher
from highball.comm.transport import groups
from highball.common import accelerator
from highball.optimizer.sharded_optimizer import ShardedOptimizer
from highball.training import startup


def on_host(host, *others):
    """Move into one of `benchmarks.hosts`, as `ip netns exec` would, but without a new interpreter."""
    with open(f"/run/netns/{host.namespace}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    for other in others:
        other()


def compile_without_kernels():
    """The graphs are traced and split as ever. Building their C++ would take half a minute."""
    torch.compile = functools.partial(torch.compile, backend="aot_eager")


def compile_to_other_dropout():
    """As inductor's kernels do, without the wait for their C++."""

    def compile(function, **options):
        return lambda *args, **kwargs: (torch.rand(1), function(*args, **kwargs))[1]

    torch.compile = compile


def heterogeneous_dropout():
    """Each process draws masks of its own, as a CPU and a GPU would."""
    original = torch.nn.functional.dropout

    def dropout(*args, **kwargs):
        torch.rand(os.getpid() % 1000)
        return original(*args, **kwargs)

    torch.nn.functional.dropout = dropout


def gpus(count):
    accelerator.count = lambda requested="auto": count
    accelerator.identity = str
    start_ranks_by("fork")  # They would now be spawned.


def on_macos():
    """Highball's own code sees macOS, and ends the process if it opens /proc or /sys. Libraries still see Linux."""

    def refuse_linux_files(event, arguments):
        if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
            caller = next(file for file in files if not file.endswith("/pathlib.py"))
            if caller.startswith(os.path.dirname(highball.__file__)):
                print(f"{caller} opened {arguments[0]}", file=sys.stderr, flush=True)
                os._exit(1)

    class Darwin:
        platform = "darwin"

        def __getattr__(self, name):
            return getattr(sys, name)

    for name, module in list(sys.modules.items()):
        if name.startswith("highball.") and hasattr(module, "sys"):
            module.sys = Darwin()
    del os.sched_getaffinity
    sys.addaudithook(refuse_linux_files)
    start_ranks_by("fork")


def start_ranks_by(method, *others):
    """Spawned ranks, as on a GPU, import everything anew, so only forked ones have the other faults."""
    launcher.start_method = lambda config: method
    for other in others:
        other()


def hide_wandb():
    sys.modules["wandb"] = None


def another_device(number):
    """A device with a name of its own, whose optimizer rounds in a way of its own."""
    original = ShardedOptimizer.step

    def step(rules, rate_factor, gradient_divisor):
        original(rules, rate_factor * (1 + 1e-4 * number), gradient_divisor)

    ShardedOptimizer.step = step
    groups.device_kind = lambda *_: f"device {number}"


def pretend_precision(precision):
    """As on a machine where --precision auto picks this one."""
    original = startup.settle_hardware
    startup.settle_hardware = lambda *arguments: dataclasses.replace(original(*arguments), precision=precision)
