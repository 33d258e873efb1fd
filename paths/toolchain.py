"""What Inductor needs once for each machine, and how much of it a compile time holds."""

import functools
import os
from pathlib import Path

import torch

from crosspath.base.notices import Notice, notice
from crosspath.capture.internals.graph_caches import GraphCaches
from crosspath.capture.internals.machine_files import MachineFiles
from crosspath.capture.internals.patching import Moved
from crosspath.runtime import user_cache


@functools.cache
def guard_kept_graphs() -> None:
    """For the rest of this worker's life, no stale graph comes from a kept cache."""
    if scratch := os.environ.get(user_cache.UNKEPT_VARIABLE):
        try:
            GraphCaches(Path(scratch)).__enter__()
        except Moved:  # with no way to tell a stale graph, none is kept
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch


@functools.cache
def keep_machine_files() -> MachineFiles | None:
    """For the rest of this worker's life."""
    guard_kept_graphs()
    if not (parent := os.environ.get(user_cache.MACHINE_VARIABLE)):
        return None
    try:
        return MachineFiles(user_cache.entry(Path(parent), torch.__version__)).__enter__()
    except Moved:  # they are then built in each compile, as with --cold
        return None


def notices() -> list[Notice]:
    files = keep_machine_files()
    if not (files and files.needed):
        return []
    if files.building_s:
        return [notice("machine-files-built", seconds=files.building_s)]
    return [notice("machine-files-kept")]
