"""Compiles and calls a model for `breaks` and `check`, and reads what Dynamo did."""

import contextlib
import random
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy
import torch
from torch import nn

from crosspath.base.frames import short_path
from crosspath.base.notices import Notice, notice
from crosspath.capture.breaks.tracing import Tracing
from crosspath.capture.internals.compile_options import CompileOptions
from crosspath.capture.internals.dynamo_hooks import Place
from crosspath.capture.internals.module_calls import compiled_parts
from crosspath.capture.sites import site_at
from crosspath.commands.breaks.records import BreakTrace
from crosspath.models.workload.workload import Inputs
from crosspath.records.row import PassResult, status_of
from crosspath.verify.provenance import noting_autocast
from crosspath.worker.builder import BuiltModel


@dataclass
class Reached:
    """How one eager call gets to the lines that break. Dynamo's own count follows its cache."""

    hits: Counter[Place] = field(default_factory=Counter)
    # The modules on the way, by the file and function that ran for them.
    modules: dict[tuple[str, str], set[nn.Module]] = field(default_factory=lambda: defaultdict(set))


class Tracer:
    def __init__(self, built: BuiltModel) -> None:
        self.case, self.enter, self.workload = built.case, built.enter, built.workload
        self.target = built.target_on(built.case.device)
        self.options = CompileOptions(built.case.compile_options)
        self.notices: list[Notice] = []
        self._forced_backend: str | None = None

    def compile(self, backend: str, as_built: bool = True) -> Callable[..., Any]:
        """A model that has compiled parts of itself has chosen what is to be compiled."""
        self.enter("compile")
        if backend == "inductor":
            from crosspath.paths.toolchain import keep_precompiled_headers

            keep_precompiled_headers()
        elif self.options.inductor:
            self.notices.append(notice("inductor-options-unused"))
        parts = compiled_parts(self.workload.module) if as_built else []
        self._forced_backend = backend if parts and backend != "inductor" else None
        if not parts:
            return self.options.compile(self.workload.module, backend)
        self.notices.append(notice("compiled-parts", parts=parts))
        return self.workload.module

    def seed(self) -> None:
        """So that traces which are compared draw alike: a draw can decide which layers run."""
        torch.manual_seed(self.case.seed)
        numpy.random.seed(self.case.seed % 2**32)
        random.seed(self.case.seed)

    def call(self, function: Callable[..., Any], inputs: Inputs) -> None:
        with contextlib.ExitStack() as stance:
            if backend := self._forced_backend:
                stance.enter_context(torch.compiler.set_stance(force_backend=backend))
            self.workload.step(function, inputs, self.target.mixed_precision())

    def call_in_eager(self, inputs: Inputs) -> Any:
        with torch.compiler.set_stance("force_eager"):
            return self.workload.step(self.workload.module, inputs, self.target.mixed_precision())

    def own_autocast(self) -> str | None:
        """The half type to which the model's own code autocasts."""
        if self.case.autocast:
            return None
        # A model with state may refuse another call.
        with noting_autocast(self.target.device) as found, contextlib.suppress(Exception):
            self.call_in_eager(self.workload.inputs.fresh())
        return next(iter(found), None)

    def reach(self, tracing: Tracing) -> Reached:
        sites = {(tracing.files[each.file], each.line) for each in tracing.breaks()}
        sites |= tracing.origins()
        files, reached = {file for file, _ in sites}, Reached()
        # A statement over several lines comes back to a line, each time at another instruction.
        arrivals = Counter[tuple[str, int, int]]()
        stacks = set[tuple[str, int, nn.Module]]()

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            if event == "line" and (site := (frame.f_code.co_filename, frame.f_lineno)) in sites:
                arrivals[*site, frame.f_lasti] += 1
                for caller, line in traceback.walk_stack(frame):
                    if isinstance(module := caller.f_locals.get("self"), nn.Module):
                        stacks.add((caller.f_code.co_filename, line, module))
            return trace if frame.f_code.co_filename in files else None

        if not sites:
            return reached
        sys.settrace(trace)
        try:
            self.call_in_eager(self.workload.inputs.fresh())
        except Exception:
            arrivals.clear()  # a model with state may refuse a second call
        finally:
            sys.settrace(None)
        for (file, line, _), count in arrivals.items():
            reached.hits[file, line] = max(reached.hits[file, line], count)
        for file, line, module in stacks:
            reached.modules[short_path(file), site_at(file, line, "").function].add(module)
        return reached


def trace_of(tracing: Tracing) -> BreakTrace:
    outside, ops = tracing.op_counts()
    return BreakTrace(
        graphs=tracing.graphs,
        breaks=tracing.breaks(),
        ops=ops,
        ops_outside_graphs=outside,
        uncompiled_share=outside / ops if ops else 0.0,
        uncompiled=tracing.uncompiled(),
        at_recompile_limit=tracing.limited_functions(),
    )


def passed(tracer: Tracer, tracing: Tracing, *records: Any) -> PassResult[*tuple[Any, ...]]:
    found = PassResult(*records, status=status_of("ok"), notices=tracer.notices)
    if dtype := tracer.own_autocast():
        found.notices.append(notice("autocasts", dtype=dtype))
    if limit := tracing.limit_notice():
        found.notices.append(limit)
    if not tracing.graphs:
        found.notices.append(notice("nothing-compiled"))
    return found
