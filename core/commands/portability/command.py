"""Gathers the evidence: a run of each path, each route out of PyTorch, and two chips' kernels."""

import shlex
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from crosspath.base.cases import PathInfo, Recipe
from crosspath.base.errors import CrosspathError
from crosspath.base.records import RAN, Judged, Key, PortabilityResult, Result, Run, RunResult
from crosspath.commands.kernels import generate, jobs_for_chips
from crosspath.commands.portability.answers import ROUTES, TRITON_ONLY, Evidence
from crosspath.commands.registry import Models, command
from crosspath.engine.comparison import Comparison, compare
from crosspath.engine.jobs import Job, fill, make_cases, make_jobs, note
from crosspath.engine.passes import usual_passes
from crosspath.engine.paths import choose_paths
from crosspath.engine.session import Session, open_session
from crosspath.engine.settings import Settings, read_options
from crosspath.reports import portability_page
from crosspath.reports.pages import Page
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests.routes import Routes, TryRoutes

_CHIPS = ("sm_90", "gfx942")


@command(PortabilityResult, Page(portability_page.page, ("answers", "")), without=("resume",))
def portability(models: Models, **options: Any) -> Run:
    """How tied is this model to one vendor?"""
    settings = read_options(options)
    recipes = settings.recipes(models)
    with open_session("portability", settings) as session:
        assess(session, recipes, session)
    return session.run


def assess(session: Session, recipes: Sequence[Recipe], measuring: Session) -> None:
    """If `measuring` is another session, its run gets the paths' rows too."""
    settings = session.settings

    def paths_on(device: str) -> list[PathInfo]:
        usual = [path.name for path in choose_paths((), device)] + [TRITON_ONLY] * (device != "cpu")
        return choose_paths(settings.paths or usual, device)

    def conclude(comparison: Comparison[RunResult]) -> None:
        first = comparison.jobs[0]
        result = results[first.row.model, first.row.device]
        if not all(job.error for job in comparison.jobs):
            _answer(result, first, session)

    jobs = make_jobs(measuring, make_cases(recipes, settings, paths_on), RunResult)
    results: dict[tuple[str, str], PortabilityResult] = {}
    for row in (job.row for job in jobs):
        results.setdefault((row.model, row.device), _blank(row)).rows.append(row)
    session.run.results, usual = list(results.values()), usual_passes()
    try:
        compare(
            measuring,
            jobs,
            replace(usual, conclude=[*usual.conclude, conclude]),
            measuring is not session,
        )
    finally:
        for result in results.values():
            _sum_up(result)
        if any(row.status in RAN for result in results.values() for row in result.rows):
            session.save()


def _blank(row: Result) -> PortabilityResult:
    key = {field.name: getattr(row, field.name) for field in fields(Key)}
    return replace(PortabilityResult(**key), path="portability", compiler="portability")


def _answer(result: PortabilityResult, first: Job[RunResult], session: Session) -> None:
    first.show("exporting to ONNX and StableHLO")
    try:
        with first.in_eager() as eager:
            routes = eager.ask(TryRoutes(first.plan))
    except (Failure, CrosspathError) as error:
        routes = Routes.fromkeys(ROUTES, (None, str(error)))
    generate(for_chips := jobs_for_chips(session, [first.case.recipe], _CHIPS), stages=False)
    generated, again = [job.row for job in for_chips], command_for_gpu(first.row, session.settings)
    result.answers = Evidence(result.rows, generated, routes, again).answers()
    result.rows += generated
    session.save()


def _sum_up(result: PortabilityResult) -> None:
    """It is ok if a path ran. Otherwise it went as its first row did."""
    first, rows = result.rows[0], [row for row in result.rows if not row.generated_only]
    for name in ("params", "dtype", "mode", "fingerprint", "input_shapes"):
        setattr(result, name, getattr(first, name))
    if not any(row.status in RAN for row in rows):
        worst = next((row for row in rows if row.status not in ("unsupported", "not_run")), first)
        fill(result, Judged(status=worst.status, reason=worst.reason, stage=worst.stage))
    elif result.answers:
        result.status, result.reason = "ok", None
    note(
        result, *(n for n in first.notices if n.code in ("disturbed", "training-mode", "not-built"))
    )
    result.rows = [replace(row, files={}) for row in result.rows]


def command_for_gpu(row: Result, settings: Settings) -> str:
    """The same question about the same workload."""
    own = replace(settings, dtype=row.dtype, params=row.params)
    if not row.model.startswith("hf:"):
        own = replace(own, random_weights=False, trust_remote_code=False)
    command = ["crosspath", "portability", row.model, "--device", "cuda"]
    return shlex.join([*command, *own.workload_flags()])
