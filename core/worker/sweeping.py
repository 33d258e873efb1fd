"""One row of `shapes`."""

import time

from crosspath.base.errors import reason_for
from crosspath.base.records import Status, Step, Swept
from crosspath.paths.contract import Inputs, Unsupported
from crosspath.runtime.requests.sweeping import Sweep
from crosspath.worker.handlers import handles
from crosspath.worker.judge import worst_error
from crosspath.worker.loaded import LoadedCase

_WORST_FIRST: tuple[Status, ...] = ("wrong", "failed", "unsupported", "unverified")


@handles
def sweep(loaded: LoadedCase, request: Sweep) -> Swept:
    loaded.load(request.plan)
    found = Swept(steps=[Step(label=label) for label in request.plan.model.step_labels])
    start = time.perf_counter()
    loaded.refuse_what_cannot_be_exported(loaded.workload.inputs)
    loaded.compiled = loaded.path_module.prepare(loaded.workload, loaded.target)
    waited, compiles = time.perf_counter() - start, 0
    for index, (step, inputs) in enumerate(zip(found.steps, loaded.workload.calls, strict=True)):
        try:
            waited += _take(loaded, index, step, inputs.fresh())
        except Exception as error:
            if not (index or loaded.compiled.compiles() or loaded.reference().expected(1).raises):
                raise  # it compiles nothing at all, which is the row's failure
            step.status = "unsupported" if isinstance(error, Unsupported) else "failed"
            step.reason = reason_for(error)
            if loaded.reference().expected(index + 1).raises and step.status == "failed":
                step.status, step.reason = "ok", "it raises, as eager does"
                step.raised = True
        step.compiled = loaded.compiled.compiles() > compiles
        step.guard = (step.guard or (None if index else "first call")) if step.compiled else None
        step.stall_s = waited if step.compiled else 0.0
        waited, compiles = 0.0, loaded.compiled.compiles()
    found.notices = loaded.compiled.facts().all_notices()
    found.compiles, found.stall_s = compiles, sum(step.stall_s or 0 for step in found.steps)
    found.status, found.reason = _overall(found.steps)
    if loaded.workload.effects.python_state:
        found.missing["latency_ms"] = "Python state differs on each call, so none can be repeated"
    return found


def _take(loaded: LoadedCase, index: int, step: Step, inputs: Inputs) -> float:
    """Makes one call and judges it. Returns the seconds that the caller waited."""
    loaded.refuse_what_cannot_be_exported(inputs)
    start = time.perf_counter()
    bound = loaded.bound[index] = loaded.compiled.bind(inputs)
    raw = loaded.compiled.call(bound)
    waited = time.perf_counter() - start
    checks = loaded.check_result(raw, index + 1)
    facts = loaded.compiled.latest_call()
    step.status, step.reason = loaded.verdict(checks, inputs, name_call=False)
    step.error, step.guard, step.fell_back = worst_error(checks), facts.guard, facts.fell_back
    step.cause = facts.cause
    if step.status == "wrong" and facts.padding:
        step.status = "unsupported"
        step.reason = f"padding {facts.padding} changes the result"
    elif step.status == "wrong" and facts.baked:
        step.reason = f"export baked in {facts.baked}: the graph has no input for it"
    return waited


def _overall(steps: list[Step]) -> tuple[Status, str | None]:
    for status in _WORST_FIRST:
        if found := [step for step in steps if step.status == status]:
            return (
                status,
                f"{len(found)} of {len(steps)} calls, first {found[0].label}: {found[0].reason}",
            )
    return "ok", None
