"""The kernels of a model that Inductor has compiled, as one call runs them."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn

from crosspath.base.kernel_records import Kernel
from crosspath.capture import launches
from crosspath.capture.drafts import Draft, Findings
from crosspath.capture.internals import inductor_hooks
from crosspath.capture.kernels import matching, triton_binaries
from crosspath.capture.kernels.watching import Watcher, count_own_ops
from crosspath.capture.wrappers import Wrapper


class InductorKernels:
    def __init__(self, root: nn.Module) -> None:
        self._modules = {str(m.__file__): m for m in inductor_hooks.wrapper_modules()}
        # Those that ran, in the order in which they first did.
        self._wrappers: dict[str, Wrapper] = {}
        self._watcher = Watcher(root, self._explain)

    def watched(self, call: Callable[[], object], on_gpu: bool, stages: bool) -> Findings:
        with inductor_hooks.routing_kernel_calls(self._run_generated):
            findings = self._watcher.findings(call, on_gpu)
        count_own_ops(findings, [d for d in findings.drafts if d.kernel.outside_graphs])
        return self._completed(findings, stages)

    def replayed(self, call: Callable[[], object], stages: bool) -> Findings:
        """A CUDA graph runs no Python, so its launches are matched by name and order."""
        drafts = [draft for file in self._modules for draft in self._wrapper(file).all_drafts()]
        symbols = [draft.kernel.name for draft in drafts]
        return self._completed(
            matching.by_names(drafts, symbols, launches.typical_call(call)), stages
        )

    def _wrapper(self, file: str) -> Wrapper:
        if file not in self._wrappers:
            self._wrappers[file] = Wrapper(Path(file).read_text(encoding="utf-8"))
        return self._wrappers[file]

    def _explain(self, frame: FrameType, module: str) -> Draft | None:
        file = frame.f_code.co_filename
        return (
            self._wrapper(file).draft_at(frame.f_lineno, module) if file in self._modules else None
        )

    def _run_generated(self, name: str, run: Callable[[], Any]) -> Any:
        return self._watcher.run_kernel(run, lambda *_: Draft(Kernel(name=name, kind="generated")))

    def _completed(self, findings: Findings, stages: bool) -> Findings:
        for number, wrapper in enumerate(self._wrappers.values(), 1):
            wrapper.add_to(findings, number)
        loaded = {
            source: getattr(self._modules[file], name)
            for file, wrapper in self._wrappers.items()
            for name, source in wrapper.sources.items()
        }
        triton = [d for d in findings.drafts if d.kernel.language == "triton" and d.code]
        with contextlib.closing(triton_binaries.Assemblies(findings, stages)) as assemblies:
            for draft in triton:
                assemblies.add(draft, partial(triton_binaries.as_run, loaded[draft.code["source"]]))
        return findings
