"""For `tune` and `export`: one model, timed on its example and verified on all its calls."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from crosspath.base.cases import Recipe, Tweaks, refuse_unknown_params
from crosspath.base.errors import CrosspathError
from crosspath.base.notices import notice
from crosspath.base.records import Result
from crosspath.engine import passes, trials
from crosspath.engine.building import ask_builder, building_limit
from crosspath.engine.comparison import Comparison
from crosspath.engine.jobs import Job, fill, make_jobs, note
from crosspath.engine.paths import known_paths
from crosspath.engine.recipes import with_params
from crosspath.engine.session import Session
from crosspath.engine.settings import Settings
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests.building import Build, MakePlan, OpenBuilder, Plan
from crosspath.runtime.requests.calls import PlanExample, SendCalls, Survey, SurveyModel
from crosspath.runtime.requests.trials import Prepared, PrepareTrials

Steps = Sequence[Mapping[str, Any]]
_WORST_FIRST = ("wrong", "failed", "unsupported", "unverified")


@dataclass
class Groundwork:
    # Plain eager's, which never has a worker. The trials' references are made from its case.
    builder: Job[Any]
    plan: Plan
    survey: Survey
    # What the calls should give, if there are any.
    calls: Path | None

    def calls_for(self, job: Job[Any]) -> Path | None:
        """Calls of our own making are there to open a graph's axes. Other paths recompile."""
        return self.calls if job.case.path.exports or not self.survey.is_inferred else None

    @functools.cached_property
    def trials(self) -> Prepared | str:
        """Made once for all jobs. Text says why there are none."""
        session, self.builder.plan = self.builder.session, self.plan
        request = PrepareTrials(self.plan, session.pool.new_folder(), session.settings.stress, {})
        try:
            return trials.prepare(Comparison(session, []), self.builder, request)
        except (Failure, CrosspathError) as error:
            return f"other inputs could not be made: {error}"

    def give_to(self, job: Job[Any]) -> None:
        axes = self.survey.dynamic_axes
        job.case = replace(job.case, open_axes=bool(axes) and job.case.path.exports)
        job.take(self.plan)
        if self.calls_for(job):
            job.row.dynamic_axes = axes
            note(job.row, *[notice("inferred-axes", axes=axes)] * self.survey.is_inferred)


def one_model(models: Any, settings: Settings, steps: Steps, command: str) -> Recipe:
    recipe, *more = settings.recipes(models)
    if more or settings.device[1:]:
        raise CrosspathError(
            f"{command} takes one model on one device.", "Run it once for each of them."
        )
    for step in steps if recipe.sizes is not None else ():
        refuse_unknown_params(step, recipe.sizes or (), [recipe.name])
        with_params(recipe, step)
    return recipe


def lay_groundwork(session: Session, recipe: Recipe, steps: Steps, infer: bool) -> Groundwork:
    (device,), folder = session.settings.device, session.pool.new_folder()
    case = session.settings.case(recipe, known_paths()["eager"], device)
    (builder,), title = make_jobs(session, [case], Result), f"{recipe.name} on {device}"
    session.progress.show(title, "building")
    builder.start(OpenBuilder(case))
    sweep = [dict(step) for step in steps] or None
    ask_builder(builder, Build((device,), folder / "snapshot", with_calls=True, sweep=sweep))
    survey, calls = ask_builder(builder, SurveyModel(infer)), folder / "calls.pt"
    session.progress.show(title, "computing the reference")
    try:
        plan = builder.ask(PlanExample(device, folder / "example.pt"), building_limit(builder))
        if survey.labels:
            builder.ask(MakePlan(device, calls), building_limit(builder))
    except Failure as failure:
        error = CrosspathError(
            f"{recipe.name} does not run in eager PyTorch on {device}: {failure.reason}",
            "Check the inputs against forward(); --traceback shows the whole stack.",
        )
        error.add_note(failure.traceback or "")
        raise error from None
    builder.close()
    if raises := next((each for each in plan.notices if each.code == "eager-raises"), None):
        cause = f"{recipe.name} does not run in eager PyTorch: {raises.figures['error']}"
        raise CrosspathError(cause, "Check the inputs against forward().")
    session.progress.show(title, "built", done=True)
    return Groundwork(builder, plan, survey, calls if survey.labels else None)


def verify_on_all_calls(job: Job[Any], groundwork: Groundwork) -> None:
    passes.verify(job)
    send_calls(job, groundwork)


def try_inputs(jobs: Sequence[Job[Any]], groundwork: Groundwork) -> None:
    """As in `run`, but an eager that was changed has trials too."""
    jobs = [
        j
        for j in jobs
        if j.worker and (j.case.path.compiler != "eager" or j.case.tweaks != Tweaks())
    ]
    if not jobs:
        return
    session = jobs[0].session
    Comparison(session, jobs).show("trying other inputs")
    if isinstance(prepared := groundwork.trials, Prepared):
        try_each = functools.partial(trials.try_each, prepared=prepared)
        session.pool.each(try_each, jobs, session.settings.jobs)
    else:
        for job in jobs:
            job.row.missing["trials"] = prepared


def send_calls(job: Job[Any], groundwork: Groundwork) -> None:
    """A call that is not right gives the row its status."""
    row, reference = job.row, groundwork.calls_for(job)
    if reference is None or row.status not in ("ok", "unverified"):
        return
    job.show("sending the other calls")
    called = job.ask(SendCalls(reference, groundwork.survey.labels))
    fill(row, replace(called, took_effect=called.took_effect and row.took_effect))
    for status in _WORST_FIRST:
        if step := next((step for step in row.steps if step.status == status), None):
            row.status, row.reason = step.status, f"on the call {step.label}: {step.reason}"
            return
