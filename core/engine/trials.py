"""The passes that take a verdict beyond the example: trials, and a rerun at a higher precision."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from crosspath.base.errors import CrosspathError
from crosspath.base.records import RunResult, Trial, Tried
from crosspath.engine.building import building_limit
from crosspath.engine.comparison import Comparison
from crosspath.engine.jobs import Job, fill
from crosspath.engine.paths import known_paths
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests import trials as requests
from crosspath.runtime.requests.measuring import Compile
from crosspath.runtime.requests.trials import Prepared, TrialInput

_LOW_PRECISION = ("float16", "bfloat16", "tf32")


def try_inputs(comparison: Comparison[RunResult]) -> None:
    """Extreme inputs can end a worker, so this comes after all else that needs one."""
    session = comparison.session
    compiled = [job for job in comparison.alive if job.case.path.compiler != "eager"]
    for plan in {id(job.plan): job.plan for job in compiled}.values():
        jobs = [job for job in compiled if job.plan is plan]
        # Beside the snapshot, so that they go when it does.
        folder, prepared = Path(tempfile.mkdtemp(dir=plan.snapshot.parent)), Prepared()
        if why := _why_not(jobs[0]):
            for job in jobs:
                job.row.missing["trials"] = why
            continue
        comparison.show("trying other inputs")
        try:
            prepared = prepare(
                comparison,
                jobs[0],
                requests.PrepareTrials(plan, folder, session.settings.stress, {}),
            )
        except (Failure, CrosspathError) as error:
            for job in jobs:
                job.row.missing["trials"] = f"other inputs could not be made: {error}"
        session.pool.each(partial(try_each, prepared=prepared), jobs, session.settings.jobs)
        for job in jobs:
            job.trial_inputs = {each.name: each for each in prepared.inputs}
            _tell_rounding_from_faults(job)


def _why_not(job: Job[RunResult]) -> str | None:
    if job.case.ranks > 1:
        return "a model that is split over ranks is not tried on other inputs"
    return "eager refuses the example itself" if job.row.notice("eager-raises") else None


def prepare(
    comparison: Comparison[RunResult], first: Job[RunResult], request: requests.PrepareTrials
) -> Prepared:
    """Eager's worker has the model loaded, and is no longer needed."""
    eagers = (
        j for j in comparison.alive if j.plan is first.plan and j.case.path.compiler == "eager"
    )
    case = replace(first.case, path=known_paths()["eager"])
    oracle = next(eagers, None) or Job(first.session, case, first.row)
    running = request.folder / requests.RUNNING
    while True:
        if oracle.worker is None:
            oracle.start()
        try:
            return oracle.ask(request, building_limit(oracle))
        except Failure as failure:
            if not running.exists() or running.read_text() in request.fatal:
                raise
            request.fatal[running.read_text()] = failure.reason
        finally:
            oracle.close()


def try_each(job: Job[RunResult], prepared: Prepared) -> None:
    found = Tried(notices=prepared.notices)
    for each in prepared.inputs:
        try:
            if job.worker is None:
                job.start(keep_caches=True)
                job.ask(Compile(job.plan))
        except (Failure, CrosspathError) as error:
            found.missing["trials"] = f"it did not compile again after a trial ended it: {error}"
            job.close()
            break
        found.trials.append(_try(job, each))
    fill(job.row, found)


def _try(job: Job[RunResult], each: TrialInput) -> Trial:
    try:
        return job.ask(requests.RunTrial(each))
    except Failure as failure:
        job.close()
        if each.eager_raises and failure.status == "failed":
            return Trial(each.name, "ok", "it raises, as eager does")
        return Trial(each.name, failure.status, failure.reason)


def _tell_rounding_from_faults(job: Job[RunResult]) -> None:
    """An error that is small, has no pattern and is gone in float32 came from the arithmetic."""
    row = job.row
    wrong = [check for check in row.outputs if check.status == "wrong"]
    example = bool(wrong) and all(check.like_rounding for check in wrong)
    trials = [trial.name for trial in row.trials if trial.like_rounding]
    if row.dtype not in _LOW_PRECISION or row.quantize or not (example or (trials and not wrong)):
        return
    job.show("trying it in float32")
    inputs = [*[None] * example, *(job.trial_inputs[name] for name in trials)]
    rerun = Job(job.session, job.case, row)
    rerun.start()
    try:
        errors = dict(
            zip(
                [*[""] * example, *trials],
                rerun.ask(requests.RerunInFloat32(job.plan, inputs)),
                strict=True,
            )
        )
    except (Failure, CrosspathError) as error:
        row.missing["float32_error"], errors = f"it could not be run in float32: {error}", {}
    rerun.close()

    def explained(name: str, reason: str | None) -> str:
        return f"{reason}; the same path is right in float32, with an error of {errors[name]:.1e}"

    if errors.get("") is not None:
        row.status, row.reason = "imprecise", explained("", row.reason)
    row.trials = [
        trial
        if errors.get(trial.name) is None
        else replace(trial, status="imprecise", reason=explained(trial.name, trial.reason))
        for trial in row.trials
    ]
    job.show(row.status, done=True)
