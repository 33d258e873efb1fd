"""Whether a model's workers fit in memory together. All of this is estimate."""

from collections.abc import Sequence
from typing import Any

from crosspath.base.notices import Notice, notice
from crosspath.engine.jobs import Job
from crosspath.engine.options import Settings
from crosspath.runtime import machine

# Python, torch and one compiler, before any model; and a CUDA context with its libraries.
IDLE_WORKER_BYTES = 800 * 10**6
_IDLE_GPU_BYTES = 10**9


def host_budget(settings: Settings) -> int:
    available = machine.available_memory()
    return min(available, int(settings.memory * 10**9)) if settings.memory else available


def exceeds_memory(jobs: Sequence[Job[Any]], budget: int) -> Notice | None:
    """Why these jobs cannot be held at once, or None if they can."""
    if len(jobs) < 2:
        return None
    artifacts, case = jobs[0].artifacts, jobs[0].case
    # On the CPU, each further rank is a process that loads the whole model.
    ranks = 0 if case.on_gpu else (case.ranks - 1) * (IDLE_WORKER_BYTES + artifacts.data_bytes)
    on_device = [
        j.case.path.weight_copies * artifacts.data_bytes + artifacts.working_bytes + ranks
        for j in jobs
    ]
    on_host = [artifacts.data_bytes] * len(on_device) if case.on_gpu else on_device
    needs = [("memory", sum(on_host) + IDLE_WORKER_BYTES * len(on_host), budget)]
    if artifacts.free_gpu_bytes is not None:
        on_gpu = sum(on_device) + _IDLE_GPU_BYTES * len(on_device)
        needs.append(("GPU memory", on_gpu, artifacts.free_gpu_bytes))
    for what, needed, free in needs:
        if needed > free:
            return notice("in-turn", needed_gb=needed / 1e9, memory=what, free_gb=free / 1e9)
    return None
