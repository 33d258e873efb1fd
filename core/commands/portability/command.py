"""Gathers the evidence: a run of each path, each route out of PyTorch, and two chips' kernels."""

import shlex
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from crosspath.base.errors import CrosspathError
from crosspath.commands.kernels.command import cross_compile, jobs_for_chips
from crosspath.commands.portability.answers import ROUTES, TRITON_ONLY, Evidence
from crosspath.commands.portability.records import Lowerings, PortabilityResult, TryLowerings
from crosspath.commands.run.passes import MEASURING_OPTIONS, default_passes
from crosspath.engine.command import Models, command
from crosspath.engine.jobs import Job, fill, make_cases, make_jobs, note
from crosspath.engine.options import SAVING, TRIALS, Settings, read_options
from crosspath.engine.path_registry import choose_paths
from crosspath.engine.schedule import Comparison, compare
from crosspath.engine.session import Session, open_session
from crosspath.records.case import ModelSpec
from crosspath.records.checks import RAN
from crosspath.records.measurements import RunResult
from crosspath.records.path_info import PathInfo
from crosspath.records.row import Key, PassResult, Result, status_of
from crosspath.records.run import Run
from crosspath.runtime.protocol import Failure

_CHIPS = ("sm_90", "gfx942")


@command(*MEASURING_OPTIONS, TRIALS, SAVING.plus("shard"))
def portability(models: Models, **options: Any) -> Run:
    """How tied is this model to one vendor?"""
    settings = read_options(options)
    specs = settings.specs(models)
    with open_session("portability", settings) as session:
        assess(session, specs, session)
    return session.run


def assess(session: Session, specs: Sequence[ModelSpec], measuring: Session) -> None:
    """If `measuring` is another session, its run gets the paths' rows too."""
    settings = session.settings

    def paths_on(device: str) -> list[PathInfo]:
        usual = [path.name for path in choose_paths((), device)]
        if device != "cpu":
            usual.append(TRITON_ONLY)
        return choose_paths(settings.paths or usual, device)

    def conclude(comparison: Comparison[RunResult]) -> None:
        first = comparison.jobs[0]
        result = results[first.row.model, first.row.device]
        if not all(job.error for job in comparison.jobs):
            _answer(result, first, session)

    jobs = make_jobs(measuring, make_cases(specs, settings, paths_on), RunResult)
    results: dict[tuple[str, str], PortabilityResult] = {}
    for row in (job.row for job in jobs):
        results.setdefault((row.model, row.device), _blank(row)).rows.append(row)
    session.run.results, usual = list(results.values()), default_passes()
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
            routes = eager.ask(TryLowerings(first.artifacts))
    except (Failure, CrosspathError) as error:
        routes = Lowerings.fromkeys(ROUTES, (None, str(error)))
    cross_compile(for_chips := jobs_for_chips(session, [first.case.spec], _CHIPS), stages=False)
    generated, again = [job.row for job in for_chips], command_for_gpu(first.row, session.settings)
    result.answers = Evidence(result.rows, generated, routes, again).answers()
    result.rows += generated
    session.save()


def _sum_up(result: PortabilityResult) -> None:
    """It is ok if a path ran. Otherwise it went as its first row did."""
    first, rows = result.rows[0], [row for row in result.rows if not row.generated_only]
    for name in ("params", "dtype", "autocast", "mode", "fingerprint", "input_shapes"):
        setattr(result, name, getattr(first, name))
    if not any(row.status in RAN for row in rows):
        worst = next((row for row in rows if row.status not in ("unsupported", "not_run")), first)
        fill(result, PassResult(status=status_of(worst.status, worst.reason, worst.stage)))
    elif result.answers:
        result.status, result.reason = "ok", None
    note(
        result, *(n for n in first.notices if n.code in ("disturbed", "training-mode", "not-built"))
    )
    result.rows = [replace(row, listing=replace(row.listing, files={})) for row in result.rows]


def command_for_gpu(row: Result, settings: Settings) -> str:
    """The same question about the same workload."""
    autocasts_itself = row.autocast and not settings.autocast
    own = replace(settings, dtype=None if autocasts_itself else row.dtype, params=row.params)
    if not row.model.startswith("hf:"):
        own = replace(own, random_weights=False, trust_remote_code=False)
    command = ["crosspath", "portability", row.model, "--device", "cuda"]
    return shlex.join([*command, *own.workload_flags()])
