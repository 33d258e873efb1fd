"""Traces a model, finds its graph breaks, and tries the fixes that need no edit."""

import sys
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import nn

from crosspath.base.errors import reason_for
from crosspath.base.notices import Notice, notice
from crosspath.capture.breaks.tracing import Tracing
from crosspath.capture.internals.compile_options import CompileOptions, dynamo_set_by
from crosspath.commands.breaks.records import BreakTrace, FindBreaks, TrySettings, TrySubmodules
from crosspath.models.workload.workload import Inputs
from crosspath.paths.transforms.submodules import largest_submodules
from crosspath.records.breaks import SettingTrial, costliest_first, with_cost
from crosspath.records.row import PassResult, status_of
from crosspath.worker.builder import BuiltModel
from crosspath.worker.context import WorkerContext

TIMED_CALLS = 3


class Tracer:
    def __init__(self, built: BuiltModel) -> None:
        self.case, self.enter, self.workload = built.case, built.enter, built.workload
        self.target = built.target_on(built.case.device)
        self.options = CompileOptions(built.case.compile_options)
        self.notices: list[Notice] = []

    def compile(self, backend: str) -> Callable[..., Any]:
        self.enter("compile")
        if backend == "inductor":
            from crosspath.paths.toolchain import keep_precompiled_headers

            keep_precompiled_headers()
        elif self.options.inductor:
            self.notices.append(notice("inductor-options-unused"))
        return self.options.compile(self.workload.module, backend)

    def call(self, function: Callable[..., Any], inputs: Inputs) -> None:
        self.workload.step(function, inputs, self.target.mixed_precision())


@dataclass(frozen=True)
class FoundBreaks:
    tracer: Tracer
    # As FILE:LINE.
    places: list[str]
    # Those whose calls reach a break.
    modules: set[nn.Module]


def find_breaks(context: WorkerContext, request: FindBreaks) -> PassResult[BreakTrace]:
    tracer = Tracer(context.get(BuiltModel))
    example = tracer.workload.inputs
    first, *later = (example.fresh() for _ in range(1 + TIMED_CALLS))
    with tracer.options.applied(), Tracing(count_ops=True) as tracing:
        compiled = tracer.compile("eager")
        tracer.call(compiled, first)
        found = trace_of(tracing)
        (trace,) = found.records
        later = later if trace.breaks else []
        untimed, costs = tracing.meter.take_costs(), []
        try:
            for inputs in later:
                tracer.call(compiled, inputs)
                costs.append(tracing.meter.take_costs())
        except Exception as error:
            found.missing["time_ms"] = f"times are missing: a later call raised {reason_for(error)}"
            costs = []
    sites = {(tracing.files[each.file], each.line): each for each in trace.breaks or ()}
    reached = {*sites, *tracing.origins()}
    hits, modules = _count_hits(tracer, reached) if sites else (Counter(), set())
    trace.breaks = costliest_first(
        replace(
            with_cost(each, [cost[site] for cost in costs]),
            ops_outside_graphs=untimed[site].ops,
            hits=hits[site] or None,
        )
        for site, each in sites.items()
    )
    places = [f"{each.file}:{each.line}" for each in trace.breaks]
    context.hold(FoundBreaks(tracer, places, modules))
    found.notices[:0] = tracer.notices
    return found


def try_settings(before: FoundBreaks, request: TrySettings) -> SettingTrial:
    tracer = before.tracer
    trial = SettingTrial(list(request.settings), [], None)
    return _retrace(before, trial, lambda: tracer.options.compile(tracer.workload.module, "eager"))


def try_submodules(before: FoundBreaks, request: TrySubmodules) -> SettingTrial | None:
    tracer = before.tracer
    model = tracer.workload.module

    def is_unbroken(_: str, child: nn.Module) -> bool:
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        has_weights = next(child.parameters(), None) is not None
        return has_weights and not is_container and before.modules.isdisjoint(child.modules())

    whole = dict(largest_submodules(model, is_unbroken)) if model in before.modules else {}

    def compile_them() -> nn.Module:
        for module in whole.values():
            module.compile(backend="eager", **tracer.options.keywords)
        return model

    trial = SettingTrial([], [], None, submodules=list(whole))
    return _retrace(before, trial, compile_them) if whole else None


def _retrace(
    before: FoundBreaks, trial: SettingTrial, compiled: Callable[[], Callable[..., Any]]
) -> SettingTrial:
    tracer = before.tracer
    inputs = tracer.workload.inputs.fresh()
    torch.compiler.reset()
    try:
        with (
            tracer.options.applied(),
            dynamo_set_by(trial.settings),
            Tracing(count_ops=True) as tracing,
        ):
            tracer.call(compiled(), inputs)
    except Exception as error:
        return replace(trial, failure=reason_for(error))
    (found,) = trace_of(tracing).records
    left = [f"{each.file}:{each.line}" for each in found.breaks or ()]
    return replace(
        trial,
        removed=[place for place in before.places if place not in left],
        breaks_left=left,
        graphs=found.graphs,
        uncompiled_share=found.uncompiled_share,
    )


def _count_hits(
    tracer: Tracer, sites: set[tuple[str, int]]
) -> tuple[Counter[tuple[str, int]], set[nn.Module]]:
    """How often one eager call reaches each line, and through which modules.

    Dynamo's own count follows its cache instead.
    """
    files = {file for file, _ in sites}
    # A statement over several lines comes back to a line, each time at another instruction.
    arrivals = Counter[tuple[str, int, int]]()
    modules = set[nn.Module]()

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and (site := (frame.f_code.co_filename, frame.f_lineno)) in sites:
            arrivals[*site, frame.f_lasti] += 1
            callers = (caller.f_locals.get("self") for caller, _ in traceback.walk_stack(frame))
            modules.update(each for each in callers if isinstance(each, nn.Module))
        return trace if frame.f_code.co_filename in files else None

    sys.settrace(trace)
    try:
        tracer.call(tracer.workload.module, tracer.workload.inputs.fresh())
    except Exception:
        arrivals.clear()  # a model with state may refuse a second call
    finally:
        sys.settrace(None)
    hits = Counter[tuple[str, int]]()
    for (file, line, _), count in arrivals.items():
        hits[file, line] = max(hits[file, line], count)
    return hits, modules


def trace_of(tracing: Tracing) -> PassResult[BreakTrace]:
    outside, ops = tracing.op_counts()
    trace = BreakTrace(
        graphs=tracing.graphs,
        breaks=tracing.breaks(),
        ops=ops,
        ops_outside_graphs=outside,
        uncompiled_share=outside / ops if ops else 0.0,
        uncompiled=tracing.uncompiled(),
        at_recompile_limit=tracing.limited_functions(),
    )
    found = PassResult(trace, status=status_of("ok"))
    if limit := tracing.limit_notice():
        found.notices.append(limit)
    if not trace.graphs:
        found.notices.append(notice("nothing-compiled"))
    return found
