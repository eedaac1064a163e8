"""Importing a library without what it would do unasked."""

import importlib
import logging
import sys
from typing import Any


def import_bitsandbytes() -> Any:
    """On some CPUs, its import fetches a 4-bit kernel from the Hub and runs it. Nothing here needs that kernel."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: Any = sys.modules
    fetcher, modules["kernels"] = modules.get("kernels"), None
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        modules.update({"kernels": fetcher} if fetcher else {})
