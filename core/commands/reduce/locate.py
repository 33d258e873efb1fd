"""The pass that shrinks a fault. A candidate that ends its worker is an answer like any other."""

import time

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.base.text import plural
from crosspath.commands.reduce.records import (
    CheckTracing,
    DescribeFault,
    Fault,
    OpenReduction,
    Reduced,
    TryNext,
)
from crosspath.engine.jobs import Job, fill
from crosspath.engine.schedule import Comparison
from crosspath.records.checks import Trial
from crosspath.records.measurements import Located, RunResult
from crosspath.records.path_info import EAGER
from crosspath.runtime.protocol import Failure, Reply, Request

FAULTY = ("wrong", "failed", "crashed", "timeout")


def fault_of(job: Job[RunResult], in_full: bool) -> Fault | None:
    """On the example if it has one there, and otherwise on the first trial that has."""
    row = job.row
    if job.error or row.compiler == EAGER or row.notice("eager-overflows"):
        return None
    own = Trial("", status=row.status, reason=row.reason)
    if row.notice("eager-raises") and own.status != "wrong":
        return None
    found = next((trial for trial in (own, *row.trials) if trial.status in FAULTY), None)
    if found is None:
        return None
    inputs = job.artifacts.trials.inputs if job.artifacts.trials else []
    trial = next((each for each in inputs if each.name == found.name), None)
    return Fault(job.artifacts, found.status, found.reason or "", trial, in_full, row.details)


def locate(comparison: Comparison[RunResult]) -> None:
    settings = comparison.session.settings
    for job in comparison.jobs if settings.locate else ():
        if (fault := fault_of(job, in_full=False)) and fault.status in ("wrong", "failed"):
            found = Reduced()
            shrink(job, fault, settings.timeout, found)
            missing = {key: why for key, why in found.missing.items() if key == "location"}
            fill(job.row, Located(location=found.location, culprit=found.culprit, missing=missing))


def shrink(job: Job[RunResult], fault: Fault, budget: float, found: Reduced) -> None:
    """`found` holds the best so far at every moment, so that Ctrl-C loses nothing."""
    end, answers = time.monotonic() + budget, list[bool]()

    def ask(request: Request[Reply]) -> Reply:
        if job.worker is None:
            job.start(OpenReduction(job.case, fault), keep_caches=True)
        try:
            return job.ask(request)
        except Failure:
            job.close()
            raise

    job.close()
    job.show("checking how it is traced")
    try:
        if traced := ask(CheckTracing()):
            fill(found, traced)
            return
        while time.monotonic() < end:
            try:
                tried = ask(TryNext(tuple(answers)))
            except Failure as failure:
                tried = failure.status == fault.status != "failed"
            if tried is None:
                break
            answers.append(tried)
            if tried and fault.in_full:
                fill(found, ask(DescribeFault(tuple(answers), check_stages=False)))
            job.show(
                f"reducing: {len(answers)} tried"
                + (f", down to {plural(len(found.ops), 'op')}" if found.ops else "")
            )
        else:
            found.notices.append(notice("out-of-budget", seconds=budget))
        job.show("checking each stage")
        fill(found, ask(DescribeFault(tuple(answers), check_stages=True)))
    except (Failure, CrosspathError) as error:
        for figure in ("culprit", "ops", "location", "script"):
            if getattr(found, figure) is None:
                found.missing[figure] = f"reducing it stopped: {error}"
    finally:
        job.close()
        job.show(job.row.status, done=True)
