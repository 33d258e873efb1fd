"""What `--allow-error` asks of eager: how far off a precision is, where, and a plan."""

import contextlib
import threading
from dataclasses import dataclass, field, replace

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.commands.tune.records import PlanPrecision, PrecisionPlan, TuneResult
from crosspath.engine import passes
from crosspath.engine.jobs import Job, fill, note
from crosspath.engine.prepare import building_limit
from crosspath.engine.rounding import AS_FAR_OFF, error_entry, largest_error, rerun
from crosspath.records.case import ModelTransforms
from crosspath.records.measurements import Blame
from crosspath.records.row import PassResult
from crosspath.runtime.protocol import Failure

# A result that is this far off has little left of the right one, at any precision.
_NO_ROUNDING = 0.5
# A plan is found in eager, and other paths round otherwise.
_AIM = 0.8


@dataclass
class LowerPrecisions:
    """Eager is asked each thing once, for all paths."""

    allowed_error: float
    _errors: dict[ModelTransforms, float | None] = field(default_factory=dict)
    _entries: dict[ModelTransforms, PassResult[Blame]] = field(default_factory=dict)
    _plans: dict[ModelTransforms, PrecisionPlan | Failure] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def hold_to_allowed_error(self, job: Job[TuneResult]) -> None:
        """The judge adds eager's own error to what it allows, and --allow-error does not."""
        row, error, allowed = job.row, largest_error(job.row), self.allowed_error
        with self._lock:
            is_rounding = error > allowed and (
                row.status == "ok" or (row.status == "wrong" and self._explains(job, error))
            )
            if is_rounding:
                row.status = "imprecise"
                row.reason = f"its error is {error:.1e}, and --allow-error is {allowed:g}"
            precision = _precision_of(job)
            is_half = precision.precision in ("float16", "bfloat16") and not precision.kept
            if is_half and row.status in ("wrong", "imprecise") and not self._suits_eager(job):
                if precision not in self._entries:
                    self._entries[precision] = error_entry(job.in_eager(transforms=precision))
                fill(row, self._entries[precision])

    def give_plan(self, job: Job[TuneResult], seconds: float) -> None:
        """Raises Failure if there is none."""
        precision = _precision_of(job)
        with self._lock:
            if precision not in self._plans:
                self._plans[precision] = self._search(job, precision, seconds)
        if isinstance(plan := self._plans[precision], Failure):
            raise plan
        if not plan.kept:
            why = f"there is no plan to make: eager needs nothing wider than {precision.precision}"
            raise Failure("unsupported", "build", why)
        job.case = replace(job.case, transforms=replace(job.case.transforms, kept=plan.kept))
        job.row.candidate.kept_in_float32 = list(plan.kept)
        job.row.candidate.float32_share = plan.float32_share
        if not plan.is_smallest:
            note(job.row, notice("plan-cut-short"))

    def _search(
        self, job: Job[TuneResult], precision: ModelTransforms, seconds: float
    ) -> PrecisionPlan | Failure:
        job.show("looking for what to keep in float32")
        try:
            with job.in_eager(tolerance=_AIM * self.allowed_error) as eager:
                request = PlanPrecision(job.artifacts, precision, seconds)
                return eager.ask(request, seconds + building_limit(eager))
        except Failure as failure:
            return failure

    def _explains(self, job: Job[TuneResult], error: float) -> bool:
        """Whether eager is as far off at that precision."""
        row = job.row
        errors = [check.rms_error for check in row.correctness.outputs if check.status == "wrong"]
        errors += [step.error for step in row.calls.steps if step.status == "wrong"]
        if error > _NO_ROUNDING or None in errors:  # a NaN, or another shape
            return False
        if not job.case.transforms.precision or job.case.path.is_eager:  # eager has no such twin
            return True
        return error <= AS_FAR_OFF * (self._error_of_eager(job) or 0)

    def _suits_eager(self, job: Job[TuneResult]) -> bool:
        """If so, the path's error is its own, and eager cannot say where it enters."""
        error = None if job.case.path.is_eager else self._error_of_eager(job)
        return error is not None and error <= self.allowed_error

    def _error_of_eager(self, job: Job[TuneResult]) -> float | None:
        """None if it has none to give, as with a NaN."""
        if (precision := _precision_of(job)) not in self._errors:
            self._errors[precision], eager = None, job.in_eager(transforms=precision)
            with contextlib.suppress(Failure, CrosspathError):
                error = rerun(eager, passes.verify_on_all_calls)[""].error
                if eager.row.status == "ok" or (error or 0) > self.allowed_error:
                    self._errors[precision] = error
        return self._errors[precision]


def _precision_of(job: Job[TuneResult]) -> ModelTransforms:
    own = job.case.transforms
    return ModelTransforms(own.precision, own.autocast, own.kept)
