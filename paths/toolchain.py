"""What Inductor needs once for each machine, and how much of it a compile time holds."""

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch

from crosspath.base.errors import PathError, first_line
from crosspath.base.notices import Notice, notice
from crosspath.capture.internals.graph_caches import GraphCaches
from crosspath.capture.internals.patching import TorchInternalsChanged
from crosspath.capture.internals.precompiled_headers import PrecompiledHeaders
from crosspath.runtime import user_cache


@functools.cache
def guard_kept_graphs() -> None:
    """For the rest of this worker's life, no stale graph comes from a kept cache."""
    if scratch := os.environ.get(user_cache.UNKEPT_VARIABLE):
        try:
            GraphCaches(Path(scratch)).__enter__()
        except TorchInternalsChanged:  # with no way to tell a stale graph, none is kept
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch


@functools.cache
def keep_precompiled_headers() -> PrecompiledHeaders | None:
    """For the rest of this worker's life."""
    guard_kept_graphs()
    if not (parent := os.environ.get(user_cache.MACHINE_VARIABLE)):
        return None
    try:
        return PrecompiledHeaders(user_cache.entry(Path(parent), torch.__version__)).__enter__()
    except TorchInternalsChanged:  # they are then built in each compile, as with --cold
        return None


def notices() -> list[Notice]:
    files = keep_precompiled_headers()
    if not (files and files.needed):
        return []
    if files.building_s:
        return [notice("machine-files-built", seconds=files.building_s)]
    return [notice("machine-files-kept")]


def openmp_includes() -> list[str]:
    """Apple's compiler has no omp.h. Inductor looks for one in these places."""
    if sys.platform != "darwin":
        return []
    prefixes = [os.environ.get("OMP_PREFIX"), os.environ.get("CONDA_PREFIX")]
    if brew := shutil.which("brew"):
        asked = subprocess.run([brew, "--prefix", "libomp"], capture_output=True, text=True)
        prefixes.append(asked.stdout.strip())
    return [f"-I{prefix}/include" for prefix in prefixes if prefix]


def probe_cpp() -> str:
    default = "clang++" if sys.platform == "darwin" else "g++"
    compiler = shlex.split(os.environ.get("CXX", default))
    include = f"-I{sysconfig.get_path('include')}"
    try:
        built = subprocess.run(
            [*compiler, "-std=c++17", include, *openmp_includes(), "-fsyntax-only", "-xc++", "-"],
            input="#include <Python.h>\n#include <omp.h>\n",
            capture_output=True,
            text=True,
        )
    except OSError as error:
        raise PathError(f"{compiler[0]} cannot be run: {error.strerror}") from error
    if built.returncode:
        raise PathError(f"{compiler[0]} failed: {first_line(built.stderr)}")
    return first_line(subprocess.check_output([*compiler, "--version"], text=True))


def probe_triton() -> str:
    triton: Any = importlib.import_module("triton")
    target = triton.runtime.driver.active.get_current_target()
    return f"triton {triton.__version__}, sm_{target.arch}"
