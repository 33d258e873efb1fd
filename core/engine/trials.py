"""The pass that takes a verdict beyond the example, to further inputs of its shapes."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.engine.jobs import Job, note
from crosspath.engine.prepare import building_limit
from crosspath.engine.schedule import Comparison
from crosspath.records.artifacts import TrialInput, TrialInputs
from crosspath.records.checks import Trial
from crosspath.records.measurements import VerifiedResult
from crosspath.runtime import requests
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests import Compile


def try_inputs(comparison: Comparison[Any]) -> None:
    """Extreme inputs can end a worker, so this comes after all else that needs one."""
    session, jobs = comparison.session, list[Job[Any]]()
    for job in comparison.alive:
        if job.is_plain_eager:
            continue
        if why := _why_not(job):
            job.row.missing["trials"] = why
            continue
        if not jobs:
            comparison.show("trying other inputs")
        prepare_trials(job.eager_among(comparison.alive))
        jobs.append(job)
    session.pool.each(_try_all, jobs, session.settings.jobs)


def prepare_trials(eager: Job[Any]) -> None:
    """Once for a plan. It ends the job's worker."""
    artifacts, settings = eager.artifacts, eager.session.settings
    if artifacts.trials is not None:
        return
    # Beside the snapshot, so that they go when it does.
    folder = Path(tempfile.mkdtemp(dir=artifacts.snapshot.parent))
    leave_none_out = settings.stress or settings.all_trials
    request = requests.PrepareTrials(artifacts, folder, settings.stress, leave_none_out, {})
    running = folder / requests.RUNNING
    while artifacts.trials is None:
        try:
            with eager:
                artifacts.trials = eager.ask(request, building_limit(eager))
        except (Failure, CrosspathError) as error:
            is_new = running.exists() and running.read_text() not in request.fatal
            if isinstance(error, Failure) and is_new:
                request.fatal[running.read_text()] = error.reason
            else:
                why = f"they could not be made: {error}"
                artifacts.trials = TrialInputs(notices=[notice("trials-failed", why=why)])


def try_each(job: Job[Any], inputs: Sequence[TrialInput]) -> None:
    row: VerifiedResult = job.row
    row.trials = []
    for each in inputs:
        try:
            if job.worker is None:
                job.start(keep_caches=True)
                job.ask(Compile(job.artifacts))
        except (Failure, CrosspathError) as error:
            why = f"it did not compile again after a trial ended it: {error}"
            note(row, notice("trials-failed", why=why))
            job.close()
            return
        row.trials.append(_try(job, each))


def _why_not(job: Job[Any]) -> str | None:
    if job.case.ranks > 1:
        return "a model that is split over ranks is not tried on other inputs"
    return "eager refuses the example itself" if job.row.notice("eager-raises") else None


def _try_all(job: Job[Any]) -> None:
    assert job.artifacts.trials
    note(job.row, *job.artifacts.trials.notices)
    try_each(job, job.artifacts.trials.inputs)


def _try(job: Job[Any], each: TrialInput) -> Trial:
    try:
        return job.ask(requests.RunTrial(each))
    except Failure as failure:
        job.close()
        if each.eager_raises and failure.status == "failed":  # and so lost its device
            return Trial(each.name, status="ok", reason="it raises, as eager does", raised=True)
        return Trial(each.name, status=failure.status, reason=failure.reason)
