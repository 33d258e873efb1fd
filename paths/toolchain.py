"""What Inductor needs once for each machine, and how much of it a compile time holds."""

import functools
import os
from pathlib import Path

import torch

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
