"""Imports libraries without their unwanted side effects."""

import importlib
import logging
import sys
from typing import Any


def import_bitsandbytes() -> Any:
    """Import bitsandbytes while the `kernels` package is hidden from it.

    On some CPUs the import would otherwise download a 4-bit kernel from the Hub and run it. Highball does not need that
    kernel.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: Any = sys.modules
    kernels = modules.get("kernels")
    modules["kernels"] = None  # This makes `import kernels` fail.
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels
