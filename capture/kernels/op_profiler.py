"""Watches calls of a torch callable, and times each thing that they run."""

import sys
import time
import traceback
from collections.abc import Callable, Sequence
from statistics import median
from types import FrameType
from typing import Any

import torch
from torch import nn

from crosspath.capture.internals import aten_cost, collective_ops, names
from crosspath.capture.kernel_builder import KernelBuilder, KernelTrace, SourceOp
from crosspath.capture.kernels import launches, matching
from crosspath.capture.kernels.op_sites import OpSites
from crosspath.capture.live_tensors import LiveTensors
from crosspath.capture.rank_sync import all_ranks
from crosspath.records.kernels import Holder, Kernel

_TIMING_S = 0.3
_FEWEST_CALLS, _MOST_CALLS = 3, 20
# Given a frame of a compiler's wrapper and the running module, the kernel that its line calls.
Explainer = Callable[[FrameType, str], KernelBuilder | None]


class OpProfiler(launches.OpCounter):
    def __init__(self, root: nn.Module, explain: Explainer | None = None) -> None:
        super().__init__()
        self._sites = OpSites(root)
        self._explain = explain
        self._builders: list[KernelBuilder] | None = None
        self._seconds: list[float] = []
        self._marks_ranges = False
        self._live: LiveTensors | None = None
        self._holders: list[Holder] | None = None

    def findings(self, call: Callable[[], object], on_gpu: bool) -> KernelTrace:
        builders: list[KernelBuilder] = []
        self._builders, self._marks_ranges = builders, on_gpu
        self._live = LiveTensors(on_gpu)
        if on_gpu:
            marked = launches.launches_by_range(lambda: self._watch(call))
            found = matching.by_ranges(builders, marked, launches.typical_call(call))
        else:
            self._watch(call)
            self._builders = None
            found = KernelTrace(builders, notes=self._time(builders, call))
        found.holders = self._holders
        return found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._builders is not None:
            self._sites.note()
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self._live and not aten_cost.does_work(func):  # a view, or memory that is yet unwritten
            made = [] if func.is_view else [(result, SourceOp("empty", *self._sites.here()))]
            self._live.ran((args, kwargs), made)
        return result

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        def describe(result: Any) -> KernelBuilder:
            kernel = aten_cost.kernel_for(op, args, kwargs, result)
            kernel.backward = names.running_step() is not None
            return KernelBuilder(kernel, [SourceOp(kernel.name, *self._sites.here())])

        def run() -> Any:
            return collective_ops.waited_for(op(*args, **kwargs)) if kind else op(*args, **kwargs)

        kind = collective_ops.kind_of(op)
        result = self._run_kernel(run, describe)
        if self._builders is not None and kind:
            self._builders[-1].exchanges = [(kind, collective_ops.message_bytes(args[0], result))]
        if self._builders and self._live:
            builder = self._builders[-1]
            # A wrapper takes its buffers without the dispatcher, so an `out` can be new.
            is_in_a_wrapper = self._explain and not builder.kernel.outside_graphs
            origin = next(iter(builder.computes), SourceOp(builder.kernel.name))
            self._live.ran(args if is_in_a_wrapper else (args, kwargs), [(result, origin)])
        return result

    def run_generated(self, name: str, run: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        unexplained = KernelBuilder(Kernel(name=name, kind="generated"))
        result = self._run_kernel(run, lambda _: unexplained)
        if self._builders and self._live:
            writes = self._builders[-1].writes
            read = [value for place, value in enumerate(arguments) if place not in writes]
            written = [(arguments[at], op) for at, op in writes.items() if at < len(arguments)]
            self._live.ran(read, written)
        return result

    def _run_kernel(self, run: Callable[[], Any], describe: Callable[[Any], KernelBuilder]) -> Any:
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

    def _builder(self, result: Any, describe: Callable[[Any], KernelBuilder]) -> KernelBuilder:
        module = self._sites.running_module()
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if self._explain and (builder := self._explain(frame, module)):
                return builder
        builder = describe(result)
        builder.kernel.outside_graphs = self._explain is not None
        return builder

    def _watch(self, call: Callable[[], object]) -> list[float]:
        self._seconds = []
        with self:
            result = call()
        if self._live:
            self._holders, self._live = self._live.holders(), None
        del result  # only now, or it would look like something that the backward pass freed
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
