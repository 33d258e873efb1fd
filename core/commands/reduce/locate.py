"""The pass that shrinks a fault. A candidate that ends its worker is an answer like any other."""

import time
from collections.abc import Iterator

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.base.text import plural
from crosspath.commands.reduce.records import (
    CheckTracing,
    DescribeFault,
    Fault,
    OpenReduction,
    Reduced,
    ReducedProgram,
    TryNext,
)
from crosspath.engine.jobs import Job, fill
from crosspath.engine.schedule import Comparison
from crosspath.records.checks import Trial
from crosspath.records.measurements import Blame, RunResult
from crosspath.records.path_info import EAGER
from crosspath.records.row import PassResult
from crosspath.runtime.protocol import Failure, Reply, Request

FAULTY = ("wrong", "failed", "crashed", "timeout")


def fault_of(job: Job[RunResult], in_full: bool) -> Fault | None:
    """On the example if it has one there, and otherwise on the first trial that has."""
    row = job.row
    if job.error or row.compiler == EAGER or row.notice("eager-overflows"):
        return None
    if row.consecutive.only_by_steps:
        row.missing["culprit"] = "only a fault that one call shows by itself can be reduced"
        return None
    own = Trial("", status=row.status, reason=row.reason)
    if row.notice("eager-raises") and own.status != "wrong":
        return None
    found = next((trial for trial in (own, *row.trials) if trial.status in FAULTY), None)
    if found is None:
        return None
    inputs = job.artifacts.trials.inputs if job.artifacts.trials else []
    trial = next((each for each in inputs if each.name == found.name), None)
    return Fault(
        job.artifacts, found.status, found.reason or "", trial, in_full, row.compilation.details
    )


def locate(comparison: Comparison[RunResult]) -> None:
    settings = comparison.session.settings
    if not settings.locate:
        return
    for job in comparison.jobs:
        if (fault := fault_of(job, in_full=False)) and fault.status in ("wrong", "failed"):
            *_, found = shrink(job, fault, settings.timeout)
            missing = {key: why for key, why in found.missing.items() if key == "location"}
            fill(job.row, PassResult(found.records[0], missing=missing))


def shrink(job: Job[RunResult], fault: Fault, budget: float) -> Iterator[Reduced]:
    """Yields the best so far as it goes, so that Ctrl-C loses nothing."""
    end, answers = time.monotonic() + budget, list[bool]()
    found, notices = PassResult(Blame(), ReducedProgram()), []

    def ask(request: Request[Reply]) -> Reply:
        if job.worker is None:
            job.start(OpenReduction(job.case, fault), keep_caches=True)
        try:
            return job.ask(request)
        except Failure:
            job.close()
            raise

    def next_has_the_fault() -> bool | None:
        try:
            return ask(TryNext(tuple(answers)))
        except Failure as failure:  # an exception comes as an answer, so this is a crash or a hang
            return failure.status == fault.status and fault.status != "failed"

    job.close()
    job.show("checking how it is traced")
    try:
        if traced := ask(CheckTracing()):
            yield traced
            return
        while time.monotonic() < end:
            if (has_fault := next_has_the_fault()) is None:
                break
            answers.append(has_fault)
            if has_fault and fault.in_full:
                yield (found := ask(DescribeFault(tuple(answers), check_stages=False)))
            ops = found.records[1].ops
            left = f", down to {plural(len(ops), 'op')}" if ops else ""
            job.show(f"reducing: {len(answers)} tried{left}")
        else:
            notices.append(notice("out-of-budget", seconds=budget))
        job.show("checking each stage")
        found = ask(DescribeFault(tuple(answers), check_stages=True))
    except (Failure, CrosspathError) as error:
        figures = vars(found.records[0]) | vars(found.records[1])
        for figure in ("culprit", "ops", "location", "script"):
            if figures[figure] is None:
                found.missing[figure] = f"reducing it stopped: {error}"
    finally:
        job.close()
        job.show(job.row.status, done=True)
    found.notices += notices
    yield found
