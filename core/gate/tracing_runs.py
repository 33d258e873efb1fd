"""Traces many models at once, each in a worker of its own."""

from collections.abc import Sequence
from typing import Any

from crosspath.measure.building import ask_to_build, refuse_unused_params
from crosspath.measure.plans import Model
from crosspath.models.workload.recipe import Recipe
from crosspath.records import BreaksResult, Run
from crosspath.session import Session, open_session
from crosspath.settings import Settings
from crosspath.workers.messages import Failure


def find_breaks(recipes: Sequence[Recipe], settings: Settings) -> Run:
    with open_session("breaks", settings) as session:
        trace_all(session, recipes, BreaksResult, "find_breaks")
    return session.run


def trace_all(
    session: Session, recipes: Sequence[Recipe], kind: type[BreaksResult], method: str, *more: Any
) -> None:
    """Fills the run with a row for each model on each device, by the Tracer's `method`."""
    settings, crew = session.settings, session.crew
    work = [
        (recipe, kind(model=recipe.name, path="dynamo", device=device, dtype=""))
        for recipe in recipes
        for device in settings.devices
    ]
    session.run.results = [row for _, row in work]

    def trace(item: tuple[Recipe, BreaksResult]) -> Model:
        recipe, row = item
        title = f"{recipe.name} on {row.device}"
        session.progress.show(title, "tracing")
        worker = crew.spawn("crosspath.gate.tracer:Tracer", recipe, row.device, settings)
        model = ask_to_build(session, worker, recipe, method == "check")
        model.describe(row, settings)
        try:
            vars(row).update(vars(worker.ask(method, row, *more, timeout=settings.timeout)))
        except Failure as failure:
            crew.raise_if_stopped()
            failure.mark(row)
            row.missing = dict.fromkeys(("graphs", "breaks"), "tracing did not finish")
        worker.close()
        session.progress.show(title, "traced" if row.status == "ok" else row.status, done=True)
        session.save()
        return model

    refuse_unused_params(session, crew.each(trace, work, settings.jobs))
