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
from crosspath.capture import launches
from crosspath.capture.drafts import Draft, Findings, Origin
from crosspath.capture.internals import aten_work, autograd, collective_ops
from crosspath.capture.kernels import matching
from crosspath.capture.lockstep import agreed
from crosspath.capture.running_module import RunningModule

_TIMING_S = 0.3
_FEWEST_CALLS, _MOST_CALLS = 3, 20
# Given a frame of a compiler's wrapper and the running module, the kernel that its line calls.
Explainer = Callable[[FrameType, str], Draft | None]


class Watcher(launches.OpCounter):
    def __init__(self, root: nn.Module, explain: Explainer | None = None) -> None:
        super().__init__()
        self._running_module = RunningModule(root)
        self._explain = explain
        self._drafts: list[Draft] | None = None
        self._seconds: list[float] = []
        self._marks_ranges = False
        # For each step of the backward pass, the line and module of its forward op.
        self._forward: dict[int | None, tuple[tuple[str, int] | None, str]] = {}

    def findings(self, call: Callable[[], object], on_gpu: bool) -> Findings:
        drafts: list[Draft] = []
        self._drafts, self._marks_ranges = drafts, on_gpu
        if on_gpu:
            marked = launches.launches_by_range(lambda: self._watch(call))
            found = matching.by_ranges(drafts, marked, launches.typical_call(call))
        else:
            self._watch(call)
            self._drafts = None
            found = Findings(drafts, notes=self._time(drafts, call))
        return found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._drafts is not None and (step := autograd.latest_step()) not in self._forward:
            self._forward[step] = calling_site(), self._running_module()
        return super().__torch_dispatch__(func, types, args, kwargs)

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        def describe(result: Any, module: str) -> Draft:
            kernel = aten_work.kernel_for(op, args, kwargs, result)
            step = autograd.running_step()
            kernel.backward = step is not None
            site, module = self._forward.get(step, (calling_site(), module))
            return Draft(kernel, [Origin(kernel.name, site, module)])

        kind = collective_ops.kind_of(op)
        if kind is None:
            return self.run_kernel(lambda: op(*args, **kwargs), describe)
        result = self.run_kernel(lambda: collective_ops.waited_for(op(*args, **kwargs)), describe)
        if self._drafts is not None:
            self._drafts[-1].exchanges = [(kind, collective_ops.message_bytes(args[0], result))]
        return result

    def run_kernel(self, run: Callable[[], Any], describe: Callable[[Any, str], Draft]) -> Any:
        """`describe` is for what no wrapper's line explains."""
        if self._marks_ranges:
            with torch.profiler.record_function(launches.range_name(len(self._seconds))):
                result = run()
            self._seconds.append(0.0)
        else:
            start = time.perf_counter()
            result = run()
            self._seconds.append(time.perf_counter() - start)
        if self._drafts is not None:
            self._drafts.append(self._draft(result, describe))
        return result

    def _draft(self, result: Any, describe: Callable[[Any, str], Draft]) -> Draft:
        module = self._running_module()
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if self._explain and (draft := self._explain(frame, module)):
                return draft
        draft = describe(result, module)
        draft.kernel.outside_graphs = self._explain is not None
        return draft

    def _watch(self, call: Callable[[], object]) -> list[float]:
        self._seconds = []
        with self:
            call()
        return self._seconds

    def _time(self, drafts: list[Draft], call: Callable[[], object]) -> list[str]:
        calls = repeated(lambda: self._watch(call))
        if any(len(seconds) != len(drafts) for seconds in calls):
            return ["kernels were not timed, because they differ from call to call"]
        for draft, *seconds in zip(drafts, *calls, strict=True):
            draft.kernel.time_ms = 1000 * median(seconds)
        return []


def repeated(call: Callable[[], Any]) -> list[Any]:
    """The results of enough calls to take a median of."""
    end, results = time.perf_counter() + _TIMING_S, list[Any]()
    while len(results) < _FEWEST_CALLS or (
        len(results) < _MOST_CALLS and agreed(time.perf_counter() < end)
    ):
        results.append(call())
    return results


def count_own_ops(findings: Findings, drafts: list[Draft]) -> None:
    """An op that runs by itself is its own kernel."""
    findings.placed += sum(d.kernel.kind != "copy" and d.part_of is None for d in drafts)
