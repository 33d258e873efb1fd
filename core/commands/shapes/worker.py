"""One row of `shapes`."""

from crosspath.commands.shapes.records import SendSweep, SweepSteps
from crosspath.records.checks import WORST_FIRST, Step, worst_status
from crosspath.records.row import PassResult, status_of
from crosspath.verify.check_call import check_calls, check_replays
from crosspath.worker.context import WorkerContext
from crosspath.worker.measure import start_runner


def sweep(context: WorkerContext, request: SendSweep) -> PassResult[SweepSteps]:
    runner = start_runner(context, request.artifacts)
    waited, compiles, found = runner.prepare_s, 0, SweepSteps()
    compiled, reference = runner.compiled, runner.model.reference()
    calls = zip(request.artifacts.model.step_labels, check_calls(runner, reference), strict=True)
    for index, (label, call) in enumerate(calls):
        if call.exception and not (index or compiled.compiles() or call.result.raised):
            raise call.exception  # it compiles nothing at all, which is the row's failure
        runner.bound[index] = call.bound
        step = Step(label=label, **vars(call.result))
        step.fell_back, step.stall_s = call.facts.fell_back, 0.0
        if compiled.compiles() > compiles:
            step.compiled, step.stall_s = True, waited + call.seconds
            step.guard = call.facts.guard or (None if index else "first call")
        step.cause = call.facts.cause
        found.steps.append(step)
        waited, compiles = 0.0, compiled.compiles()
    notices = compiled.facts().all_notices()
    found.compiles, found.stall_s = compiles, sum(step.stall_s or 0 for step in found.steps)
    for step, call in zip(found.steps, check_replays(runner, reference), strict=False):
        if WORST_FIRST.index(call.result.status) < WORST_FIRST.index(step.status):
            vars(step).update(vars(call.result))
    status = status_of(worst_status(step.status for step in found.steps))
    if status.status != "ok":
        first, *others = (step for step in found.steps if step.status == status.status)
        count = f"{1 + len(others)} of {len(found.steps)} calls"
        status.reason = f"{count}, first {first.label}: {first.reason}"
    result = PassResult(found, status=status, notices=notices)
    if runner.workload.effects.python_state:
        result.missing["latency_ms"] = "Python state differs on each call, so none can be repeated"
    return result
