"""The pass that takes a verdict to random models, and over consecutive steps."""

from dataclasses import replace
from typing import Any

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.engine.jobs import Job, fill, note
from crosspath.engine.passes import verify
from crosspath.engine.schedule import Comparison
from crosspath.engine.trials import try_each
from crosspath.records.checks import OutputCheck, are_off_in_value
from crosspath.records.measurements import RunResult
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests import CheckOwnBackward, JudgeAgain, RunSteps

DEFAULT_STEPS = 8
# --timeout is the limit for this many steps.
_STEPS_A_TIMEOUT = 10
# Each worker holds several copies of the model, one of them in float64.
_MOST_BYTES_SIDE_BY_SIDE = 10**8


def judge_steps(comparison: Comparison[RunResult]) -> None:
    """It ends the workers that it uses, so it comes after the trials."""
    jobs = [job for job in comparison.jobs if _can_be_judged(job)]
    is_small = all(job.artifacts.data_bytes <= _MOST_BYTES_SIDE_BY_SIDE for job in jobs)
    if jobs:
        comparison.session.pool.each(
            _judge, jobs, comparison.session.settings.jobs if is_small else 1
        )


def judge_steps_of(job: Job[Any]) -> None:
    if _can_be_judged(job):
        _judge(job)


def follow_state(job: Job[Any]) -> None:
    """The default steps of a model that draws nothing. The worker goes on."""
    is_due = job.row.is_correct and _count(job) and not job.artifacts.draws_random
    if is_due and job.worker and _can_be_judged(job):
        try:
            _run_steps(job, job, _count(job))
        except Failure as failure:
            note(job.row, notice("steps-failed", why=str(failure)))
            job.close()


def verify_with_steps(job: Job[RunResult]) -> None:
    """A first pass for a spare job, which judges what `verify` and `judge_steps` do together."""
    if _takes_draws(job):
        job.case = replace(job.case, same_draws=True)
        job.start()
        fill(job.row, job.ask(JudgeAgain(job.artifacts)))
    else:
        verify(job)
        _look_again(job)
    if job.row.status == "ok" and (count := _count(job)):
        _run_steps(job, job, count)


def _can_be_judged(job: Job[RunResult]) -> bool:
    row, case = job.row, job.case
    if row.status not in ("ok", "unverified", "wrong"):
        return False
    if case.ranks > 1 or case.quantize or case.spec.decoding:
        why = "a model that is split, quantized or decoding is not run step by step"
    elif row.notice("eager-raises", "eager-overflows"):
        why = "eager raises or overflows on the example"
    else:
        return job.artifacts.draws_random or _wants_a_second_look(job) or bool(_count(job))
    if job.session.settings.steps:
        row.missing["steps_compared"] = why
    return False


def _count(job: Job[RunResult]) -> int:
    by_default = job.artifacts.accumulates and not job.case.path.is_eager
    return job.session.settings.steps or (DEFAULT_STEPS if by_default else 0)


def _takes_draws(job: Job[RunResult]) -> bool:
    return job.artifacts.draws_random and job.case.path.takes_draws


def _wants_a_second_look(job: Job[RunResult]) -> bool:
    """In training, a flipped ReLU or an optimiser can blow a rounding up between two calls."""
    return job.artifacts.trains and are_off_in_value(job.row.correctness.outputs)


def _look_again(job: Job[RunResult]) -> None:
    if _wants_a_second_look(job):
        found = _started(job).ask(JudgeAgain(job.artifacts))
        if found.status and found.status.status != "wrong":
            fill(job.row, found)


def _judge(job: Job[RunResult]) -> None:
    row, judged, own = job.row, job, list[OutputCheck]()
    job.show("judging step by step")
    try:
        if job.artifacts.draws_random and not job.case.path.takes_draws:
            _leave_unverified(row, "this path draws its own random numbers")
        elif job.artifacts.draws_random:
            own = _check_own_backward(job)
            job.close()
            judged = job.spare(same_draws=True)
            _with_eagers_draws(job, judged)
        else:
            _look_again(job)
        if count := _count(job):
            _run_steps(job, _started(judged), count)
    except (Failure, CrosspathError) as error:
        note(row, notice("steps-failed", why=str(error)))
        if job.session.settings.steps:
            row.missing["steps_compared"] = str(error)
            if row.status == "ok":
                row.status, row.reason = "unverified", f"its steps could not be judged: {error}"
    finally:
        judged.close()
    if own and not row.consecutive.first_bad_step and row.consecutive.steps_compared:
        row.consecutive.first_bad_step, row.consecutive.first_bad_value = 1, own[0].name
    if own and row.status != "wrong":
        row.status, row.reason = "wrong", f"{own[0].name}: {own[0].reason}"
        row.correctness.outputs += own
        row.correctness.error = None
        row.missing["error"] = "the kernels that are wrong draw their own random numbers"
        row.consecutive.only_by_steps = True
        note(row, notice("own-backward-wrong"))
    job.show(row.status, done=True)


def _started(job: Job[RunResult]) -> Job[RunResult]:
    if job.worker is None:
        job.start(keep_caches=job.folder is not None)
    return job


def _leave_unverified(row: RunResult, why: str) -> None:
    if row.status == "unverified":
        row.reason = f"{row.reason}; {why}"


def _check_own_backward(job: Job[RunResult]) -> list[OutputCheck]:
    """The checks that the timed kernels fail."""
    if job.case.path.is_eager:
        return []
    checks: list[OutputCheck] | str = []
    if job.artifacts.trains and job.row.status != "wrong":
        checks = _started(job).ask(CheckOwnBackward(job.artifacts))
    if isinstance(checks, str):
        note(job.row, notice("same-draws", weights=0), notice("own-backward-unchecked", why=checks))
        return []
    note(job.row, notice("same-draws", weights=len(checks)))
    return [check for check in checks if check.status == "wrong"]


def _with_eagers_draws(job: Job[RunResult], twin: Job[RunResult]) -> None:
    """What the timed kernels left unverified gets the verdict of the twin."""
    row = job.row
    found = _started(twin).ask(JudgeAgain(job.artifacts))
    if row.status != "wrong":
        fill(row, found)
        row.consecutive.only_by_steps = row.status == "wrong"
        if row.correctness.error is not None:
            row.missing.pop("error", None)
    in_doubt = {trial.name for trial in row.trials if trial.status == "unverified"}
    if in_doubt and row.status == "ok" and job.artifacts.trials:
        try_each(twin, [each for each in job.artifacts.trials.inputs if each.name in in_doubt])
        again = {trial.name: trial for trial in twin.row.trials}
        row.trials = [again.get(trial.name, trial) for trial in row.trials]
        note(row, *twin.row.notices)


def _run_steps(job: Job[RunResult], judged: Job[RunResult], count: int) -> None:
    row, settings = job.row, job.session.settings
    request = RunSteps(job.artifacts, count, in_full=bool(settings.steps))
    found, wrong = judged.ask(request, settings.timeout * max(1, count / _STEPS_A_TIMEOUT))
    (steps,) = found.records
    steps.only_by_steps = row.consecutive.only_by_steps
    if row.status == "wrong":  # the example's reason stands
        found.status = None
    elif found.status:
        steps.only_by_steps = True
        row.correctness.outputs += wrong
        row.correctness.error = max((check.rms_error or 0 for check in wrong), default=0) or None
    fill(row, found)
