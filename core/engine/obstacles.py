"""For the rows that `torch.export` stopped, everything that is in its way."""

from collections.abc import Sequence
from typing import Any

from crosspath.base.errors import CrosspathError
from crosspath.engine.jobs import Job, note
from crosspath.engine.prepare import building_limit
from crosspath.engine.trials import prepare_trials
from crosspath.records.checks import RAN
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests import FindObstacles


def stopped_by_export(jobs: Sequence[Job[Any]]) -> list[Job[Any]]:
    return [
        job
        for job in jobs
        if job.row.stage == "export" and job.row.status not in RAN
        if job.case.ranks == 1 and not (job.case.revision or job.case.quantize or job.row.train)
        if not (job.row.notice("eager-raises") or job.case.spec.decoding)
    ]


def find_obstacles(jobs: Sequence[Job[Any]]) -> None:
    """The jobs are of one model."""
    refused = [job for job in stopped_by_export(jobs) if job.row.status == "failed"]
    if not refused:
        return
    first = refused[0]
    first.show("looking for all that stops export")
    prepare_trials(first.in_eager())  # they show which conditions can go both ways
    try:
        with first.in_eager() as eager:
            found = eager.ask(FindObstacles(first.artifacts), building_limit(eager))
    except (Failure, CrosspathError) as error:
        found = []
        for job in refused:
            job.row.missing["obstacles"] = f"looking for them stopped: {error}"
    for job in refused:
        note(job.row, *found)
    first.show(first.row.status, done=True)
