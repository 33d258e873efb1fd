"""`shapes`: send the sequence through each strategy side by side, then time each step alone."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

from crosspath.errors import CrosspathError
from crosspath.measure import stats
from crosspath.measure.contest import Contest, Entrant, hold_contests
from crosspath.measure.plans import Plan
from crosspath.measure.timing import Runner, time_in_rounds
from crosspath.models.workload.recipe import Recipe, refuse_unknown_params, with_params
from crosspath.paths.registry import PathInfo, choose_strategies
from crosspath.records import RAN, Run, ShapesResult, Step
from crosspath.settings import Settings

_SECONDS_A_STEP = 0.4


def sweep_recipes(
    recipes: Sequence[Recipe], sweep: Mapping[str, Sequence[Any]], settings: Settings
) -> Run:
    choose_strategies(settings.paths)
    steps = sweep_steps(sweep)
    for recipe, step in itertools.product(recipes, steps):
        if recipe.sizes is not None:
            refuse_unknown_params(step, recipe.sizes, [recipe.name])
            with_params(recipe, step)
    builder = ("crosspath.sweep.builder:SweepBuilder", steps)
    return hold_contests("shapes", SweepContest, recipes, settings, builder)


def sweep_steps(sweep: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Keys with equally many values move together; otherwise every combination is a step."""
    for key, values in sweep.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise CrosspathError(f"--sweep {key} has no values.", f"Write it as {key}=16,32,64.")
    in_step = len({len(values) for values in sweep.values()}) <= 1
    rows = zip(*sweep.values(), strict=True) if in_step else itertools.product(*sweep.values())
    return [dict(zip(sweep, row, strict=True)) for row in rows]


class SweepContest(Contest[ShapesResult]):
    job = "crosspath.sweep.trial:SweepTrial"

    def choose(self, device: str) -> dict[str, PathInfo]:
        return choose_strategies(self.settings.paths)

    def new_row(self, path: PathInfo, /, **key: Any) -> ShapesResult:
        return ShapesResult(**key, strategy=path.strategy)

    def describe(self, plan: Plan) -> None:
        super().describe(plan)
        for row in self.rows.values():
            row.steps = [Step(label=label) for label in plan.model.step_labels]
            row.dynamic_axes = plan.model.dynamic_axes

    def measure(self, entrants: list[Entrant[ShapesResult]], plan: Plan, interleaved: bool) -> None:
        for index, label in enumerate(plan.model.step_labels):
            self.session.progress.show(self.title, f"timing {label}")
            timed = [
                entrant
                for entrant in entrants
                if entrant.alive and entrant.row.steps[index].status in RAN
                if "latency_ms" not in entrant.row.missing
            ]
            runners = [
                Runner(e.worker, e.row.steps[index].samples_ms, partial(self.drop, e))
                for e in timed
            ]
            disturbance = time_in_rounds(runners, self.settings, plan, _SECONDS_A_STEP, index)
            for entrant in timed:
                step = entrant.row.steps[index]
                step.latency_ms = stats.latency_if_steady(step.samples_ms)
                if disturbance and not entrant.row.disturbed:
                    entrant.row.warnings.append(disturbance)
            self.session.save()

    def conclude(self) -> None:
        rows = self.rows.values()
        statics = {row.path.partition(":")[0]: row for row in rows if row.strategy == "static"}
        for row in rows:
            if row.compiles is None:
                row.missing["compiles"] = f"the row is {row.status}"
            static = statics.get(row.path.partition(":")[0])
            if static and static is not row:
                row.price = _price(row, static)
                if row.price is None:
                    row.missing["price"] = f"no step was right and timed on {static.path} too"


def _price(row: ShapesResult, static: ShapesResult) -> float | None:
    ratios = [
        ours.latency_ms.median / theirs.latency_ms.median
        for ours, theirs in zip(row.steps, static.steps, strict=True)
        if ours.latency_ms and theirs.latency_ms
        if all(step.status == "ok" and not step.fell_back for step in (ours, theirs))
    ]
    return geometric_mean(ratios) if ratios else None
