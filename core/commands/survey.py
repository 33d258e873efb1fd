"""`survey`: all that the HTML report can show, for one model."""

import os
from dataclasses import replace
from typing import Annotated, Any

from crosspath.base.errors import CrosspathError, NoCalls
from crosspath.commands.portability.command import assess
from crosspath.commands.run.passes import MEASURING_OPTIONS
from crosspath.commands.shapes.command import sweep_specs
from crosspath.engine.command import ModelName, Sweep, command
from crosspath.engine.flags import Flag
from crosspath.engine.model_specs import FORMS
from crosspath.engine.options import SAVING, TRIALS, in_use, read_options, refuse
from crosspath.engine.session import open_session
from crosspath.records.run import Run
from crosspath.runtime.progress import Progress
from crosspath.storage.runs import RUN_FILE

_NOT_FOR_SHAPES = ("ranks", "inputs", "submodule")


@command(*MEASURING_OPTIONS, TRIALS, SAVING, views=("by",))
def survey(
    model: Annotated[ModelName, Flag(FORMS, "MODEL", name="")], sweep: Sweep = None, **options: Any
) -> list[Run]:
    """Gather everything about one model, for --format html.

    Returns runs of `run`, `shapes` (if the model has calls to send) and `portability`.
    """
    settings, swept = read_options(options), []
    specs, out = settings.specs([model]), settings.out
    if out and os.path.exists(out / RUN_FILE):  # noqa: PTH110
        raise CrosspathError(
            f"{out} holds a single run, which would hide a survey's.", "Give --out another folder."
        )
    refuse(options, _NOT_FOR_SHAPES if sweep else (), "--sweep")
    try:  # first, so that a bad sweep costs no wait
        if not in_use(options, _NOT_FOR_SHAPES):
            swept = [sweep_specs(specs, sweep or {}, replace(settings, out=out and out / "shapes"))]
    except NoCalls:
        with Progress(settings.progress, settings.started) as progress:
            progress.say(
                f"{specs[0].name} has no calls to send, so shapes is left out; see --sweep"
            )
    with (
        open_session("run", replace(settings, out=out and out / "run")) as measuring,
        measuring.beside("portability", out and out / "portability") as session,
    ):
        measuring.earlier = swept
        assess(session, specs, measuring)
    return [measuring.run, *swept, session.run]
