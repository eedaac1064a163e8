"""Errors that the user sees as a message, without a traceback."""

import os
import re
from typing import Any, NamedTuple

# torch, C++ libraries, the dynamic loader and the threading module have no type of error for a failed allocation.
_NO_MEMORY = re.compile(r"allocate memory|out of memory|bad_alloc|failed to map segment|can't start new thread")
# What CUDA, ROCm, XPU, MPS, their matrix libraries and CuPy say when a GPU is full.
DEVICE_IS_FULL = re.compile(
    r"(CUDA|HIP|XPU|MPS backend)( error:)? out of memory|_STATUS_ALLOC_FAILED|_ERROR_OUT_OF_(DEVICE_MEMORY|RESOURCES)"
    r"|Invalid buffer size|Out of memory allocating"
)

# A rank that has run out of memory ends with this if a start with smaller passes may help. No command exits with it.
STEP_DOWN_STATUS = 4


class HighballError(Exception):
    """The run cannot go on, for a reason that the message explains."""

    exit_status = 1


class UsageError(HighballError):
    """A flag or an input is wrong."""

    exit_status = 2


class Stopped(HighballError):
    """A signal ended the command early. The user asked for that, so it is not shown as an error."""


class MustStartAgain(HighballError):
    """Makes `highball join` start its ranks again. The message says why."""

    exit_status = 3


class Shortage(NamedTuple):
    """Which memory has run out, and the settings that the rank had already stepped down to."""

    of_ram: bool
    tried: dict[str, Any]


class OutOfMemory(HighballError):
    """A rank has run out of memory. Whatever started it may start it again with smaller settings."""

    def __init__(self, message: str, shortage: Shortage | None = None) -> None:
        super().__init__(message)
        self.shortage = shortage or Shortage(of_ram=False, tried={})


class PeerError(HighballError):
    """This rank stops because another rank failed, so this error is not the root cause."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class NetworkError(PeerError):
    """A host or the store cannot be reached. The fault may be temporary, so this is never a usage error."""


class RunHasEnded(Exception):
    """The other replicas have finished the run without this one."""


def is_lack_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError | OSError | ImportError):  # Libraries have no common type for it.
        return bool(_NO_MEMORY.search(first_line(error)) or DEVICE_IS_FULL.search(first_line(error)))
    return isinstance(error, MemoryError)


def allocation_detail(error: BaseException) -> str:
    """Return what a failed allocation says of itself. torch goes on for a paragraph about its allocator."""
    sentences = first_line(error).rpartition("DefaultCPUAllocator: ")[2].split(". ")
    return ", ".join(sentences[:2]).replace(", Tried", ", tried").rstrip(".")


def explained(error: BaseException) -> BaseException:
    """Return a `HighballError` in place of Ctrl-C or a lack of memory, which are no bugs. Other errors stay."""
    if isinstance(error, KeyboardInterrupt):
        return Stopped("Stopped by a signal.")
    if is_lack_of_memory(error):
        advice = "Make more available, or use a smaller model."
        return HighballError(f"There is not enough memory: {allocation_detail(error)}. {advice}")
    return error


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, for quoting in one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def refuse_missing_folder(flag: str, name: str) -> None:
    """Raise if `name` looks like a path that does not exist. It would otherwise be looked up on the Hub."""
    if not os.path.exists(name) and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UsageError(f"{flag} is {name}, but there is no such folder.")
