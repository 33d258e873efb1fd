"""The user's cache folder. It is bounded in size, and several commands may use it at once."""

import contextlib
import fcntl
import hashlib
import math
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from crosspath.base.errors import CrosspathError
from crosspath.runtime import machine

LIMIT_VARIABLE = "CROSSPATH_CACHE_GB"
# Tells a worker where the folders are that hold the machine's own files.
MACHINE_VARIABLE = "CROSSPATH_MACHINE_CACHE"
# Tells a worker whose caches are kept where to put what must not outlive the command.
UNKEPT_VARIABLE = "CROSSPATH_UNKEPT_CACHE"
MACHINE, MODELS = "machine", "models"
_DEFAULT_LIMIT_GB = 2.0
_OUR_NAME = re.compile(r"[0-9a-f]{16}")


def home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "crosspath").absolute()


def entry(parent: Path, *key: str) -> Path:
    """A folder that is kept or dropped whole.

    It holds pickles, and code built for this very CPU, so no other user or kind of CPU shares it.
    """
    name = hashlib.sha256(repr((machine.cpu_identity(), os.getuid(), key)).encode()).hexdigest()
    folder = parent / name[:16]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.touch()
    return folder


@contextlib.contextmanager
def in_use() -> Iterator[Path | None]:
    """None if it cannot be written or locked. The last command to leave trims it."""
    limit = _limit_bytes()
    with contextlib.ExitStack() as stack:
        try:
            home().mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((home() / "lock").open("a+"))
            fcntl.flock(lock, fcntl.LOCK_SH)
        except OSError:
            lock = None
        yield home() if lock else None
        if lock:
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _trim(limit)


def _limit_bytes() -> float:
    given = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    with contextlib.suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return float(given) * 1e9
    raise CrosspathError(f"{LIMIT_VARIABLE} is {given!r}.", "Give a number of gigabytes.")


def _trim(limit: float) -> None:
    folders = [f for kind in (MACHINE, MODELS) for f in home().glob(f"{kind}/*/")]
    ours = (folder for folder in folders if _OUR_NAME.fullmatch(folder.name))
    for folder in sorted(ours, key=lambda folder: -folder.stat().st_mtime_ns):
        size = sum(file.lstat().st_size for file in folder.rglob("*"))
        if size > limit:
            shutil.rmtree(folder)
        else:
            limit -= size
