"""Imported before peft, which would import bitsandbytes with its download."""

import contextlib

from highball.common.libraries import import_bitsandbytes

with contextlib.suppress(ImportError):  # The GPU tests run without it.
    import_bitsandbytes()
