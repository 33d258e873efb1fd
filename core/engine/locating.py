"""Finds the module in one fresh worker, and then its line in another."""

from dataclasses import replace

from crosspath.base.errors import CrosspathError
from crosspath.base.records import RunResult
from crosspath.engine.comparison import Comparison
from crosspath.engine.jobs import Job
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests.locating import WatchLines, WatchModules


def locate(comparison: Comparison[RunResult]) -> None:
    for job in comparison.jobs if comparison.session.settings.locate else ():
        if job.row.status == "wrong":
            job.show("locating the fault")
            _locate(job)
            job.close()
            job.show("wrong", done=True)


def _locate(job: Job[RunResult]) -> None:
    row = job.row
    job.start()
    try:
        row.location, can_narrow = job.ask(WatchModules(job.plan))
    except (Failure, CrosspathError) as error:
        row.missing["location"] = f"the model does not run with its modules watched: {error}"
        return
    if row.location is None:
        row.missing["location"] = (
            "watching made the fault vanish: with each module's output kept, the result is right, "
            "which points to a fusion or a rewrite across modules"
        )
        return
    if not can_narrow:
        return
    job.start()
    try:
        line, vanished = job.ask(WatchLines(job.plan, row.location.module))
        remark = "watching its lines made the fault vanish" if vanished else None
    except (Failure, CrosspathError) as error:
        line, remark = None, f"its lines could not be watched: {error}"
    detail = "; ".join(filter(None, [row.location.detail, remark]))
    row.location = line or replace(row.location, detail=detail)
