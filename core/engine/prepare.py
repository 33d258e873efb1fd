"""Builds a model, saves its snapshot and works out its references, for every command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from crosspath.base.cases import Case, Recipe, refuse_unknown_params
from crosspath.base.errors import CrosspathError
from crosspath.base.records import Result
from crosspath.engine.building import ask_builder, building_limit
from crosspath.engine.jobs import Job, fill, make_jobs
from crosspath.engine.paths import known_paths
from crosspath.engine.recipes import with_params
from crosspath.engine.session import Session
from crosspath.engine.settings import Settings
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests.building import (
    Build,
    MakePlan,
    MakeQuantisedPlan,
    Model,
    OpenBuilder,
    Plan,
    Survey,
)
from crosspath.runtime.requests.calls import PlanExample, SurveyModel

Steps = Sequence[Mapping[str, Any]]


@dataclass
class PreparedModel:
    model: Model
    # By device and quantisation scheme. A failure says why eager gave no reference there.
    plans: dict[tuple[str, str | None], Plan | Failure] = field(default_factory=dict)

    def give_to(self, job: Job[Any]) -> None:
        """Gives the job its plan, or else an error."""
        plan = self.plans[job.case.device, job.case.quantize]
        if isinstance(plan, Plan):
            job.take(plan)
            return
        job.describe(self.model)
        job.error = _error_for(job.case, plan)
        if job.case.path.compiler == "eager" or plan.status == "unsupported":
            fill(job.row, plan.record())
        else:
            job.row.reason = f"eager gave nothing to compare with: {plan.reason}"


def start_builder(job: Job[Any]) -> Job[Any]:
    recipe = job.case.origin.recipe if job.case.origin else job.case.recipe
    builder = Job(job.session, replace(job.case, recipe=recipe, quantize=None), job.row)
    builder.start(OpenBuilder(builder.case))
    return builder


def prepare_model(
    builder: Job[Any],
    cases: Sequence[Case],
    folder: Path,
    sweep: list[dict[str, Any]] | None = None,
    survey: SurveyModel | None = None,
) -> PreparedModel:
    """With `survey`, a plan is the example's, and has a second reference for all the calls.

    Raises CrosspathError if the model cannot be built.
    """
    session = builder.session
    build = Build(
        session.settings.device, folder / "snapshot", with_calls=bool(survey), sweep=sweep
    )
    try:
        prepared = PreparedModel(ask_builder(builder, build))
        surveyed = ask_builder(builder, survey) if survey else None
        for number, device in enumerate(dict.fromkeys(case.device for case in cases)):
            if builder.worker is None:  # the last device was the end of it
                builder.start(OpenBuilder(builder.case))
                ask_builder(builder, build)
            session.progress.show(f"{builder.row.model} on {device}", "computing the reference")
            schemes = {case.quantize for case in cases if case.device == device}
            plans: Mapping[str | None, Plan | Failure]
            try:
                plans = _plans(builder, device, schemes, folder / f"{number}.pt", surveyed)
            except Failure as failure:
                builder.close()
                plans = dict.fromkeys(schemes, failure)
            prepared.plans |= {(device, scheme): plan for scheme, plan in plans.items()}
    finally:
        builder.close()
    return prepared


def _plans(
    builder: Job[Any], device: str, schemes: set[str | None], file: Path, survey: Survey | None
) -> dict[str | None, Plan]:
    limit = building_limit(builder)
    plain = builder.ask((PlanExample if survey else MakePlan)(device, file), limit)
    if survey:
        plain.survey = survey
        if survey.labels:
            plain.calls = file.with_suffix(".calls")
            builder.ask(MakePlan(device, plain.calls), limit)
    return {
        scheme: builder.ask(MakeQuantisedPlan(device, scheme, plain), limit) if scheme else plain
        for scheme in schemes
    }


def no_reference(case: Case, reason: str, traceback: str | None) -> CrosspathError:
    error = CrosspathError(
        f"{case.recipe.name} does not run in eager PyTorch on {case.device}, so there is "
        f"nothing to compare: {reason}",
        "Check the inputs against forward(); --traceback shows the whole stack.",
    )
    error.add_note(traceback or "")
    return error


def _error_for(case: Case, failure: Failure) -> CrosspathError:
    if failure.status == "unsupported":
        return CrosspathError(f"{failure.reason}.")
    return no_reference(case, failure.reason, failure.traceback)


def one_model(models: Any, settings: Settings, steps: Steps, command: str) -> Recipe:
    recipe, *more = settings.recipes(models)
    if more or settings.device[1:]:
        raise CrosspathError(
            f"{command} takes one model on one device.", "Run it once for each of them."
        )
    if recipe.sizes is not None:
        for step in steps:
            refuse_unknown_params(step, recipe.sizes, [recipe.name])
            with_params(recipe, step)
    return recipe


def plan_with_calls(session: Session, recipe: Recipe, steps: Steps, infer: bool) -> Plan:
    """For `tune` and `export`, which have one model, and no use for one that eager refuses."""
    (device,) = session.settings.device
    case, title = session.settings.case(recipe, known_paths()["eager"], device), recipe.name
    session.progress.show(f"{title} on {device}", "building")
    builder = start_builder(*make_jobs(session, [case], Result))
    sweep = [dict(step) for step in steps] or None
    prepared = prepare_model(builder, [case], session.pool.new_folder(), sweep, SurveyModel(infer))
    (plan,) = prepared.plans.values()
    if isinstance(plan, Failure):
        raise _error_for(case, plan)
    for each in plan.notices:
        if each.code == "eager-raises":
            raise no_reference(case, each.figures["error"], None)
    session.progress.show(f"{title} on {device}", "built", done=True)
    return plan
