"""The cases of one model on one device: compile side by side, measure alone, save as it goes."""

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Generic

from crosspath.base.cases import Case, Origin
from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.base.records import RAN
from crosspath.engine import fitting, suites
from crosspath.engine.building import (
    ask_builder,
    building_limit,
    raise_if_nothing_built,
    refuse_unused_params,
)
from crosspath.engine.jobs import Job, Row, fill, note, side_by_side
from crosspath.engine.session import Session
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests.building import (
    Build,
    MakePlan,
    MakeQuantisedPlan,
    Model,
    OpenBuilder,
)


@dataclass
class Comparison(Generic[Row]):
    session: Session
    jobs: list[Job[Row]]
    # False if memory is short, and each job is measured and closed before the next one starts.
    interleaved: bool = True

    @property
    def alive(self) -> list[Job[Row]]:
        return [job for job in self.jobs if job.worker]

    def from_origin(self, origin: Origin | None) -> "Comparison[Row]":
        return replace(self, jobs=[job for job in self.jobs if job.case.origin == origin])

    def show(self, activity: str, done: bool = False) -> None:
        case = self.jobs[0].case
        self.session.progress.show(f"{case.recipe.name} on {case.device}", activity, done)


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
    built: Callable[[Case, Model], None] = lambda case, model: None


def compare(
    session: Session, jobs: Sequence[Job[Row]], passes: Passes[Row], listed: bool = True
) -> None:
    """One model at a time. Unless `listed` is off, the jobs' rows become the run's results."""
    refuse_unused_params(session, jobs)
    waiting = suites.take_up(session, jobs, passes.sweep) if listed else jobs
    budget = fitting.host_budget(session.settings)
    for _, group in groupby(waiting, lambda job: job.case.recipe):
        _compare_model(session, list(group), passes, budget)
        session.progress.clear()
    raise_if_nothing_built(jobs)


def _compare_model(
    session: Session, jobs: list[Job[Row]], passes: Passes[Row], budget: int
) -> None:
    on_devices = [
        Comparison(session, list(group)) for _, group in groupby(jobs, lambda job: job.case.device)
    ]
    builders = [_builder_for(job) for job in {j.case.origin: j for j in jobs[::-1]}.values()]
    on_devices[0].show("building")
    for builder in builders:
        builder.start(OpenBuilder(builder.case))
    # The first paths import their compilers while the model is being built.
    early = _slowest_first(on_devices[0].jobs, autotuning=False)[: session.settings.jobs]
    fits = budget > 2 * fitting.IDLE_WORKER_BYTES * (len(early) + 1)
    importing = ThreadPoolExecutor(1).submit(list, map(Job.start, early if fits else ()))
    files = session.pool.new_folder()
    try:
        for number, builder in enumerate(builders):
            (files / str(number)).mkdir()
            build = Build(session.settings.device, files / f"{number}/snapshot", sweep=passes.sweep)
            own = [comparison.from_origin(builder.case.origin) for comparison in on_devices]
            model = _build(builder, build, own)
            builder.close()
            passes.built(builder.case, model)
    except CrosspathError as error:
        importing.result()
        if origin := builder.case.origin:
            error.cause = f"{origin.label}, {error.cause}"
        for job in jobs:
            job.not_built(error)
    else:
        importing.result()
        for comparison in on_devices:
            _hold(comparison, passes, budget)
        if not all(job.error for job in jobs):
            suites.mark_finished(session, model)
    for job in (*builders, *jobs):
        job.close()
    shutil.rmtree(files, ignore_errors=True)


def _builder_for(job: Job[Row]) -> Job[Row]:
    recipe = job.case.origin.recipe if job.case.origin else job.case.recipe
    return Job(job.session, replace(job.case, recipe=recipe, quantize=None), job.row)


def _build(builder: Job[Row], build: Build, on_devices: list[Comparison[Row]]) -> Model:
    """Gives each job its plan, or else an error."""
    assert build.snapshot
    model = ask_builder(builder, build)
    for number, comparison in enumerate(on_devices):
        if builder.worker is None:  # the last device was the end of it
            builder.start(OpenBuilder(builder.case))
            ask_builder(builder, build)
        comparison.show("computing the reference")
        device, limit = comparison.jobs[0].case.device, building_limit(builder)
        try:
            plain = builder.ask(MakePlan(device, build.snapshot.with_name(f"{number}.pt")), limit)
            plans = {
                scheme: builder.ask(MakeQuantisedPlan(device, scheme, plain), limit)
                if scheme
                else plain
                for scheme in {job.case.quantize for job in comparison.jobs}
            }
        except Failure as failure:
            builder.close()
            _give_up(comparison.jobs, model, failure)
            continue
        for job in comparison.jobs:
            job.take(plans[job.case.quantize])
    return model


def _no_reference(job: Job[Row], reason: str, traceback: str | None) -> CrosspathError:
    error = CrosspathError(
        f"{job.row.model} does not run in eager PyTorch on {job.case.device}, so there is "
        f"nothing to compare: {reason}",
        "Check the inputs against forward(); --traceback shows the whole stack.",
    )
    error.add_note(traceback or "")
    return error


def _give_up(jobs: list[Job[Row]], model: Model, failure: Failure) -> None:
    error = _no_reference(jobs[0], failure.reason, failure.traceback)
    for job in jobs:
        job.describe(model)
        job.error = (
            CrosspathError(f"{failure.reason}.") if failure.status == "unsupported" else error
        )
        if job.case.path.compiler == "eager" or failure.status == "unsupported":
            fill(job.row, failure.record())
        else:
            job.row.reason = f"eager gave nothing to compare with: {failure.reason}"


def _hold(comparison: Comparison[Row], passes: Passes[Row], budget: int) -> None:
    session, jobs = comparison.session, [job for job in comparison.jobs if not job.error]
    notices = [notice("warm-caches")] if session.settings.keeps_caches else []
    if session.settings.compile_options and {j.case.path.takes_compile_options for j in jobs} == {
        False
    }:
        notices.append(notice("options-unused"))
    if shortage := fitting.shortage(jobs, budget):
        comparison.show("short of memory, so paths run in turn")
        notices.append(shortage)
        for job in jobs:
            job.close()
    for turn in [[job] for job in jobs] if shortage else [jobs] * bool(jobs):
        side_by_side(_slowest_first(turn, autotuning=False), passes.first, session.settings.jobs)
        side_by_side(_slowest_first(turn, autotuning=True), passes.first, 1)
        for job in turn:
            note(job.row, *notices)
        for measure in passes.measure:
            measure(Comparison(session, turn, interleaved=not shortage))
            session.save()
        session.pool.each(Job.close, turn, len(turn))
    raises = jobs[0].row.notice("eager-raises") if jobs else None
    if raises and not any(job.row.status in RAN for job in jobs):
        for job in jobs:
            job.error = _no_reference(job, raises.figures["error"], job.row.traceback)
    for conclude in passes.conclude:
        conclude(comparison)
    comparison.show("done", done=True)


def _slowest_first(jobs: Sequence[Job[Row]], autotuning: bool) -> list[Job[Row]]:
    chosen = [job for job in jobs if job.case.path.autotunes == autotuning]
    return sorted(chosen, key=lambda job: -job.case.path.compile_effort)
