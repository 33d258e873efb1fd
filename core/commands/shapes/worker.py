"""One row of `shapes`."""

from crosspath.commands.shapes.records import SendSweep, Swept
from crosspath.records.checks import WORST_FIRST, Step, worst_status
from crosspath.verify.check_call import check_calls, check_replays
from crosspath.worker.runner import LoadedCase


def sweep(loaded: LoadedCase, request: SendSweep) -> Swept:
    loaded.load(request.artifacts)
    waited, compiles, found = loaded.prepare(), 0, Swept()
    compiled, reference = loaded.compiled, loaded.reference()
    calls = zip(request.artifacts.model.step_labels, check_calls(loaded, reference), strict=True)
    for index, (label, call) in enumerate(calls):
        if call.exception and not (index or compiled.compiles() or call.result.raised):
            raise call.exception  # it compiles nothing at all, which is the row's failure
        loaded.bound[index] = call.bound
        step = Step(label=label, **vars(call.result))
        step.fell_back, step.stall_s = call.facts.fell_back, 0.0
        if compiled.compiles() > compiles:
            step.compiled, step.stall_s = True, waited + call.seconds
            step.guard = call.facts.guard or (None if index else "first call")
        step.cause = call.facts.cause
        found.steps.append(step)
        waited, compiles = 0.0, compiled.compiles()
    found.notices = compiled.facts().all_notices()
    found.compiles, found.stall_s = compiles, sum(step.stall_s or 0 for step in found.steps)
    for step, call in zip(found.steps, check_replays(loaded, reference), strict=False):
        if WORST_FIRST.index(call.result.status) < WORST_FIRST.index(step.status):
            vars(step).update(vars(call.result))
    found.status, found.reason = worst_status(step.status for step in found.steps), None
    if found.status != "ok":
        first, *others = (step for step in found.steps if step.status == found.status)
        count = f"{1 + len(others)} of {len(found.steps)} calls"
        found.reason = f"{count}, first {first.label}: {first.reason}"
    if loaded.workload.effects.python_state:
        found.missing["latency_ms"] = "Python state differs on each call, so none can be repeated"
    return found
