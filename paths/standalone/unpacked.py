"""Torch unpacks an AOTInductor package, weights and all, and may leave that copy behind."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

# In the folder that torch makes for it: older ones in /tmp, and newer ones in TMPDIR.
UNPACKED = re.compile(r" (/(?:tmp/|.*/aotinductor_)\w{6}/.*data/aotinductor/.*\.so)$", re.MULTILINE)


@contextlib.contextmanager
def leaving_no_weights() -> Iterator[None]:
    """Enter it to load a package. A library that is mapped needs its file no more."""
    before = unpacked_libraries()
    yield
    for file in unpacked_libraries() - before:
        Path(file).unlink(missing_ok=True)


def unpacked_libraries() -> set[str]:
    maps = Path("/proc/self/maps")
    mapped = maps.read_text(errors="surrogateescape") if maps.exists() else ""
    return set(UNPACKED.findall(mapped))
