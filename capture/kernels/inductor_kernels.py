"""Inductor's kernels: as one call runs them, or from an AOTInductor package's schedule."""

import contextlib
import re
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType

from torch import nn

from crosspath.base.errors import NotMeasured
from crosspath.capture.inductor_wrapper import Wrapper
from crosspath.capture.internals import inductor_hooks
from crosspath.capture.internals.aot import Recording
from crosspath.capture.kernel_builder import KernelBuilder, KernelTrace
from crosspath.capture.kernels import launches, matching, triton_binaries
from crosspath.capture.kernels.op_profiler import OpProfiler, count_own_ops

# A Triton kernel is defined by a call that holds its source as a string.
_QUOTED = re.compile(r"'''(.*)'''", re.DOTALL)
_UNSTABLE = re.compile(r"^\s*(#|//) kernel path:.*\n?|/\S+/inductor/", re.MULTILINE)


class InductorKernels:
    def __init__(self, root: nn.Module) -> None:
        self._modules = {str(m.__file__): m for m in inductor_hooks.wrapper_modules()}
        # Those that ran, in the order in which they first did.
        self._wrappers: dict[str, Wrapper] = {}
        self._watcher = OpProfiler(root, self._explain)

    def watched(self, call: Callable[[], object], on_gpu: bool, stages: bool) -> KernelTrace:
        with inductor_hooks.routing_kernel_calls(self._watcher.run_generated):
            findings = self._watcher.findings(call, on_gpu)
        count_own_ops(findings, [d for d in findings.builders if d.kernel.outside_graphs])
        return self._completed(findings, stages)

    def replayed(self, call: Callable[[], object], stages: bool) -> KernelTrace:
        """A CUDA graph runs no Python, so its launches are matched by name and order."""
        builders = [
            builder for file in self._modules for builder in self._wrapper(file).all_builders()
        ]
        symbols = [builder.kernel.name for builder in builders]
        return self._completed(
            matching.by_names(builders, symbols, launches.typical_call(call)), stages
        )

    def _wrapper(self, file: str) -> Wrapper:
        if file not in self._wrappers:
            self._wrappers[file] = Wrapper(Path(file).read_text(encoding="utf-8"))
        return self._wrappers[file]

    def _explain(self, frame: FrameType, module: str) -> KernelBuilder | None:
        file = frame.f_code.co_filename
        return (
            self._wrapper(file).builder_at(frame.f_lineno, module)
            if file in self._modules
            else None
        )

    def _completed(self, findings: KernelTrace, stages: bool) -> KernelTrace:
        for number, wrapper in enumerate(self._wrappers.values(), 1):
            wrapper.add_to(findings, number)
        for builder in findings.builders:
            if not stages:
                builder.kernel.arguments = builder.kernel.digest = None
        loaded = {
            source: getattr(self._modules[file], name)
            for file, wrapper in self._wrappers.items()
            for name, source in wrapper.sources.items()
        }
        triton = [d for d in findings.builders if d.kernel.language == "triton" and d.code]
        with contextlib.closing(triton_binaries.Assemblies(findings, stages)) as assemblies:
            for builder in triton:
                assemblies.add(
                    builder, partial(triton_binaries.as_run, loaded[builder.code["source"]])
                )
        return findings


def planned_kernels(recording: Recording) -> list[KernelBuilder]:
    notes = recording.notes
    if notes is None or notes.failure:
        why = notes.failure if notes else "it was compiled in another process"
        raise NotMeasured(f"Inductor's schedule could not be read: {why}")
    builders = [builder.copy() for builder in notes.builders]
    for builder in builders:
        if body := recording.definitions.get(builder.kernel.name):
            quoted = _QUOTED.search(body)
            builder.code = {"source": textwrap.dedent(quoted[1] if quoted else body).strip() + "\n"}
    return builders


def aot_trace(recording: Recording, call: Callable[[], object], on_gpu: bool) -> KernelTrace:
    builders, notes = planned_kernels(recording), recording.notes
    assert notes
    if on_gpu:
        symbols = [builder.kernel.name for builder in builders]
        found = matching.by_names(builders, symbols, launches.typical_call(call))
    else:
        found = KernelTrace(
            builders, notes=["kernels are not timed: the package calls them from C++"]
        )
    found.placed, found.unplaced, found.folded = notes.placed, notes.unplaced, notes.folded
    found.not_fused = [(builders[one], builders[other], why) for one, other, why in notes.not_fused]
    found.files = {"wrapper-1.cpp": _UNSTABLE.sub("", recording.wrapper), "graph-1.fx": notes.graph}
    return found
