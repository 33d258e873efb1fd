"""`tune --for startup`: each remedy's own lines, run in fresh processes, cold and then warm."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from crosspath.analysis.comparability import is_comparable
from crosspath.base import stats
from crosspath.commands.tune.budget import Budget
from crosspath.commands.tune.pool import TuneJob
from crosspath.commands.tune.ranking import Ranking, is_eligible
from crosspath.commands.tune.records import (
    CandidateInfo,
    Close,
    OpenUnforked,
    TuneResult,
    WriteStartupLines,
)
from crosspath.engine import passes
from crosspath.engine.jobs import compile_parallel, make_jobs
from crosspath.engine.memory_budget import exceeds_memory, host_budget
from crosspath.engine.path_registry import known_paths
from crosspath.engine.schedule import Comparison
from crosspath.engine.session import Session
from crosspath.engine.trials import try_inputs
from crosspath.records.artifacts import Artifacts
from crosspath.records.case import Case
from crosspath.records.path_info import DEFAULT_PATH, EAGER, PathInfo
from crosspath.runtime.requests import Verify

_LINES_PATH = "crosspath.paths.lines"
_TIMING_S = 1.0
# One start of each is timed, and two of the same differ by about this factor.
_SAME_WITHIN = 1.15


def tune_startup(
    session: Session, artifacts: Artifacts, default: Case, paths: Sequence[PathInfo], budget: Budget
) -> list[str]:
    """Returns the names of the remedies that there was no time for."""
    remedies = [(default.path, ""), (known_paths()[EAGER], "")]
    remedies += [(path, remedy) for path in paths for remedy in path.remedies]
    remedies = list(dict.fromkeys(remedies))
    remedies.sort(key=lambda pair: bool(pair[1]))  # each path before any has a second turn
    jobs, untried = list[TuneJob](), []
    for path, remedy in remedies:
        job = _job_for(session, artifacts, replace(default, path=path), remedy)
        is_baseline = job.row.candidate.is_default or job.row.is_eager
        if not is_baseline and budget.left_s < (jobs[0].row.standing.cost_s or 0):
            untried.append(job.row.path)
            continue
        jobs.append(job)
        session.run.results.append(job.row)
        # One at a time, since a start is timed by the clock on the wall.
        compile_parallel([job], partial(_start_twice, remedy=remedy), 1)
        if exceeds_memory([each for each in jobs if each.worker], host_budget(session.settings)):
            _settle(session, [each for each in jobs if each.worker])
    _settle(session, [job for job in jobs if job.worker])
    _choose([job.row for job in jobs])
    return untried


def _job_for(session: Session, artifacts: Artifacts, case: Case, remedy: str) -> TuneJob:
    folder = session.pool.new_folder()
    path = replace(case.path, changes=(remedy,) if remedy else ())
    case = replace(case, path=path, artifact_dir=folder, lists_kernels=False)
    (job,) = make_jobs(session, [case], TuneResult)
    job.take(artifacts)
    job.row.candidate = CandidateInfo(
        base_path=case.path.name,
        changes=list(path.changes),
        threads=case.threads,
        is_default=job.row.path == DEFAULT_PATH,
    )
    return job


def _start_twice(job: TuneJob, remedy: str) -> None:
    row, path, started = job.row, job.case.path, time.monotonic()
    try:
        with job.spare() as writer:
            row.summary.snippet = writer.ask(WriteStartupLines(job.artifacts, remedy))
        lines = replace(path, module=_LINES_PATH, options={"lines": row.summary.snippet})
        job.case = replace(job.case, path=lines)

        job.start(OpenUnforked(job.case))
        passes.verify_on_all_calls(job)
        if row.status != "ok" or not row.compilation.took_effect:
            job.close()
            return
        job.ask(Close())

        job.show("starting again, warm")
        job.start(OpenUnforked(job.case), keep_caches=path.remedies[remedy] == "caches")
        again = job.ask(Verify(job.artifacts))
        compilation = again.records[1]
        row.compilation.warm_compile_s = compilation.compile_s
        row.compilation.took_effect &= compilation.took_effect
        if again.status and again.status.status != "ok":
            row.status, row.reason = again.status.status, f"on a warm start: {again.status.reason}"
        passes.send_calls(job)
    finally:
        row.standing.cost_s = time.monotonic() - started


def _settle(session: Session, jobs: list[TuneJob]) -> None:
    """Times the warm processes against each other, tries them, and ends them."""
    if not jobs:
        return
    number = 1 + max(row.standing.timed_in or 0 for row in session.run.results)
    comparison = Comparison[Any](session, jobs)
    passes.time(comparison, _TIMING_S)
    try_inputs(comparison)
    for job in jobs:
        job.row.standing.timed_in, job.row.standing.confirmed = number, True
        job.close()


def _choose(rows: Sequence[TuneResult]) -> None:
    """The soonest to start, of those that are not clearly slower than the default later."""
    default, ranking = rows[0], Ranking()
    eligible = [row for row in rows if is_eligible(row)]
    keeping_up = []
    for row in eligible:
        ratio = ranking.speedup(row, default) if default in eligible else None
        if is_comparable(row) and is_comparable(default):
            row.standing.speedup_over_default = ratio
        if ratio is None or stats.verdict(ratio) != "slower":
            keeping_up.append(row)
    warm_s = {row.path: row.compilation.warm_compile_s or 0.0 for row in keeping_up}
    soonest = [row for row in keeping_up if warm_s[row.path] <= _SAME_WITHIN * min(warm_s.values())]
    if soonest:
        min(soonest, key=lambda row: row.compilation.complexity).standing.chosen = True
