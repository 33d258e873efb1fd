"""The cases of one model on one device: compile side by side, measure alone, save as it goes."""

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Generic

from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.engine import memory_budget
from crosspath.engine.jobs import Job, Row, compile_parallel, note
from crosspath.engine.prepare import (
    no_reference,
    prepare_model,
    raise_if_nothing_built,
    refuse_unused_params,
    start_builder,
)
from crosspath.engine.resume import mark_finished, resume_run
from crosspath.engine.session import Session
from crosspath.records.artifacts import ModelInfo
from crosspath.records.case import Case, Revision
from crosspath.records.checks import RAN


@dataclass
class Comparison(Generic[Row]):
    session: Session
    jobs: list[Job[Row]]
    # False if memory is short, and each job is measured and closed before the next one starts.
    interleaved: bool = True

    @property
    def alive(self) -> list[Job[Row]]:
        return [job for job in self.jobs if job.worker]

    def from_revision(self, revision: Revision | None) -> "Comparison[Row]":
        return replace(self, jobs=[job for job in self.jobs if job.case.revision == revision])

    def show(self, activity: str, done: bool = False) -> None:
        case = self.jobs[0].case
        self.session.progress.show(f"{case.spec.name} on {case.device}", activity, done)


@dataclass(frozen=True)
class Passes(Generic[Row]):
    # For each job, side by side. It compiles.
    first: Callable[[Job[Row]], None]
    # In order, while the workers are there.
    measure: Sequence[Callable[[Comparison[Row]], None]] = ()
    # With every row of the comparison, once the workers are gone.
    conclude: Sequence[Callable[[Comparison[Row]], None]] = ()
    # For `shapes`.
    sweep: list[dict[str, Any]] | None = None
    # May refuse a model that has been built, before anything compiles.
    built: Callable[[Case, ModelInfo], None] = lambda case, model: None


def compare(
    session: Session, jobs: Sequence[Job[Row]], passes: Passes[Row], listed: bool = True
) -> None:
    """One model at a time. Unless `listed` is off, the jobs' rows become the run's results."""
    refuse_unused_params(session, jobs)
    waiting = resume_run(session, jobs, passes.sweep) if listed else jobs
    budget = memory_budget.host_budget(session.settings)
    for _, group in groupby(waiting, lambda job: job.case.spec):
        _compare_model(session, list(group), passes, budget)
        session.progress.clear()
    raise_if_nothing_built(jobs)


def _compare_model(
    session: Session, jobs: list[Job[Row]], passes: Passes[Row], budget: int
) -> None:
    on_devices = [
        Comparison(session, list(group)) for _, group in groupby(jobs, lambda job: job.case.device)
    ]
    on_devices[0].show("building")
    builders = [start_builder(job) for job in {j.case.revision: j for j in jobs[::-1]}.values()]
    # The first paths import their compilers while the model is being built.
    early = _slowest_first(on_devices[0].jobs, autotuning=False)[: session.settings.jobs]
    fits = budget > 2 * memory_budget.IDLE_WORKER_BYTES * (len(early) + 1)
    importing = ThreadPoolExecutor(1).submit(list, map(Job.start, early if fits else ()))
    files = session.pool.new_folder()
    try:
        for number, builder in enumerate(builders):
            (folder := files / str(number)).mkdir()
            own = [job for job in jobs if job.case.revision == builder.case.revision]
            prepared = prepare_model(builder, [job.case for job in own], folder, passes.sweep)
            for job in own:
                prepared.give_to(job)
            passes.built(builder.case, prepared.model)
    except CrosspathError as error:
        importing.result()
        if revision := builder.case.revision:
            error.cause = f"{revision.label}, {error.cause}"
        for job in jobs:
            job.not_built(error)
    else:
        importing.result()
        for comparison in on_devices:
            _run_passes(comparison, passes, budget)
        if not all(job.error for job in jobs):
            mark_finished(session, prepared.model)
    for job in (*builders, *jobs):
        job.close()
    shutil.rmtree(files, ignore_errors=True)


def _run_passes(comparison: Comparison[Row], passes: Passes[Row], budget: int) -> None:
    session, jobs = comparison.session, [job for job in comparison.jobs if not job.error]
    notices = [notice("warm-caches")] if session.settings.keeps_caches else []
    if shortage := memory_budget.exceeds_memory(jobs, budget):
        comparison.show("short of memory, so paths run in turn")
        notices.append(shortage)
        for job in jobs:
            job.close()
    turns = [[job] for job in jobs] if shortage else [jobs]
    for turn in filter(None, turns):
        compile_parallel(
            _slowest_first(turn, autotuning=False), passes.first, session.settings.jobs
        )
        compile_parallel(_slowest_first(turn, autotuning=True), passes.first, 1)
        for job in turn:
            note(job.row, *notices)
        for measure in passes.measure:
            measure(Comparison(session, turn, interleaved=not shortage))
            session.save()
        session.pool.each(Job.close, turn, len(turn))
    raises = jobs[0].row.notice("eager-raises") if jobs else None
    if raises and not any(job.row.status in RAN for job in jobs):
        for job in jobs:
            job.error = no_reference(job.case, raises.figures["error"], job.row.traceback)
    for conclude in passes.conclude:
        conclude(comparison)
    comparison.show("done", done=True)


def _slowest_first(jobs: Sequence[Job[Row]], autotuning: bool) -> list[Job[Row]]:
    chosen = [job for job in jobs if job.case.path.autotunes == autotuning]
    return sorted(chosen, key=lambda job: -job.case.path.compile_effort)
