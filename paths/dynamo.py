"""`torch.compile` with any registered backend, as `torch:BACKEND`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from crosspath.base.errors import suggest
from crosspath.base.notices import notice
from crosspath.capture.breaks.recompiles import in_words
from crosspath.capture.breaks.tracing import Tracing
from crosspath.capture.internals.compile_options import CompileOptions
from crosspath.capture.kernels.launches import OpCounter
from crosspath.paths import toolchain
from crosspath.paths.contract import (
    CallFacts,
    Compiled,
    CompilerStage,
    Facts,
    Repro,
    Target,
    Unsupported,
    Workload,
)
from crosspath.paths.eager import TorchCallable

CAPABILITIES = {
    "compiler": "torch",
    "takes_compile_options": True,
    "takes_draws": True,
    "more_variants": "any",
    "ranks": "processes",
}


class Dynamo(TorchCallable):
    """A module under `torch.compile`, with its graphs, breaks and recompiles."""

    def __init__(
        self,
        workload: Workload,
        target: Target,
        options: CompileOptions,
        function: Callable[..., Any],
    ) -> None:
        self.in_force.enter_context(options.applied())
        self.tracing = self.in_force.enter_context(Tracing(count_runs=bool(workload.calls)))
        self._seen = self.tracing.tally()
        super().__init__(workload, target, function)

    @functools.cached_property
    def in_force(self) -> contextlib.ExitStack:
        """Settings and hooks, which a later call may need to compile again."""
        return contextlib.ExitStack()

    def close(self) -> None:
        self.in_force.close()
        torch.compiler.reset()

    def compiles(self) -> int:
        return self.tracing.graphs

    def latest_call(self) -> CallFacts:
        before, now = self._seen, self.tracing.tally()
        self._seen = now
        guards = self.tracing.recompiles[before.recompiles :]
        fell_back = now.graph_runs == before.graph_runs or now.limit_hits > before.limit_hits
        if not guards:
            return CallFacts(None, fell_back)
        return CallFacts(guards[0], fell_back, cause=in_words(guards[0]))

    def facts(self) -> Facts:
        tracing = self.tracing
        breaks = tracing.breaks()
        if not tracing.graphs:
            raise Unsupported(tracing.why_nothing_compiled())
        facts = Facts(graphs=tracing.graphs, breaks=breaks)
        if limit := tracing.limit_notice():
            facts.notices.append(limit)
            facts.took_effect = False
        elif tracing.recompiles and not self.workload.calls:
            guards = "; ".join(dict.fromkeys(tracing.recompiles[:2]))
            facts.notices.append(notice("recompiled", guards=guards))
        return facts


class Backend(Dynamo):
    def cpu_memory(self, bound: Any) -> None:
        """A backend can have an allocator of its own."""

    def facts(self) -> Facts:
        """Some backends hand what they cannot compile back to PyTorch without a word."""
        facts, workload = super().facts(), self.workload
        counts = []
        for function in (self.function, workload.module):
            self.reset()
            inputs = workload.inputs.fresh()
            with OpCounter() as counter:
                workload.step(function, inputs, self.target.mixed_precision())
            counts.append(counter.count)
        self.reset()
        left, in_eager = counts
        facts.details["ops_left_to_torch"] = left
        code = "left-to-torch" if left < in_eager else "all-left-to-torch"
        facts.took_effect &= left < in_eager
        facts.notices.append(notice(code, left=left, eager=in_eager))
        return facts


def prepare(workload: Workload, target: Target) -> Compiled:
    known = torch.compiler.list_backends(exclude_tags=())
    if target.variant not in known:
        raise Unsupported(
            f"torch.compile has no backend {target.variant!r}.{suggest(target.variant, known)} "
            "Install its package, or import that in the model's file"
        )
    target.enter("compile")
    toolchain.guard_kept_graphs()
    options = CompileOptions(target.compile_options)
    if options.inductor and target.variant != "inductor":
        raise Unsupported(
            f"the backend {target.variant} does not read Inductor's settings, so it cannot take "
            f"the compile option {next(iter(options.inductor))}"
        )
    return Backend(workload, target, options, options.compile(workload.module, target.variant))


def dynamo_stage(name: str, backend: Any) -> CompilerStage:
    def prepare(workload: Workload, target: Target) -> Compiled:
        options = CompileOptions(target.compile_options)
        return Dynamo(workload, target, options, options.compile(workload.module, backend))

    def calling(target: Target) -> Repro:
        options = CompileOptions(target.compile_options)
        options.inductor.clear()
        return calling_torch_compile(options, backend)

    return CompilerStage(name, prepare, calling if isinstance(backend, str) else None)


def calling_torch_compile(options: CompileOptions, backend: str | None) -> Repro:
    first, call = options.as_source(backend)
    return Repro([*first, f"return {call}(*inputs)"])


def repro(workload: Workload, target: Target, details: dict[str, Any]) -> Repro:
    return calling_torch_compile(CompileOptions(target.compile_options), target.variant)
