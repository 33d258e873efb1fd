"""Tells rounding from a fault, by running a wrong row again with one thing changed."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from crosspath.base.errors import CrosspathError
from crosspath.engine.jobs import Job, fill
from crosspath.engine.path_registry import known_paths
from crosspath.engine.prepare import building_limit
from crosspath.engine.schedule import Comparison
from crosspath.engine.trials import try_each
from crosspath.records.artifacts import TrialInput
from crosspath.records.checks import RAN, CallResult
from crosspath.records.measurements import Blame
from crosspath.records.path_info import EAGER
from crosspath.records.row import PassResult
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests import FindErrorEntry, Upcast

# The pass that compiled the job, and gave its row a status.
FirstPass = Callable[[Job[Any]], None]
# By a trial's name. The row's own calls are under the empty one.
Results = dict[str, CallResult]

_WIDER = {"float16": "float32", "bfloat16": "float32", "tf32": "float32", "float32": "float64"}
# Two errors from one cause differ by luck, and by the order of the additions.
AS_FAR_OFF = 4
_SLIGHT = 1e-3
# Eager is far off past this. Some models clamp what overflows in float16, which leaves no NaN.
_FAR_OFF, _FAR_OFF_IN_FLOAT16 = 0.1, 0.02


def explain_rounding(comparison: Comparison[Any], first: FirstPass) -> None:
    for job in comparison.jobs:
        tell_rounding_from_faults(job, first)


def locate_eagers_error(comparison: Comparison[Any]) -> None:
    """Where the model itself overflows or is far off at this precision, no path is to blame."""

    def shows_it(job: Job[Any]) -> bool:
        overflows = job.row.status == "wrong" and job.row.notice("eager-overflows")
        limit = _FAR_OFF_IN_FLOAT16 if job.row.dtype == "float16" else _FAR_OFF
        is_far_off = job.is_plain_eager and largest_error(job.row) > limit
        return bool(overflows or is_far_off) and job.case.ranks == 1 and not job.case.quantize

    if jobs := [job for job in comparison.jobs if shows_it(job)]:
        found = error_entry(jobs[0].in_eager())
        for job in jobs:
            fill(job.row, found)


def error_entry(eager: Job[Any]) -> PassResult[Blame]:
    try:
        with eager:
            return eager.ask(FindErrorEntry(eager.artifacts), building_limit(eager))
    except (Failure, CrosspathError) as error:
        return PassResult(Blame(), missing={"location": f"looking for its line stopped: {error}"})


def tell_rounding_from_faults(job: Job[Any], first: FirstPass) -> None:
    """Makes `imprecise` of what is `wrong` only because the arithmetic has too few bits."""
    if job.case.transforms.kernel_files:  # they fit no other precision
        return
    row, suspects = job.row, _suspects(job.row)
    wider = _WIDER.get(job.artifacts.model.dtype) if suspects else None
    if not wider or row.quantize or job.case.transforms.precision:
        return
    trials = [each for each in getattr(job.artifacts.trials, "inputs", ()) if each.name in suspects]
    job.show(f"trying it in {wider}")
    try:
        results = _at_precision(job, wider, first, trials)
        explanations = {
            name: f"the same path is right in {wider}, with an error of {result.error or 0:.1e}"
            for name, result in results.items()
            if result.status == "ok"
        }
    except (Failure, CrosspathError) as error:
        row.missing[f"{wider}_error"] = f"it could not be run in {wider}: {error}"
        explanations, ordinary = _by_plain_sums(job, first, trials), {}
    else:
        slight = [each for each in trials if each.name in explanations and _is_slight(job, each)]
        ordinary = _by_plain_sums(job, first, slight) if slight else {}
    for name in suspects.keys() & explanations:
        for wrong in suspects[name]:
            wrong.status, wrong.reason = "imprecise", f"{wrong.reason}; {explanations[name]}"
            if name and name in ordinary:
                wrong.status, wrong.reason = "ok", f"{wrong.reason}, and {ordinary[name]}"
    job.show(row.status, done=True)


def _is_slight(job: Job[Any], each: TrialInput) -> bool:
    """Inputs of our own making, such as ties, are the worst case for a long sum."""
    error = next(trial.error for trial in job.row.trials if trial.name == each.name)
    return each.is_made_up and error <= _SLIGHT


def rerun(spare: Job[Any], first: FirstPass, trials: Sequence[TrialInput] = ()) -> Results:
    """Raises Failure unless every call gave a result."""
    row = spare.row
    with spare:
        first(spare)
        if row.status not in RAN:
            raise Failure(row.status, "run", row.reason)
        own = CallResult(status=row.status, error=largest_error(row))
        try_each(spare, trials)
        return {"": own} | {trial.name: trial for trial in row.trials}


def largest_error(row: Any) -> float:
    parts = [row, *getattr(row, "steps", ())]
    return max(getattr(part, "error", None) or 0.0 for part in parts)


def _suspects(row: Any) -> dict[str, list[Any]]:
    """For each rerun that is worth making, what it would clear."""
    found = {
        trial.name: [trial]
        for trial in getattr(row, "trials", ())
        if trial.status == "wrong" and trial.like_rounding
    }
    if row.status != "wrong":
        return found
    steps = [step for step in getattr(row, "steps", ()) if step.status == "wrong"]
    wrong = [*steps, *(check for check in getattr(row, "outputs", ()) if check.status == "wrong")]
    if wrong and all(each.like_rounding for each in wrong):
        return found | {"": [row, *steps]}
    return {}


def _at_precision(job: Job[Any], dtype: str, first: FirstPass, trials: list[TrialInput]) -> Results:
    folder = Path(tempfile.mkdtemp(dir=job.artifacts.snapshot.parent))
    spare = job.spare(dtype=dtype, autocast=False)
    with job.in_eager() as eager:
        request = Upcast(job.artifacts, trials, dtype, folder)
        spare.artifacts, upcast_trials = eager.ask(request, building_limit(eager))
    return rerun(spare, first, upcast_trials)


def _by_plain_sums(job: Job[Any], first: FirstPass, trials: list[TrialInput]) -> dict[str, str]:
    """Where eager is as far off when it adds as plainly as float32 allows."""
    if job.row.dtype != "float32":
        return {}
    spare = job.in_eager(path=replace(known_paths()[EAGER], module="crosspath.paths.plain_sums"))
    try:
        results = rerun(spare, first, trials)
    except (Failure, CrosspathError):
        return {}
    errors = {trial.name: trial.error or 0.0 for trial in getattr(job.row, "trials", ())}
    errors[""] = largest_error(job.row)
    return {
        name: f"eager is off by {result.error:.1e} too, if it adds each sum in one float32"
        for name, result in results.items()
        if result.status == "wrong" and result.error and errors[name] <= AS_FAR_OFF * result.error
    }
