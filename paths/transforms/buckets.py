"""Any path, behind the lines that pad its inputs to a few sizes and trim its outputs."""

from collections.abc import Callable
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from crosspath.models.workload.workload import positional_names
from crosspath.paths import standalone
from crosspath.paths.contract import (
    CallFacts,
    Compiled,
    Facts,
    Inputs,
    IOSpec,
    Package,
    Target,
    Workload,
)
from crosspath.paths.eager import TorchCallable
from crosspath.paths.standalone.buckets import bucketed, padded


def prepare_padded(
    prepare: Callable[[Workload, Target], Compiled], workload: Workload, target: Target
) -> Compiled:
    """With no buckets in the target, it is the path itself."""
    compiled = prepare(workload, target)
    return Bucketed(compiled, workload, target) if target.transforms.buckets else compiled


def argument_names(workload: Workload) -> list[str]:
    """Of all that can be given by position."""
    given = list(workload.arguments(Inputs(workload.inputs.args)))
    return given + positional_names(workload.module)[len(given) :]


class Bucketed(TorchCallable):
    """Padding and trimming are part of each call, and so are timed."""

    def __init__(self, inner: Compiled, workload: Workload, target: Target) -> None:
        self._inner = inner
        self.uses_the_modules_data = self._inner.uses_the_modules_data
        self.estimates_gpu_memory = self._inner.estimates_gpu_memory
        self._names = argument_names(workload)
        self._plans = [astuple(each) for each in target.transforms.buckets]
        function = bucketed(self._inner.as_module().forward, self._names, self._plans)
        # The path has its own CUDA graphs, one a bucket.
        around = replace(target, transforms=replace(target.transforms, captured=False))
        super().__init__(workload, around, function)

    def snippet(self) -> str | None:
        if (own := self._inner.snippet()) is None:
            return None
        wrapping = f"plans = {self._plans!r}\nfast = bucketed(fast, {self._names!r}, plans)\n"
        return own + standalone.helper("buckets") + wrapping

    def export(self, folder: Path, io_spec: IOSpec) -> Package:
        return self._inner.export(folder, io_spec)

    def compiles(self) -> int:
        return self._inner.compiles()

    def facts(self) -> Facts:
        return self._inner.facts()

    def latest_call(self) -> CallFacts:
        return self._inner.latest_call()

    def close(self) -> None:
        self._inner.close()

    def cpu_memory(self, bound: Inputs) -> tuple[int, str] | None:
        return self._inner.cpu_memory(self._padded(bound))

    def gpu_memory(self, bound: Inputs) -> tuple[int, str]:
        return self._inner.gpu_memory(self._padded(bound))

    def _padded(self, inputs: Inputs) -> Any:
        args, kwargs, _ = padded(inputs.args, inputs.kwargs, self._names, self._plans)
        return self._inner.bind(Inputs(tuple(args), kwargs))
