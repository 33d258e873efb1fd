"""`survey`: all that the HTML report can show, for one model."""

import os
from dataclasses import replace
from typing import Annotated, Any

from crosspath.base.errors import CrosspathError, NoCalls
from crosspath.base.records import Run
from crosspath.commands.portability.command import assess
from crosspath.commands.registry import ModelName, Sweep, command
from crosspath.commands.shapes import NOT_FOR_SHAPES, sweep_recipes
from crosspath.engine.flags import Flag
from crosspath.engine.recipes import FORMS
from crosspath.engine.session import open_session
from crosspath.engine.settings import in_use, read_options, refuse
from crosspath.runtime.progress import Progress
from crosspath.storage.runs import RUN_FILE


@command(None, None, without=("shard", "resume"), views=("by",))
def survey(
    model: Annotated[ModelName, Flag(FORMS, "MODEL", name="")], sweep: Sweep = None, **options: Any
) -> list[Run]:
    """Gather everything about one model, for --format html.

    Returns runs of `run`, `shapes` (if the model has calls to send) and `portability`.
    """
    settings, swept = read_options(options), []
    recipes, out = settings.recipes([model]), settings.out
    if out and os.path.exists(out / RUN_FILE):  # noqa: PTH110
        raise CrosspathError(
            f"{out} holds a single run, which would hide a survey's.", "Give --out another folder."
        )
    refuse(options, NOT_FOR_SHAPES if sweep else (), "--sweep")
    try:  # first, so that a bad sweep costs no wait
        if not in_use(options, NOT_FOR_SHAPES):
            swept = [
                sweep_recipes(recipes, sweep or {}, replace(settings, out=out and out / "shapes"))
            ]
    except NoCalls:
        with Progress(settings.progress, settings.started) as progress:
            progress.say(
                f"{recipes[0].name} has no calls to send, so shapes is left out; see --sweep"
            )
    with (
        open_session("run", replace(settings, out=out and out / "run")) as measuring,
        measuring.beside("portability", out and out / "portability") as session,
    ):
        measuring.earlier = swept
        assess(session, recipes, measuring)
    return [measuring.run, *swept, session.run]
