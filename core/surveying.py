"""`survey`: all that the HTML report can show, for one model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from crosspath.errors import CrosspathError
from crosspath.lock_in.runner import PortabilityContest, conclude
from crosspath.measure.runner import run_recipes
from crosspath.models.workload.recipe import Recipe
from crosspath.progress import Progress
from crosspath.records import Run
from crosspath.session import open_session
from crosspath.settings import Settings
from crosspath.store import RUN_FILE
from crosspath.sweep.runner import sweep_recipes
from crosspath.sweep.traces import NoCalls

Sweep = Mapping[str, Sequence[Any]]


def survey_recipe(recipe: Recipe, sweep: Sweep, settings: Settings) -> list[Run]:
    """One compile of each path gives the latencies, kernels, breaks and portability's evidence."""
    if settings.out and os.path.exists(settings.out / RUN_FILE):  # noqa: PTH110
        raise CrosspathError(
            f"{settings.out} holds a single run, which would hide a survey's.",
            "Give --out another folder.",
        )

    def into(name: str) -> Settings:
        return replace(settings, out=settings.out and settings.out / name)

    swept = _sweep(recipe, sweep, into("shapes"))  # first, so that a bad sweep costs no wait
    measured = run_recipes([recipe], into("run"), PortabilityContest)
    with open_session("portability", into("portability")) as session:
        session.run.results = conclude(measured, [recipe], settings)
    return [measured, *swept, session.run]


def _sweep(recipe: Recipe, sweep: Sweep, settings: Settings) -> list[Run]:
    """Nothing, where no sweep was asked for and none can be made."""
    if settings.clash("shapes") and not sweep:
        return []
    try:
        return [sweep_recipes([recipe], sweep, settings)]
    except NoCalls:
        with Progress(settings.progress, settings.started) as progress:
            progress.say(f"{recipe.name} has no calls to send, so shapes is left out; see --sweep")
        return []
