"""`tune`: search within a budget, confirm the winner, and hand it over."""

import math
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from crosspath.base.errors import CrosspathError, one_of
from crosspath.commands.export.folder import for_export, refuse_other_files
from crosspath.commands.tune import confirm
from crosspath.commands.tune.budget import Budget
from crosspath.commands.tune.knobs import SearchContext
from crosspath.commands.tune.planner import Candidate, Planner
from crosspath.commands.tune.pool import CandidatePool
from crosspath.commands.tune.ranking import GOALS, Ranking
from crosspath.commands.tune.records import TuneResult
from crosspath.commands.tune.search import Search
from crosspath.commands.tune.startup import tune_startup
from crosspath.engine.command import ModelName, Models, Sweep, command
from crosspath.engine.flags import Flag, positive, sweep_steps
from crosspath.engine.options import (
    COMPILING,
    DEVICE,
    MODEL,
    PATHS,
    SAVING,
    TIMING,
    TRIALS,
    read_options,
    refuse,
)
from crosspath.engine.path_registry import choose_paths, known_paths
from crosspath.engine.prepare import one_model, prepare_with_calls
from crosspath.engine.resume import WORTH_A_RETRY, run_to_resume
from crosspath.engine.session import Session, open_session
from crosspath.records.path_info import DEFAULT_PATH, EAGER, PathInfo
from crosspath.records.run import Run
from crosspath.reports.pages.tune import standing

USUAL_BUDGET_S = 300.0
_BUDGET = Flag(f"How long it may take. Default: {USUAL_BUDGET_S:g}.", "SECONDS", float)
_ALLOW_ERROR = Flag("Admit lower precisions whose relative error is within this.", "E", float)
_MAX_MEMORY = Flag(
    "The most that the model and a call may need. It tries recomputing too.", "GB", float
)
_TO = Flag("Export the winner to this folder.", "DIR", Path)
_FOR = Flag(
    "latency; throughput, the time of calls back to back; or startup, to the first result.",
    "GOAL",
    name="--for",
)


@command(
    MODEL.plus("inputs", "submodule", "train"),
    DEVICE,
    PATHS,
    COMPILING.plus("memory"),
    TRIALS,
    TIMING,
    SAVING.plus("resume"),
)
def tune(
    models: Models,
    budget: Annotated[float | None, _BUDGET] = None,
    allow_error: Annotated[float | None, _ALLOW_ERROR] = None,
    to: Annotated[ModelName | None, _TO] = None,
    for_: Annotated[str | None, _FOR] = None,
    sweep: Sweep = None,
    max_memory: Annotated[float | None, _MAX_MEMORY] = None,
    **options: Any,
) -> Run:
    """What is the fastest configuration that is right?

    One row has `chosen` set, unless none could be verified.
    """
    settings, steps = replace(read_options(options), all_trials=True), sweep_steps(sweep or {})
    seconds = positive(USUAL_BUDGET_S if budget is None else budget, "--budget")
    allowed = None if allow_error is None else positive(allow_error, "--allow-error")
    limit = None if max_memory is None else math.ceil(1e9 * positive(max_memory, "--max-memory"))
    ranking, folder = Ranking(one_of(GOALS, for_ or GOALS[0], "goal")), Path(to) if to else None
    is_for_startup = ranking.goal == "startup"
    if is_for_startup:
        refuse(options, ("cache", "resume"), "--for startup")
        for flag, given in (("--to", folder), ("--allow-error", allowed), ("--max-memory", limit)):
            if given:
                raise CrosspathError(
                    f"{flag} does not go with --for startup.", f"Leave {flag} out."
                )
        # The environment's cache would make a cold start warm.
        settings = replace(settings, cache=None)
    spec, device = one_model(models, settings, steps, "tune"), settings.device[0]
    spec = for_export(spec) if folder else spec
    paths = list(dict.fromkeys(choose_paths(settings.paths or _usual_paths(spec.train), device)))
    if is_for_startup and settings.paths and (lacking := [p.name for p in paths if not p.remedies]):
        able = ", ".join(name for name, path in known_paths().items() if path.remedies)
        raise CrosspathError(f"{lacking[0]} has no lines for start-up.", f"These have: {able}.")
    if folder:
        refuse(options, ("train",), "--to")
        refuse_other_files(folder, settings.out)
    baselines = [Candidate(known_paths()[name]) for name in (DEFAULT_PATH, EAGER)]
    default = settings.case(spec, baselines[0].path, device)
    time = Budget(settings.started, seconds, settings.jobs, bool(folder))
    with open_session("tune", settings) as session:
        artifacts = prepare_with_calls(session, spec, steps, infer=bool(folder))
        model, traits = artifacts.model, artifacts.traits
        about = session.run.environment["tuning"] = {
            "model": [spec.name, model.fingerprint],
            "sources": model.sources,
            "calls": traits.labels,
            "allow_error": allowed,
            "max_memory_bytes": limit,
            "for": ranking.goal,
            "exports": bool(folder),
            "budget_s": seconds,
        }
        if is_for_startup:
            untried = tune_startup(session, artifacts, default, paths, time)
            about |= {"untried": len(untried), "untried_candidates": untried}
        else:
            pool = CandidatePool(session, artifacts, default, allowed, bool(folder), limit)
            default_row = partial(_row_so_far, pool, baselines[0])
            at = SearchContext(
                default,
                model.dtype,
                traits,
                artifacts.trains,
                bool(allowed),
                bool(folder),
                default_row,
            )
            planner = Planner(paths, at, ranking)
            _resume(pool, planner, [*paths, *(each.path for each in baselines)])
            try:
                untried = Search(pool, planner, ranking, time, baselines).run()
                about |= {"untried": len(untried), "untried_candidates": untried}
                confirm.decide(pool, ranking, time, folder)
            except KeyboardInterrupt:
                _say_how_to_go_on(pool)
                raise
        about["took_s"] = seconds - time.left_s
    if folder and not any(row.exported for row in session.run.results):
        raise _nothing_exported(session.run)
    return session.run


def _row_so_far(pool: CandidatePool, candidate: Candidate) -> TuneResult:
    return pool.rows.get(candidate) or TuneResult(model="", path="", device="", dtype="")


def _usual_paths(trains: bool) -> list[str]:
    able = (path for path in known_paths().values() if path.trains or not trains)
    return [name for _, name in sorted((p.tune_order, p.name) for p in able if p.tune_order)]


def _resume(pool: CandidatePool, planner: Planner, paths: list[PathInfo]) -> None:
    by_name = {path.name: path for path in paths}
    for row in _earlier_rows(pool.session):
        if candidate := planner.candidate(by_name[row.candidate.base_path], row.candidate.changes):
            pool.add(candidate, row)


def _say_how_to_go_on(pool: CandidatePool) -> None:
    session = pool.session
    if (out := session.settings.out) and any(row.chosen for row in session.run.results):
        session.progress.say(standing(session.run.results))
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


def _earlier_rows(session: Session) -> list[TuneResult]:
    earlier = run_to_resume(session)
    rows = [row for row in earlier.results if _is_finished(row)] if earlier else []
    for row in rows:
        row.chosen = row.confirmed = False
        row.search_ms, row.exported, row.folder = None, [], None
    return rows


def _is_finished(row: TuneResult) -> bool:
    is_untimed = (
        row.status == "ok" and row.compilation.took_effect and row.timing.latency_ms is None
    )
    return row.status not in ("not_run", *WORTH_A_RETRY) and not is_untimed
