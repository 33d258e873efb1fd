"""Traces a model to find its graph breaks, and again to try a fix that needs no edit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from crosspath.base.errors import reason_for
from crosspath.capture.breaks.tracing import Tracing
from crosspath.commands.breaks.records import BreakTrace, FindBreaks, ListRemedies, TryRemedies
from crosspath.commands.breaks.worker.remedies import Remedies, applied, without_arguments
from crosspath.commands.breaks.worker.tracer import Tracer, passed, trace_of
from crosspath.models.workload.workload import Inputs
from crosspath.records.breaks import Remedy, SettingTrial, costliest_first, with_cost
from crosspath.records.row import PassResult
from crosspath.worker.builder import BuiltModel
from crosspath.worker.context import WorkerContext

TIMED_CALLS = 3


@dataclass
class FoundBreaks:
    tracer: Tracer
    # Those that the model took, in order. A trial makes the same.
    calls: list[Inputs]
    remedies: Remedies
    # Of the latest trace.
    tracing: Tracing
    in_force: Sequence[Remedy] = ()


def find_breaks(context: WorkerContext, request: FindBreaks) -> PassResult[BreakTrace]:
    tracer = Tracer(context.get(BuiltModel))
    example, missing = tracer.workload.inputs, {}
    calls = [example] * (1 + TIMED_CALLS) + tracer.workload.calls
    first, *later = (inputs.fresh() for inputs in calls)
    tracer.seed()
    with tracer.options.applied(), Tracing(count_ops=True) as tracing:
        compiled = tracer.compile("eager")
        tracer.call(compiled, first)
        trace = trace_of(tracing)
        if not trace.breaks:
            del later[:TIMED_CALLS]
        untimed, costs = tracing.meter.take_costs(), []
        try:
            for inputs in later:
                tracer.call(compiled, inputs)
                costs.append(tracing.meter.take_costs())
        except Exception as error:
            why, calls = f"a later call raised {reason_for(error)}", calls[: 1 + len(costs)]
            if trace.breaks and len(costs) < TIMED_CALLS:
                missing["time_ms"], costs = f"times are missing: {why}", []
            else:
                missing["recompiles"] = f"some recompiles may be missing: {why}"
    hits = tracer.reach(tracing).hits
    trace.breaks = costliest_first(
        replace(
            with_cost(each, [cost[site] for cost in costs[:TIMED_CALLS]]),
            ops_outside_graphs=untimed[site].ops,
            hits=hits[site] or None,
        )
        for each in trace.breaks or ()
        for site in [(tracing.files[each.file], each.line)]
    )
    trace.recompiles = tracing.explained_recompiles()
    trace.at_recompile_limit = tracing.limited_functions()
    context.hold(
        FoundBreaks(tracer, calls, Remedies(tracer, calls[TIMED_CALLS:] or calls), tracing)
    )
    found = passed(tracer, tracing, trace)
    found.missing = missing
    return found


def list_remedies(found: FoundBreaks, request: ListRemedies) -> list[Remedy]:
    return found.remedies.for_breaks(found.tracing, found.in_force)


def try_remedies(found: FoundBreaks, request: TryRemedies) -> SettingTrial:
    tracer, remedies = found.tracer, request.remedies
    first, *later = (without_arguments(tracer.workload, call, remedies) for call in found.calls)
    torch.compiler.reset()
    tracer.seed()
    try:
        with (
            tracer.options.applied(),
            applied(tracer.workload.module, remedies),
            Tracing(count_ops=True) as tracing,
        ):
            compiled = tracer.compile("eager")
            tracer.call(compiled, first)
            trace = trace_of(tracing)
            for inputs in later:
                tracer.call(compiled, inputs)
    except Exception as error:
        return replace(SettingTrial.of(remedies), failure=reason_for(error))
    found.tracing, found.in_force = tracing, remedies
    trace.recompiles = tracing.explained_recompiles()
    trace.at_recompile_limit = tracing.limited_functions()
    return trace.as_trial(remedies)
