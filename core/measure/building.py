"""Builds every model before anything compiles, so that bad input is found first."""

from collections.abc import Sequence
from typing import Any

from crosspath.errors import CrosspathError
from crosspath.measure.plans import Model, Plan
from crosspath.models.workload.recipe import Recipe, refuse_unknown_params
from crosspath.session import Session
from crosspath.suites import FINISHED
from crosspath.workers.messages import Failure
from crosspath.workers.worker import START_LIMIT_S, Worker

# A short --timeout is meant for the compilers; the model still has to be built and checked.
_SHORTEST_LIMIT_S = 60.0


def build_plans(
    session: Session, recipes: Sequence[Recipe], job: str, *job_arguments: Any
) -> list[Plan]:
    """A plan for each model on each device. `job` names a Builder."""
    settings, crew = session.settings, session.crew

    def spawn(recipe: Recipe) -> Worker:
        return crew.spawn(job, recipe, settings, *job_arguments)

    def build(recipe: Recipe) -> list[Plan]:
        session.progress.show(recipe.name, "building")
        folder, plans = crew.new_folder(), []
        snapshot, worker = folder / "snapshot.pt", spawn(recipe)
        model = ask_to_build(session, worker, recipe, snapshot)
        for number, device in enumerate(settings.devices):
            session.progress.show(recipe.name, f"computing the reference on {device}")
            reference = folder / f"reference-{number}.pt"
            try:
                plans.append(worker.ask("plan", device, reference, timeout=_limit(session, recipe)))
            except Failure as failure:
                plans.append(Plan(model, device, snapshot, reference, failure))
                if device != settings.devices[-1]:
                    worker.close()
                    worker = spawn(recipe)
                    ask_to_build(session, worker, recipe, snapshot)
        worker.close()
        session.progress.show(recipe.name, "built", done=True)
        return plans

    # On a GPU, models take turns: each would count the others' memory and load as foreign.
    jobs = settings.jobs if settings.devices == ("cpu",) else 1
    plans = [plan for built in crew.each(build, recipes, jobs) for plan in built]
    refuse_unused_params(session, [plan.model for plan in plans])
    if all(plan.failure for plan in plans) and not session.run.environment.get(FINISHED):
        raise _no_answer(plans[0])
    return plans


def ask_to_build(session: Session, worker: Worker, recipe: Recipe, *arguments: Any) -> Model:
    try:
        return worker.ask("build", *arguments, timeout=_limit(session, recipe))
    except Failure as failure:
        error = CrosspathError(
            f"{recipe.name} could not be built: {failure.reason}.",
            "Check that it builds in plain Python; --traceback shows more.",
        )
        error.add_note(failure.traceback or "")
        raise error from None


def refuse_unused_params(session: Session, models: Sequence[Model]) -> None:
    used = {key for model in models for key in model.params}
    # The model that takes a key may be in another shard, or finished already.
    is_part = session.settings.shard or session.run.environment.get(FINISHED)
    if not (used >= session.settings.params.keys() or is_part):
        known = [*used, *(key for model in models for key in model.recipe.sizes or ())]
        names = list(dict.fromkeys(model.recipe.name for model in models))
        refuse_unknown_params(session.settings.params, known, names)


def _limit(session: Session, recipe: Recipe) -> float:
    downloads = recipe.kind == "hf"
    return max(session.settings.timeout, 6 * START_LIMIT_S if downloads else _SHORTEST_LIMIT_S)


def _no_answer(plan: Plan) -> CrosspathError:
    assert plan.failure
    if plan.failure.status == "unsupported":
        return CrosspathError(f"{plan.failure.reason}.")
    error = CrosspathError(
        f"{plan.model.recipe.name} does not run in eager PyTorch on {plan.device}, so there is "
        f"nothing to compare: {plan.failure.reason}",
        "Check the inputs against forward(); --traceback shows the whole stack.",
    )
    error.add_note(plan.failure.traceback or "")
    return error
