"""The worker behind one row of `shapes`."""

import time
from typing import Any

from crosspath.measure.bench import Bench
from crosspath.measure.judge import worst_error
from crosspath.measure.plans import Plan
from crosspath.paths.contract import Inputs, Unsupported
from crosspath.records import ShapesResult, Status, Step
from crosspath.workers.messages import reason_for

_WORST_FIRST: tuple[Status, ...] = ("wrong", "failed", "unsupported", "unverified")


class SweepTrial(Bench):
    def verify(self, plan: Plan, row: ShapesResult) -> ShapesResult:
        self.load(plan)
        self._bound: dict[int, Any] = {}
        start = time.perf_counter()
        self.compiled = self.path_module.prepare(self.workload, self.target)
        waited, compiles = time.perf_counter() - start, 0
        for index, (step, inputs) in enumerate(zip(row.steps, self.workload.calls, strict=True)):
            try:
                waited += self._take(index, step, inputs.fresh())
            except Exception as error:
                if not index and not self.compiled.compiles():
                    raise  # it compiles nothing at all, which is the row's failure
                step.status = "unsupported" if isinstance(error, Unsupported) else "failed"
                step.reason = reason_for(error)
            step.compiled = self.compiled.compiles() > compiles
            step.guard = (
                (step.guard or (None if index else "first call")) if step.compiled else None
            )
            step.stall_s = waited if step.compiled else 0.0
            waited, compiles = 0.0, self.compiled.compiles()
        facts = self.compiled.facts()
        row.notes += facts.notes
        row.warnings += facts.warnings
        row.compiles, row.stall_s = compiles, sum(step.stall_s or 0 for step in row.steps)
        row.status, row.reason = _overall(row.steps)
        if self.workload.effects.python_state:
            row.missing["latency_ms"] = "Python state differs on each call, so none can be repeated"
        return row

    def warm_up(self, index: int) -> None:
        self.settle_on_cores()
        for _ in range(3):
            self.time_round(0, index)

    def time_round(self, seconds: float, index: int) -> list[float]:
        return self.time_calls(self.workload.calls[index], self._bound[index], seconds)

    def _take(self, index: int, step: Step, inputs: Inputs) -> float:
        """Makes one call and judges it. Returns the seconds that the caller waited."""
        start = time.perf_counter()
        bound = self._bound[index] = self.compiled.bind(inputs)
        raw = self.compiled.call(bound)
        waited = time.perf_counter() - start
        checks = self.check(self.compiled.read(raw), index + 1)
        facts = self.compiled.latest_call()
        step.status, step.reason = self.verdict(checks, name_call=False)
        step.error, step.guard, step.fell_back = worst_error(checks), facts.guard, facts.fell_back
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
