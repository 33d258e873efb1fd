"""`tune`: search within a budget, confirm the winner, and hand it over."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from crosspath.base.cases import PathInfo
from crosspath.base.errors import CrosspathError, one_of
from crosspath.base.records import Run
from crosspath.base.tuning import TuneResult
from crosspath.commands.registry import ModelName, Models, Sweep, command
from crosspath.commands.shapes import sweep_steps
from crosspath.commands.tune import final, resuming
from crosspath.commands.tune.budget import Budget
from crosspath.commands.tune.candidates import Candidate, Planner
from crosspath.commands.tune.changes import Situation
from crosspath.commands.tune.choosing import GOALS, Judge
from crosspath.commands.tune.field import Field
from crosspath.commands.tune.search import Search
from crosspath.engine.flags import Flag, positive
from crosspath.engine.paths import choose_paths, known_paths
from crosspath.engine.prepare import one_model, plan_with_calls
from crosspath.engine.session import open_session
from crosspath.engine.settings import read_options, refuse
from crosspath.engine.shipping import to_ship
from crosspath.reports import tune_page
from crosspath.reports.pages import Page
from crosspath.storage.export_folder import refuse_other_files

USUAL_BUDGET_S = 300.0
# In the order in which they are first tried.
_USUAL_PATHS = ("inductor", "eager", "onnx", "inductor:aot", "xla")
_BUDGET = Flag(f"How long it may take. Default: {USUAL_BUDGET_S:g}.", "SECONDS", float)
_ALLOW_ERROR = Flag("Admit lower precisions whose relative error is within this.", "E", float)
_TO = Flag("Export the winner to this folder.", "DIR", Path)
_FOR = Flag("latency, or throughput: the time of calls back to back.", "GOAL", name="--for")
# It finds the first three for itself.
_NOT_FOR_TUNE = (
    "compile_options",
    "autocast",
    "quantize",
    "ranks",
    "locate",
    "warm_cache",
    "shard",
)


@command(TuneResult, Page(tune_page.page), without=_NOT_FOR_TUNE)
def tune(
    models: Models,
    budget: Annotated[float | None, _BUDGET] = None,
    allow_error: Annotated[float | None, _ALLOW_ERROR] = None,
    to: Annotated[ModelName | None, _TO] = None,
    for_: Annotated[str | None, _FOR] = None,
    sweep: Sweep = None,
    **options: Any,
) -> Run:
    """What is the fastest configuration that is right?

    One row has `chosen` set, unless none could be verified.
    """
    settings, steps = replace(read_options(options), all_trials=True), sweep_steps(sweep or {})
    seconds = positive(USUAL_BUDGET_S if budget is None else budget, "--budget")
    allowed = None if allow_error is None else positive(allow_error, "--allow-error")
    judge, folder = Judge(one_of(GOALS, for_ or GOALS[0], "goal")), Path(to) if to else None
    recipe, device = one_model(models, settings, steps, "tune"), settings.device[0]
    recipe = to_ship(recipe) if folder else recipe
    paths = list(dict.fromkeys(choose_paths(settings.paths or _usual_paths(recipe.train), device)))
    if folder:
        refuse(options, ("train",), "--to")
        refuse_other_files(folder, settings.out)
    baselines = [Candidate(known_paths()[name]) for name in ("inductor", "eager")]
    default = settings.case(recipe, baselines[0].path, device)
    time = Budget(settings.started, seconds, settings.jobs, bool(folder))
    with open_session("tune", settings) as session:
        plan = plan_with_calls(session, recipe, steps, infer=bool(folder))
        model, survey = plan.model, plan.survey
        about = session.run.environment["tuning"] = {
            "model": [recipe.name, model.fingerprint],
            "sources": model.sources,
            "calls": survey.labels,
            "allow_error": allowed,
            "for": judge.goal,
            "exports": bool(folder),
            "budget_s": seconds,
        }
        field = Field(session, plan, default, allowed, bool(folder))

        def default_row() -> TuneResult:
            return field.rows.get(baselines[0]) or TuneResult(
                model="", path="", device="", dtype=""
            )

        at = Situation(default, model.dtype, survey, bool(allowed), bool(folder), default_row)
        planner = Planner(paths, at, judge)
        _take_up(field, planner, [*paths, *(each.path for each in baselines)])
        try:
            about["untried"] = Search(field, planner, judge, time, baselines).run()
            final.decide(field, judge, time, folder)
        except KeyboardInterrupt:
            _say_how_to_go_on(field)
            raise
        about["took_s"] = seconds - time.left_s
    if folder and not any(row.exported for row in session.run.results):
        raise _nothing_exported(session.run)
    return session.run


def _usual_paths(trains: bool) -> tuple[str, ...]:
    return tuple(name for name in _USUAL_PATHS if not (trains and name in ("onnx", "inductor:aot")))


def _take_up(field: Field, planner: Planner, paths: list[PathInfo]) -> None:
    by_name = {path.name: path for path in paths}
    for row in resuming.earlier_rows(field.session):
        if candidate := planner.candidate(by_name[row.base_path], row.changes):
            field.add(candidate, row)


def _say_how_to_go_on(field: Field) -> None:
    session = field.session
    if (out := session.settings.out) and any(row.chosen for row in session.run.results):
        session.progress.say(tune_page.standing(session.run.results))
        session.progress.say(f"to go on, add: --resume --out {shlex.quote(str(out))}")


def _nothing_exported(run: Run) -> CrosspathError:
    reasons = (
        f"{row.path}: {row.missing.get('exported') or row.reason}"
        for row in run.results
        if row.is_default or "exported" in row.missing
    )
    return CrosspathError(
        f"no candidate could be verified and exported ({'; '.join(reasons)}).",
        "`crosspath report` shows each one, if the run was saved.",
    )
