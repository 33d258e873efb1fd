"""The commands as Python functions. Options are the flags' names; see `Options`."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from crosspath.errors import CrosspathError
from crosspath.gate.checking import check_models
from crosspath.gate.tracing_runs import find_breaks
from crosspath.listing import runner as listing
from crosspath.lock_in.runner import assess
from crosspath.measure.runner import run_recipes
from crosspath.records import Run
from crosspath.settings import Options, read_options
from crosspath.surveying import survey_recipe
from crosspath.sweep.runner import sweep_recipes

if TYPE_CHECKING:
    from torch import nn

ModelName = str | os.PathLike[str]
ModelNames = ModelName | Sequence[ModelName]


def run(models: ModelNames, **options: Unpack[Options]) -> Run:
    """Compiles each model every way, checks each result and times it.

    Raises CrosspathError for bad input. A path that fails is a row, not an exception.
    """
    settings = read_options(options)
    return run_recipes(settings.recipes(models), settings)


def compare(
    module: "nn.Module",
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Run:
    """`run` for a live module, on the device that it is on. The workers get copies of it."""
    from crosspath.models.workload.live import device_of, live_workload, shipped

    workload = live_workload(module, args, kwargs)
    options["device"] = options.get("device") or device_of(workload)
    settings = read_options(options)
    with shipped(workload, settings.params) as recipe:
        return run_recipes(settings.applied_to([recipe]), settings)


def breaks(models: ModelNames, **options: Unpack[Options]) -> Run:
    """Traces one call of each model with Dynamo, compiling no kernel, and lists its breaks."""
    settings = read_options(options)
    return find_breaks(settings.recipes(models), settings)


def shapes(
    models: ModelNames,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    **options: Unpack[Options],
) -> Run:
    """Sends one sequence of calls through each path's ways of meeting new shapes."""
    settings = read_options(options)
    return sweep_recipes(settings.recipes(models), sweep or {}, settings)


def kernels(
    models: ModelNames, *, target: str | Sequence[str] | None = None, **options: Unpack[Options]
) -> Run:
    """Lists each path's kernels with their code: Inductor's, unless `paths` says otherwise.

    With a `target` such as "sm_90", they are generated for that chip and not run. A stored run
    can stand in for the models.
    """
    settings = read_options(options)
    stored = listing.stored_run(models)
    if target is not None and (stored or options.get("device")):
        other = "a stored run" if stored else "--device"
        raise CrosspathError(f"--target does not go with {other}.", "Leave one of them out.")
    if stored:
        return listing.from_stored("kernels", stored, settings)
    recipes = settings.recipes(models)
    if target is not None:
        return listing.generate_kernels(recipes, target, settings)
    return listing.list_kernels(recipes, settings)


def fusion(models: ModelNames, **options: Unpack[Options]) -> Run:
    """Every compiler's kernels, to be shown as a map of the model's lines."""
    settings = read_options(options)
    if stored := listing.stored_run(models):
        return listing.from_stored("fusion", stored, settings)
    return listing.map_fusion(settings.recipes(models), settings)


def portability(models: ModelNames, **options: Unpack[Options]) -> Run:
    """Answers, with evidence, how tied each model is to one vendor."""
    settings = read_options(options)
    return assess(settings.recipes(models), settings)


def survey(
    model: ModelName, sweep: Mapping[str, Sequence[Any]] | None = None, **options: Unpack[Options]
) -> list[Run]:
    """Runs of `run`, `shapes` (if the model has calls to send) and `portability`, for `report`."""
    settings = read_options(options)
    settings.refuse_clash("survey")
    return survey_recipe(settings.recipes([model])[0], sweep or {}, settings)


def check(
    models: ModelNames | None = None,
    *,
    update: bool = False,
    baseline: str | os.PathLike[str] | None = None,
    gates: str | Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Run:
    """Compares with the baseline, or writes it. `Run.passed` is the verdict.

    What is not given here comes from `[tool.crosspath]` in the nearest pyproject.toml.
    """
    return check_models(models, update, baseline, gates, options)
