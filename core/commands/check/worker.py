"""Counts what the baseline holds: breaks, compiles, kernels, and whether the model exports."""

from dataclasses import replace

from crosspath.base.errors import reason_for
from crosspath.capture.breaks.tracing import Tracing
from crosspath.commands.breaks.records import BreakTrace
from crosspath.commands.breaks.worker.tracer import Tracer, passed, trace_of
from crosspath.commands.check.records import Gate, GateCounts
from crosspath.records.row import PassResult
from crosspath.verify.side_effects import find_effects
from crosspath.worker.builder import BuiltModel


def gate(built: BuiltModel, request: Gate) -> PassResult[BreakTrace, GateCounts]:
    tracer = Tracer(built)
    counts, recompiles, workload = GateCounts(), [], tracer.workload
    # Some recompiles come from guards that only Inductor adds.
    backend = "inductor" if workload.calls or "kernels" in request.gates else "eager"
    compiled = tracer.compile(backend, request.as_built)
    *calls, example = (inputs.fresh() for inputs in (*workload.calls, workload.inputs))
    with tracer.options.applied():
        with Tracing(request.root, count_ops=True) as tracing:
            for inputs in calls:
                tracer.call(compiled, inputs)
            if workload.calls:
                counts.compiles, counts.guards = tracing.graphs, tracing.recompiles
                recompiles = tracing.explained_recompiles()
            if tracer.case.spec.kind not in ("live", "captured") or not workload.calls:
                tracer.call(compiled, example)
        trace = replace(trace_of(tracing), recompiles=recompiles)
        if "kernels" in request.gates:
            from crosspath.paths.inductor.path import count_kernels

            counted = count_kernels(lambda: tracer.call(compiled, example), tracer.target)
            counts.kernel_count = counted.count
    if "export" in request.gates:
        counts.export_failure = _why_export_fails(tracer)
        counts.exports = counts.export_failure is None
    return passed(tracer, tracing, trace, counts)


def _why_export_fails(tracer: Tracer) -> str | None:
    from crosspath.paths.export.flatten import export

    workload = tracer.workload
    tracer.enter("export")
    try:
        calls = [workload.inputs.fresh()] * 2
        workload.effects = find_effects(workload, calls, tracer.call_in_eager)
        export(workload, workload.inputs, tracer.target, portable=False)
    except Exception as error:
        return reason_for(error)
    return None
