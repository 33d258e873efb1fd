"""Whether a model's workers fit in memory together. All of this is estimate."""

from collections.abc import Iterable

from crosspath import machine
from crosspath.measure.plans import Plan
from crosspath.paths.registry import PathInfo
from crosspath.settings import Settings

# Python, torch and one compiler, before any model; and a CUDA context with its libraries.
IDLE_WORKER_BYTES = 800 * 10**6
_IDLE_GPU_BYTES = 10**9


def host_budget(settings: Settings) -> int:
    available = machine.available_memory()
    return min(available, int(settings.memory_gb * 10**9)) if settings.memory_gb else available


def shortage(plan: Plan, paths: Iterable[PathInfo], budget: int) -> str | None:
    """Why these paths cannot be held at once, or None if they can."""
    on_device = [path.weight_copies * plan.data_bytes + plan.working_bytes for path in paths]
    if len(on_device) < 2:
        return None
    on_host = [plan.data_bytes] * len(on_device) if plan.on_gpu else on_device
    needs = [("memory", sum(on_host) + IDLE_WORKER_BYTES * len(on_host), budget)]
    if plan.free_gpu_bytes is not None:
        on_gpu = sum(on_device) + _IDLE_GPU_BYTES * len(on_device)
        needs.append(("GPU memory", on_gpu, plan.free_gpu_bytes))
    for what, needed, free in needs:
        if needed > free:
            return (
                f"the paths ran in turn, so their timings were not interleaved: together they "
                f"need an estimated {needed / 1e9:.1f} GB of {what}, "
                f"and {free / 1e9:.1f} GB is free"
            )
    return None
