"""Run once in the server that jobs are forked from. Each rank would else spend most of a tiny run on these."""

import contextlib
import gc
import importlib
import os
import pkgutil
import tempfile
from pathlib import Path

from highball.cli.process import import_trainer

os.environ["OMP_NUM_THREADS"] = "1"  # A process that is forked after OpenMP has started its threads would hang.
import_trainer()
gc.disable()

import torch  # noqa: E402

from highball.comm.compression.format import Format  # noqa: E402
from highball.comm.compression.kernels import kernels_for  # noqa: E402
from highball.comm.control.messages import from_json, to_json  # noqa: E402
from highball.comm.control.topology import this_machine  # noqa: E402
from highball.common.locks import locked  # noqa: E402
from highball.modules.config import ModelConfig  # noqa: E402
from highball.training.model.part import ModelPart, open_model  # noqa: E402
from tests.support import samples  # noqa: E402


def import_what_commands_import():
    names = [f"tests.support.{name}" for name in ("preload", "jobs", "faults", "sites")]
    names += ["peft", "encodings.idna", "multiprocessing.popen_fork"]
    names += [f"transformers.models.{family}.modeling_{family}" for family in ("qwen3", "gpt_neox")]
    for package in ("highball.cli", "highball.sites", "highball.training.model", "highball.training.plan"):
        path = importlib.import_module(package).__path__
        names += [module.name for module in pkgutil.walk_packages(path, f"{package}.")]
    for name in names:
        with contextlib.suppress(ImportError):  # The GPU tests run with the core libraries alone.
            importlib.import_module(name)


def fill_the_libraries_caches():
    from_json(type(this_machine()), to_json(this_machine()))
    for family in ("gpt2", "llama"):
        with tempfile.TemporaryDirectory() as folder:
            samples.tiny_config(family).save_pretrained(folder)
            settings = ModelConfig(model_name=folder, tokenizer_name="bytes", load_pretrained_model=False)
            ModelPart(*open_model(settings), settings, 16)


def load_kernels():
    """In a new checkout, one server compiles them, and the others then find them in numba's cache."""
    with contextlib.suppress(ImportError), locked(Path(tempfile.gettempdir(), "highball-test-kernels.lock")):
        kernels_for(torch.device("cpu"), Format())
        importlib.import_module("highball.sites.host.contributions").compile_kernels()


import_what_commands_import()
fill_the_libraries_caches()
load_kernels()
gc.freeze()
gc.enable()
