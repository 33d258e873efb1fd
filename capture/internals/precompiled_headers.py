"""Keeps what Inductor builds for the machine, and not for the model, apart from its cache.

That is its precompiled C++ header, the programs with which it probes the CPU, and its hash of
Triton's installation.
"""

import contextlib
import fcntl
import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self
from unittest import mock

from torch._inductor import codecache
from torch._inductor.cpu_vec_isa import VecISA
from torch._inductor.runtime import triton_compat

from crosspath.base.files import write_atomically
from crosspath.base.frames import package_folder
from crosspath.capture.internals.patching import all_wrapped

_BUILT = ("*.so", "*.gch", "*.pch")


class PrecompiledHeaders(contextlib.ExitStack):
    """While this is open they lie in `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        # Whether any was needed, and the time that went to those which were not there yet.
        self.needed, self.building_s = False, 0.0

    def __enter__(self) -> Self:
        hooks = (codecache, "_precompile_header", self._get), (VecISA, "check_build", self._probe)
        self.enter_context(all_wrapped(*hooks, (triton_compat, "triton_key", self._triton_key)))
        return self

    def _triton_key(self, original: Callable[[], str]) -> str:
        """Hashing Triton's library takes half a second, even where no kernel is Triton's."""
        files = sorted(package_folder("triton").rglob("*.[ps][yo]"))
        stamps = repr([(file, file.stat().st_mtime_ns) for file in files])
        kept = self._folder / f"triton-{hashlib.sha256(stamps.encode()).hexdigest()[:16]}"
        if not kept.exists():
            write_atomically(kept, original())
        return kept.read_text()

    def _probe(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Not through the environment, which other threads hand to compilers meanwhile.
        with mock.patch.object(codecache, "cache_dir", lambda: str(self._folder / "probes")):
            return self._get(original, *args, **kwargs)

    def _get(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        folder, start, self.needed = self._folder, time.perf_counter(), True

        def built() -> set[Path]:
            return {file for pattern in _BUILT for file in folder.rglob(pattern)}

        headers, busy = folder / "headers", folder / "busy"
        places = {"_HEADER_DIR": str(headers), "_HEADER_LOCK_DIR": str(headers / "locks")}
        before = built()
        with (
            (folder / "lock").open("a") as lock,
            mock.patch.multiple(codecache, **places),  # type: ignore[call-overload]
        ):
            fcntl.flock(lock, fcntl.LOCK_EX)
            # A worker was killed here, and Inductor would take its half-written file as whole.
            if busy.exists():
                for file in built():
                    if file.stat().st_mtime_ns >= busy.stat().st_mtime_ns:
                        file.unlink()
                        before.discard(file)
            busy.touch()
            found = original(*args, **kwargs)
            busy.unlink()
        if built() - before:
            self.building_s += time.perf_counter() - start
        return found
