"""`run`: each path's verdict, latency, kernels and memory, set against eager's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from crosspath.base.cases import Recipe
from crosspath.base.errors import CrosspathError
from crosspath.base.records import Run, RunResult
from crosspath.commands.against import run_against
from crosspath.commands.live import sent_to_workers
from crosspath.commands.registry import Models, command
from crosspath.engine import comparison
from crosspath.engine.flags import Flag
from crosspath.engine.jobs import make_cases, make_jobs
from crosspath.engine.passes import usual_passes
from crosspath.engine.paths import choose_paths
from crosspath.engine.session import open_session
from crosspath.engine.settings import Settings, read_options, refuse
from crosspath.reports import run_page
from crosspath.reports.pages import Page

if TYPE_CHECKING:
    from torch import nn


_AGAINST = Flag("Time this commit beside the working tree, and report what changed.", "REF")
_AGAINST_PYTHON = Flag("The same, for this interpreter's packages.", "PYTHON")


@command(RunResult, Page(run_page.page))
def run(
    models: Models,
    *,
    against: Annotated[str | None, _AGAINST] = None,
    against_python: Annotated[str | os.PathLike[str] | None, _AGAINST_PYTHON] = None,
    **options: Any,
) -> Run:
    """Which path is right, and which is fastest?

    Raises CrosspathError for bad input. A path that fails is a row, not an exception.
    With `against` or `against_python`, the answer is that of `diff`.
    """
    settings = read_options(options)
    recipes = settings.recipes(models)
    if against is None and against_python is None:
        return compare_paths("run", recipes, settings, usual_passes())
    if "" in (against, against_python):
        raise CrosspathError("--against is empty.", "Name a commit or an interpreter.")
    refuse(options, ["resume"], "--against")
    python = os.fspath(against_python) if against_python else None
    return run_against(recipes, replace(settings, all_trials=True), against, python)


def compare(
    module: "nn.Module", args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Run:
    """`run` for a live module, on the device that it is on. The workers get copies of it."""
    with sent_to_workers(module, args, kwargs, None, options) as (recipes, settings):
        return compare_paths("run", recipes, settings, usual_passes())


def compare_paths(
    name: str, recipes: Sequence[Recipe], settings: Settings, passes: comparison.Passes[RunResult]
) -> Run:
    cases = make_cases(recipes, settings, partial(choose_paths, settings.paths))
    with open_session(name, settings) as session:
        comparison.compare(session, make_jobs(session, cases, RunResult), passes)
    return session.run
