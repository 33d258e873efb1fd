"""Counts what one call runs: launches on a GPU, ops on the CPU."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from crosspath.paths.contract import KernelCount, NotMeasured

PROFILED_CALLS = 20
_ALLOCATE_ONLY = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_reinterpret", "sym_")


class OpCounter(TorchDispatchMode):
    """Counts the ATen ops that do work. Views and bare allocations do none."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would run everything in eager while this mode is on

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_view = getattr(func, "is_view", False) or torch.Tag.inplace_view in getattr(
            func, "tags", ()
        )
        is_query = getattr(func, "namespace", "") in ("prim", "profiler")
        if not (is_view or is_query or func.__name__.startswith(_ALLOCATE_ONLY)):
            self.count += 1
        return func(*args, **(kwargs or {}))


def on_gpu(call: Callable[[], object]) -> KernelCount:
    """Kernels, copies and fills that the GPU ran for one call, whichever library launched them."""
    counts, times = [], []
    for _ in range(PROFILED_CALLS):
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            call()
        events = [e for e in profiler.events() or () if e.device_type == DeviceType.CUDA]
        events = [e for e in events if not e.is_user_annotation]
        counts.append(len(events))
        times.append(sum(event.device_time for event in events) / 1000)
    if not any(counts):
        raise NotMeasured("the profiler saw no work on the GPU")
    return KernelCount(statistics.median_high(counts), "launches", statistics.median(times))
