"""Watches calls of a torch callable, and times each thing that they run."""

import sys
import time
import traceback
from collections.abc import Callable
from statistics import median
from types import FrameType
from typing import Any

import torch
from torch import nn

from crosspath.base.frames import calling_site
from crosspath.capture.internals import aten_cost, collective_ops, names
from crosspath.capture.kernel_builder import KernelBuilder, KernelTrace, SourceOp
from crosspath.capture.kernels import launches, matching
from crosspath.capture.rank_sync import all_ranks
from crosspath.capture.sites import RunningModule

_TIMING_S = 0.3
_FEWEST_CALLS, _MOST_CALLS = 3, 20
# Given a frame of a compiler's wrapper and the running module, the kernel that its line calls.
Explainer = Callable[[FrameType, str], KernelBuilder | None]


class OpProfiler(launches.OpCounter):
    def __init__(self, root: nn.Module, explain: Explainer | None = None) -> None:
        super().__init__()
        self._running_module = RunningModule(root)
        self._explain = explain
        self._builders: list[KernelBuilder] | None = None
        self._seconds: list[float] = []
        self._marks_ranges = False
        # For each step of the backward pass, the line and module of its forward op.
        self._forward: dict[int | None, tuple[tuple[str, int] | None, str]] = {}

    def findings(self, call: Callable[[], object], on_gpu: bool) -> KernelTrace:
        builders: list[KernelBuilder] = []
        self._builders, self._marks_ranges = builders, on_gpu
        if on_gpu:
            marked = launches.launches_by_range(lambda: self._watch(call))
            found = matching.by_ranges(builders, marked, launches.typical_call(call))
        else:
            self._watch(call)
            self._builders = None
            found = KernelTrace(builders, notes=self._time(builders, call))
        return found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._builders is not None and (step := names.latest_step()) not in self._forward:
            self._forward[step] = calling_site(), self._running_module()
        return super().__torch_dispatch__(func, types, args, kwargs)

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        def describe(result: Any, module: str) -> KernelBuilder:
            kernel = aten_cost.kernel_for(op, args, kwargs, result)
            step = names.running_step()
            kernel.backward = step is not None
            site, module = self._forward.get(step, (calling_site(), module))
            return KernelBuilder(kernel, [SourceOp(kernel.name, site, module)])

        kind = collective_ops.kind_of(op)
        if kind is None:
            return self.run_kernel(lambda: op(*args, **kwargs), describe)
        result = self.run_kernel(lambda: collective_ops.waited_for(op(*args, **kwargs)), describe)
        if self._builders is not None:
            self._builders[-1].exchanges = [(kind, collective_ops.message_bytes(args[0], result))]
        return result

    def run_kernel(
        self, run: Callable[[], Any], describe: Callable[[Any, str], KernelBuilder]
    ) -> Any:
        """`describe` is for what no wrapper's line explains."""
        if self._marks_ranges:
            with torch.profiler.record_function(launches.range_name(len(self._seconds))):
                result = run()
            self._seconds.append(0.0)
        else:
            start = time.perf_counter()
            result = run()
            self._seconds.append(time.perf_counter() - start)
        if self._builders is not None:
            self._builders.append(self._builder(result, describe))
        return result

    def _builder(self, result: Any, describe: Callable[[Any, str], KernelBuilder]) -> KernelBuilder:
        module = self._running_module()
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if self._explain and (builder := self._explain(frame, module)):
                return builder
        builder = describe(result, module)
        builder.kernel.outside_graphs = self._explain is not None
        return builder

    def _watch(self, call: Callable[[], object]) -> list[float]:
        self._seconds = []
        with self:
            call()
        return self._seconds

    def _time(self, builders: list[KernelBuilder], call: Callable[[], object]) -> list[str]:
        calls = repeated(lambda: self._watch(call))
        if any(len(seconds) != len(builders) for seconds in calls):
            return ["kernels were not timed, because they differ from call to call"]
        for builder, *seconds in zip(builders, *calls, strict=True):
            builder.kernel.time_ms = 1000 * median(seconds)
        return []


def repeated(call: Callable[[], Any]) -> list[Any]:
    """The results of enough calls to take a median of."""
    end, results = time.perf_counter() + _TIMING_S, list[Any]()
    while len(results) < _FEWEST_CALLS or (
        len(results) < _MOST_CALLS and all_ranks(time.perf_counter() < end)
    ):
        results.append(call())
    return results


def count_own_ops(findings: KernelTrace, builders: list[KernelBuilder]) -> None:
    """An op that runs by itself is its own kernel."""
    findings.placed += sum(d.kernel.kind != "copy" and d.part_of is None for d in builders)
