"""This process's resident memory."""

import contextlib
import ctypes
import gc
import re
import resource
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from crosspath.base.errors import NotMeasured


def release_free_memory() -> None:
    """Hands back what is free, which the allocator settings would otherwise keep."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # glibc only
        ctypes.CDLL(None).malloc_trim(0)


def resident_bytes() -> int:
    release_free_memory()
    return psutil.Process().memory_info().rss


def peak_bytes() -> int:
    # getrusage would count the peak of the parent, which a child inherits on Linux.
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    largest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return largest if sys.platform == "darwin" else largest * 1024


def private_bytes() -> int:
    """Without the pages of libraries and of mapped files."""
    release_free_memory()
    info = psutil.Process().memory_info()
    return info.rss - getattr(info, "shared", 0)


def added_during(action: Callable[[], object]) -> int:
    """The most that it adds to what is resident, and at least one page."""
    before = resident_bytes()
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError as error:
        raise NotMeasured("this system cannot reset a process's peak memory") from error
    action()
    return max(peak_bytes() - before, resource.getpagesize())
