"""`shapes`: send the sequence through each strategy side by side, then time each step alone."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

from crosspath.commands.shapes.records import SendSweep, ShapesResult
from crosspath.engine.command import Models, Sweep, command
from crosspath.engine.flags import sweep_steps
from crosspath.engine.jobs import Job, compile_with, make_cases, make_jobs, note
from crosspath.engine.model_specs import with_params
from crosspath.engine.options import (
    COMPILING,
    DEVICE,
    MODEL,
    PATHS,
    SAVING,
    TIMING,
    Settings,
    read_options,
)
from crosspath.engine.path_registry import choose_strategies
from crosspath.engine.rounding import explain_rounding
from crosspath.engine.schedule import Comparison, Passes, compare
from crosspath.engine.session import open_session
from crosspath.engine.timing import time_in_rounds
from crosspath.records.case import ModelSpec, refuse_unknown_params
from crosspath.records.checks import RAN, Step
from crosspath.records.run import Run

_SECONDS_A_STEP = 0.4


@command(
    MODEL.plus("train"),
    DEVICE.plus("autocast", "quantize"),
    PATHS,
    COMPILING.plus("compile_options", "memory"),
    TIMING,
    SAVING.plus("shard", "resume"),
)
def shapes(models: Models, sweep: Sweep = None, **options: Any) -> Run:
    """What does each path do when shapes change?"""
    settings = read_options(options)
    return sweep_specs(settings.specs(models), sweep or {}, settings)


def sweep_specs(
    specs: Sequence[ModelSpec], sweep: Mapping[str, Sequence[Any]], settings: Settings
) -> Run:
    cases = make_cases(specs, settings, lambda _: choose_strategies(settings.paths))
    steps = sweep_steps(sweep)
    for spec, step in itertools.product(specs, steps):
        if spec.sizes is not None:
            refuse_unknown_params(step, spec.sizes, [spec.name])
            with_params(spec, step)
    with open_session("shapes", settings) as session:
        jobs = make_jobs(session, cases, ShapesResult)
        for job in jobs:
            job.row.strategy = job.case.path.strategy
        measure: list[Any] = [_time_steps, partial(explain_rounding, first=_send_calls)]
        compare(session, jobs, Passes[Any](_send_calls, measure, [_set_prices], steps))
    return session.run


def _send_calls(job: Job[ShapesResult]) -> None:
    row, model = job.row, job.artifacts.model
    row.sweep.steps = [Step(label=name) for name in model.step_labels]
    row.dynamic_axes = model.dynamic_axes
    compile_with(job, SendSweep(job.artifacts))
    row.compile_overlapped = job.overlapped


def _time_steps(comparison: Comparison[ShapesResult]) -> None:
    for index, label in enumerate(comparison.jobs[0].artifacts.model.step_labels):
        comparison.show(f"timing {label}")
        steady = [job for job in comparison.alive if "latency_ms" not in job.row.missing]
        ran = [
            job
            for job in steady
            if (s := job.row.sweep.steps[index]).status in RAN and not s.raised
        ]
        for job, timed in time_in_rounds(ran, _SECONDS_A_STEP, index).items():
            step = job.row.steps[index]
            (timing,) = timed.records
            step.samples_ms, step.latency_ms = timing.samples_ms, timing.latency_ms
            note(job.row, *(each for each in timed.notices if not job.row.notice(each.code)))
        comparison.session.save()


def _set_prices(comparison: Comparison[ShapesResult]) -> None:
    rows = [job.row for job in comparison.jobs]
    statics = {
        (row.compiler, row.quantize): row for row in reversed(rows) if row.strategy == "static"
    }
    for row in rows:
        if row.sweep.compiles is None:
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
        for ours, theirs in zip(row.sweep.steps, static.sweep.steps, strict=True)
        if ours.latency_ms and theirs.latency_ms
        if all(step.status == "ok" and not step.fell_back for step in (ours, theirs))
    ]
    return geometric_mean(ratios) if ratios else None
