"""Tunes one model: search within a budget, confirm the winner, and hand it over."""

import shlex
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from crosspath.base.errors import CrosspathError
from crosspath.commands.tune import confirm
from crosspath.commands.tune.budget import Budget
from crosspath.commands.tune.planner import Candidate, Planner, has_many_shapes
from crosspath.commands.tune.pool import CandidatePool, TuneJob
from crosspath.commands.tune.ranking import Ranking
from crosspath.commands.tune.records import FindTraffic, StudyLayers, TuneResult
from crosspath.commands.tune.search import Search
from crosspath.commands.tune.startup import tune_startup
from crosspath.engine.jobs import make_jobs
from crosspath.engine.knobs import SearchContext
from crosspath.engine.path_registry import choose_paths, known_paths
from crosspath.engine.prepare import Steps, building_limit, prepare_with_calls
from crosspath.engine.resume import WORTH_A_RETRY, run_to_resume
from crosspath.engine.session import Session
from crosspath.records.artifacts import Artifacts
from crosspath.records.case import Case, ModelSpec
from crosspath.records.path_info import DEFAULT_PATH, EAGER, PathInfo
from crosspath.reports.pages.tune import standing
from crosspath.runtime.protocol import Failure


@dataclass(frozen=True)
class Request:
    """What the user asks of the search."""

    seconds: float
    ranking: Ranking
    allowed_error: float | None
    memory_limit: int | None
    to: Path | None
    kernel_files: tuple[str, ...] = ()
    # The model is a component of a program, which has its code, and can do without a swap.
    in_program: bool = False


@dataclass(frozen=True)
class TunedModel:
    """A model's candidates after the search."""

    pool: CandidatePool
    request: Request

    @property
    def winner(self) -> TuneJob | None:
        return next((job for job in self.pool.jobs.values() if job.row.standing.chosen), None)

    def decide(self, budget: Budget) -> None:
        """Among those that are eligible by now."""
        try:
            confirm.decide(self.pool, self.request.ranking, budget, self.request.to)
        finally:
            self.pool.close()


def paths_to_search(names: tuple[str, ...], device: str, trains: bool) -> list[PathInfo]:
    able = (path for path in known_paths().values() if path.trains or not trains)
    usual = [name for _, name in sorted((p.tune_order, p.name) for p in able if p.tune_order)]
    return list(dict.fromkeys(choose_paths(names or usual, device)))


def tune_model(
    session: Session, spec: ModelSpec, steps: Steps, request: Request
) -> TunedModel | None:
    """None if the goal is the start-up."""
    settings, ranking, exports = session.settings, request.ranking, bool(request.to)
    (device,) = settings.device
    paths = paths_to_search(settings.paths, device, spec.train)
    baselines = [Candidate(known_paths()[name]) for name in (DEFAULT_PATH, EAGER)]
    default = settings.case(spec, baselines[0].path, device)
    default = replace(default, varies_inputs=bool(request.kernel_files))
    budget = Budget(settings.started, request.seconds, settings.jobs, exports)
    artifacts = prepare_with_calls(session, spec, steps, infer=exports and not request.in_program)
    model, traits = artifacts.model, artifacts.traits
    if request.in_program and artifacts.keeps_state:
        raise CrosspathError(
            "it keeps state between calls, which a swap and the original would split."
        )
    about = session.run.environment["tuning"] = {
        "model": [spec.name, model.fingerprint],
        "sources": {} if request.in_program else model.sources,
        "calls": traits.labels,
        "allow_error": request.allowed_error,
        "max_memory_bytes": request.memory_limit,
        "for": ranking.goal,
        "exports": exports,
        "budget_s": request.seconds,
    }
    if ranking.goal == "startup":
        untried = tune_startup(session, artifacts, default, paths, budget)
        about |= {"untried": len(untried), "untried_candidates": untried}
        about["took_s"] = request.seconds - budget.left_s
        return None
    try:
        study(session, artifacts, default)
    except Failure as failure:
        about["study_failure"] = failure.reason
    if (traffic := traits.traffic).mix:
        counts = {"calls": traffic.calls, "shapes": traffic.shapes, "timed": len(traffic.mix)}
        about["traffic"] = counts | {"unpadded": traffic.unpadded}
    default = replace(default, many_shapes=has_many_shapes(traffic, request.in_program))
    allowed = request.allowed_error
    pool = CandidatePool(
        session, artifacts, default, allowed, exports, request.memory_limit, request.in_program
    )
    at = SearchContext(
        default,
        model.dtype,
        traits,
        artifacts.trains,
        allows_error=bool(allowed),
        exports=exports,
        default=partial(_row_so_far, pool, baselines[0]),
        kernel_files=request.kernel_files,
    )
    planner = Planner(paths, at, ranking)
    _resume(pool, planner, [*paths, *(each.path for each in baselines)])
    try:
        untried = Search(pool, planner, ranking, budget, baselines).run()
        about |= {"untried": len(untried), "untried_candidates": untried}
        (tuned := TunedModel(pool, request)).decide(budget)
    except KeyboardInterrupt:
        _say_how_to_go_on(pool)
        raise
    finally:
        pool.close()
    about["took_s"] = request.seconds - budget.left_s
    return tuned


def study(session: Session, artifacts: Artifacts, default: Case) -> None:
    """Adds the traits that take a run in eager, on the device."""
    (job,) = make_jobs(session, [default], TuneResult)
    job.artifacts, traits = artifacts, artifacts.traits
    # A call of a model with state depends on those before it, so only its example is timed.
    has_mix = len(set(traits.labels)) > 1 and not (traits.is_inferred or artifacts.accumulates)
    may_rewrite = traits.has_linear_layers and not artifacts.trains
    if has_mix or may_rewrite:
        with job.in_eager() as eager:
            if has_mix:
                traits.traffic = eager.ask(FindTraffic(artifacts), building_limit(eager))
            if may_rewrite:
                found = eager.ask(StudyLayers(artifacts), building_limit(eager))
                traits.joinable, traits.has_decode_attention = found


def _row_so_far(pool: CandidatePool, candidate: Candidate) -> TuneResult:
    return pool.rows.get(candidate) or TuneResult(model="", path="", device="", dtype="")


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
