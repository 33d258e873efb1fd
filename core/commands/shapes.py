"""`shapes`: send the sequence through each strategy side by side, then time each step alone."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

from crosspath.base.cases import Recipe, refuse_unknown_params
from crosspath.base.errors import CrosspathError
from crosspath.base.records import RAN, Run, ShapesResult, Step
from crosspath.commands.registry import Models, Sweep, command
from crosspath.engine.comparison import Comparison, Passes, compare
from crosspath.engine.jobs import Job, compile_with, make_cases, make_jobs, note
from crosspath.engine.paths import choose_strategies
from crosspath.engine.recipes import with_params
from crosspath.engine.rounding import explain_rounding
from crosspath.engine.session import open_session
from crosspath.engine.settings import Settings, read_options
from crosspath.engine.timing import time_in_rounds
from crosspath.reports import shapes_page
from crosspath.reports.pages import Page
from crosspath.runtime.requests import sweeping

NOT_FOR_SHAPES = ("ranks", "inputs", "submodule")
_SECONDS_A_STEP = 0.4


@command(
    ShapesResult,
    Page(shapes_page.page, ("steps", "step_")),
    without=(*NOT_FOR_SHAPES, "warm_cache", "locate", "stress", "all_trials"),
)
def shapes(models: Models, sweep: Sweep = None, **options: Any) -> Run:
    """What does each path do when shapes change?"""
    settings = read_options(options)
    return sweep_recipes(settings.recipes(models), sweep or {}, settings)


def sweep_recipes(
    recipes: Sequence[Recipe], sweep: Mapping[str, Sequence[Any]], settings: Settings
) -> Run:
    cases = make_cases(recipes, settings, lambda _: choose_strategies(settings.paths))
    steps = sweep_steps(sweep)
    for recipe, step in itertools.product(recipes, steps):
        if recipe.sizes is not None:
            refuse_unknown_params(step, recipe.sizes, [recipe.name])
            with_params(recipe, step)
    with open_session("shapes", settings) as session:
        jobs = make_jobs(session, cases, ShapesResult)
        for job in jobs:
            job.row.strategy = job.case.path.strategy
        measure: list[Any] = [_time_steps, partial(explain_rounding, first=_send_calls)]
        compare(session, jobs, Passes[Any](_send_calls, measure, [_set_prices], steps))
    return session.run


def sweep_steps(sweep: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Keys with equally many values move together; otherwise every combination is a step."""
    for key, values in sweep.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise CrosspathError(f"--sweep {key} has no values.", f"Write it as {key}=16,32,64.")
    in_step = len({len(values) for values in sweep.values()}) <= 1
    rows = zip(*sweep.values(), strict=True) if in_step else itertools.product(*sweep.values())
    return [dict(zip(sweep, row, strict=True)) for row in rows]


def _send_calls(job: Job[ShapesResult]) -> None:
    row, model = job.row, job.plan.model
    row.steps, row.dynamic_axes = (
        [Step(label=name) for name in model.step_labels],
        model.dynamic_axes,
    )
    compile_with(job, sweeping.Sweep(job.plan))
    row.compile_overlapped = job.overlapped


def _time_steps(comparison: Comparison[ShapesResult]) -> None:
    for index, label in enumerate(comparison.jobs[0].plan.model.step_labels):
        comparison.show(f"timing {label}")
        steady = [job for job in comparison.alive if "latency_ms" not in job.row.missing]
        ran = [job for job in steady if (s := job.row.steps[index]).status in RAN and not s.raised]
        for job, timed in time_in_rounds(ran, _SECONDS_A_STEP, index).items():
            step = job.row.steps[index]
            step.samples_ms, step.latency_ms = timed.samples_ms, timed.latency_ms
            note(job.row, *(each for each in timed.notices if not job.row.notice(each.code)))
        comparison.session.save()


def _set_prices(comparison: Comparison[ShapesResult]) -> None:
    rows = [job.row for job in comparison.jobs]
    statics = {
        (row.compiler, row.quantize): row for row in reversed(rows) if row.strategy == "static"
    }
    for row in rows:
        if row.compiles is None:
            row.missing["compiles"] = f"the row is {row.status}"
        if (static := statics.get((row.compiler, row.quantize))) and static is not row:
            row.price = None if row.disturbed else _price(row, static)
            if row.price is None:
                row.missing["price"] = (
                    "the timing was disturbed"
                    if row.disturbed
                    else f"no step was right and timed on {static.path} too"
                )


def _price(row: ShapesResult, static: ShapesResult) -> float | None:
    ratios = [
        ours.latency_ms.median / theirs.latency_ms.median
        for ours, theirs in zip(row.steps, static.steps, strict=True)
        if ours.latency_ms and theirs.latency_ms
        if all(step.status == "ok" and not step.fell_back for step in (ours, theirs))
    ]
    return geometric_mean(ratios) if ratios else None
