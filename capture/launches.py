"""Counts what one call runs: launches on a GPU, ops on the CPU."""

from collections.abc import Callable
from statistics import median, median_high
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

    def __init__(self, on_op: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.count = 0
        self._on_op = on_op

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
            self._on_op()
        return func(*args, **(kwargs or {}))


def on_gpu(call: Callable[[], object]) -> KernelCount:
    """Kernels, copies and fills that the GPU ran for one call, whichever library launched them."""
    times = _launch_times(call, PROFILED_CALLS)
    if not times:
        raise NotMeasured("the profiler saw no work on the GPU")
    each, uneven = divmod(len(times), PROFILED_CALLS)
    if uneven:  # the calls differ, so each needs a profile of its own
        calls = [_launch_times(call, 1) for _ in range(PROFILED_CALLS)]
    else:
        calls = [times[start : start + each] for start in range(0, len(times), each)]
    return KernelCount(median_high(map(len, calls)), "launches", median(map(sum, calls)))


def _launch_times(call: Callable[[], object], calls: int) -> list[float]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(calls):
            call()
    events = [e for e in profiler.events() or () if e.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    return [event.device_time / 1000 for event in events if not event.is_user_annotation]
