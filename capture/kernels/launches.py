"""What one call runs: launches on a GPU, ops on the CPU."""

from bisect import bisect_left
from collections.abc import Callable
from statistics import median, median_high
from typing import Any, NamedTuple

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, supported_activities

from crosspath.base.errors import NotMeasured
from crosspath.capture.internals.aten_cost import does_work
from crosspath.capture.internals.names import TorchDispatchMode, trace_start_ns
from crosspath.capture.rank_sync import all_ranks
from crosspath.records.kernels import KernelCount

PROFILED_CALLS = 20
_RANGE = "crosspath#"


class Launch(NamedTuple):
    name: str
    milliseconds: float


class OpCounter(TorchDispatchMode):
    """Counts the ATen ops that do work."""

    supports_higher_order_operators = True

    def __init__(self, on_op: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.count = 0
        self._on_op = on_op

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would run everything in eager while this mode is on

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if does_work(func):
            return self.run_op(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        self.count += 1
        self._on_op()
        return op(*args, **kwargs)


def on_gpu(call: Callable[[], object]) -> KernelCount:
    """Kernels, copies and fills that the GPU ran for one call, whichever library launched them."""
    calls = _profiled_calls(call)
    totals = [sum(launch.milliseconds for launch in launches) for launches in calls]
    return KernelCount(median_high(map(len, calls)), "launches", median(totals))


def typical_call(call: Callable[[], object]) -> list[Launch]:
    """The commonest sequence of launches, each with its median time."""
    alike: dict[tuple[str, ...], list[list[Launch]]] = {}
    for launches in _profiled_calls(call):
        alike.setdefault(tuple(launch.name for launch in launches), []).append(launches)
    return [
        Launch(same[0].name, median(launch.milliseconds for launch in same))
        for same in zip(*max(alike.values(), key=len), strict=True)
    ]


def streams(call: Callable[[], object]) -> set[int]:
    return {event.device_resource_id for event in _watch_the_gpu(call, 1)}


def by_the_clock(call: Callable[[], object]) -> list[tuple[int, float]]:
    """When the CPU asked for each launch, as `time.time_ns` counts, and its milliseconds."""
    with profile(activities=supported_activities()) as profiler:
        call()
    asked_at, start_ns = _asked_at(profiler), trace_start_ns(profiler)
    return [
        (start_ns + round(1000 * asked_at.get(event.id, -1)), event.device_time / 1000)
        for event in _gpu_events(profiler)
    ]


def range_name(index: int) -> str:
    return f"{_RANGE}{index}"


def launches_by_range(call: Callable[[], object]) -> list[tuple[str, int | None]]:
    """Each launch of one call, with the index of the named range in which the CPU asked for it."""
    with profile(activities=supported_activities()) as profiler:
        call()
    on_cpu = [e for e in profiler.events() or () if e.device_type == DeviceType.CPU]
    spans = [
        (e.time_range.start, e.time_range.end, int(e.name.removeprefix(_RANGE)))
        for e in on_cpu
        if e.name.startswith(_RANGE)
    ]
    asked_at, range_at = _asked_at(profiler), span_finder(spans)
    return [(e.name, range_at(asked_at.get(e.id, -1))) for e in _gpu_events(profiler)]


def span_finder(spans: list[tuple[float, float, int]]) -> Callable[[float], int | None]:
    """From (start, end, index) triples, the index of the outermost span that holds a moment."""
    outer: list[tuple[float, float, int]] = []
    for start, end, index in sorted(spans, key=lambda span: (span[0], -span[1])):
        if not outer or end > outer[-1][1]:
            outer.append((start, end, index))

    def find(moment: float) -> int | None:
        place = bisect_left(outer, moment, key=lambda span: span[1])
        return outer[place][2] if place < len(outer) and outer[place][0] <= moment else None

    return find


def _profiled_calls(call: Callable[[], object]) -> list[list[Launch]]:
    launches = _launches(call, PROFILED_CALLS)
    each, uneven = divmod(len(launches), PROFILED_CALLS)
    # Further calls hold collectives, so every rank has to make them or none.
    if not all_ranks(bool(launches)):
        raise NotMeasured("the profiler saw no work on the GPU")
    if not all_ranks(not uneven):  # the calls differ, so each needs a profile of its own
        return [_launches(call, 1) for _ in range(PROFILED_CALLS)]
    return [launches[start : start + each] for start in range(0, len(launches), each)]


def _launches(call: Callable[[], object], calls: int) -> list[Launch]:
    return [Launch(event.name, event.device_time / 1000) for event in _watch_the_gpu(call, calls)]


def _watch_the_gpu(call: Callable[[], object], calls: int) -> list[Any]:
    with profile(activities=supported_activities() - {ProfilerActivity.CPU}) as profiler:
        for _ in range(calls):
            call()
    return _gpu_events(profiler)


def _asked_at(profiler: profile) -> dict[int, float]:
    """A call of the driver has the ID of the launch that it asks for."""
    on_cpu = (e for e in profiler.events() or () if e.device_type == DeviceType.CPU)
    return {
        e.id: e.time_range.start for e in on_cpu if e.name.startswith(("cu", "hip", "ur", "ze"))
    }


def _gpu_events(profiler: profile) -> list[Any]:
    events = [e for e in profiler.events() or () if e.device_type != DeviceType.CPU]
    events.sort(key=lambda event: event.time_range.start)
    return [event for event in events if not event.is_user_annotation]
