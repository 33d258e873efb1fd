"""From a command to its run: survey, capture, tune each component, and try the winners in place."""

import contextlib
import json
import pickle
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from crosspath.base.errors import CrosspathError
from crosspath.base.secrets import redact_command
from crosspath.commands.export import folder as export_folder
from crosspath.commands.tune.budget import Budget
from crosspath.commands.tune.model import Request, tune_model
from crosspath.commands.tune.program.in_place import InPlace
from crosspath.commands.tune.program.parts import Part, Surveyed, components_of, weigh_again
from crosspath.commands.tune.program.records import PLAN_FILE, PartOrder
from crosspath.commands.tune.program.runs import Program, ProgramRun
from crosspath.commands.tune.records import Placement, ReadApply, TuneResult
from crosspath.engine.jobs import make_jobs
from crosspath.engine.model_specs import parse_spec
from crosspath.engine.path_registry import known_paths
from crosspath.engine.session import Session
from crosspath.records.case import Case, ModelSpec
from crosspath.records.path_info import EAGER

# The runs that follow the search may take this many times a plain run, or this share of the budget.
_LATER_RUNS, _LEAST_RESERVE, _MOST_RESERVE = 8, 0.2, 0.5
# With less of the program's time, a part is not tuned once the budget has ended.
_WORTH_AN_OVERRUN = 0.1
# A swap and its original can each be off by what a path is allowed, and errors add up over calls.
_APART, _ADDED_UP = 4, 10
_LEAST_TOLERANCE, _MOST_TOLERANCE = 1e-3, 0.1
# Unless a program turns TF32 off, its own convolutions use it.
_ON_A_GPU, _EXACT = 4e-3, 1e-9


def tune_program(session: Session, words: Sequence[str], request: Request) -> None:
    settings, program = session.settings, Program(session, words)
    captures = session.pool.new_folder()
    budget = Budget(settings.started, request.seconds, settings.jobs, False)
    about = session.run.environment["program"] = {
        "command": redact_command(words),
        "budget_s": request.seconds,
        **dict.fromkeys(("before_s", "after_s", "same_output")),
    }
    session.progress.say(
        f"{program.name} will be run more than once, five times or more if a part wins, and will "
        "do all that it does each time"
    )
    survey = program.run("finding where its time goes", {})
    # A winner must not gain by threads that the program keeps from torch.
    session.settings = replace(settings, threads=min(settings.threads, survey.report.threads))
    components = components_of(survey)
    parts = [part for each in components for part in each.parts]
    about["components"] = [each.about() for each in components]
    program.entries = sorted({each.entry for each in survey.report.components if each.entry})
    capture = _capture(program, parts, captures)
    saved = [part for part in parts if not part.left_alone]
    originals = {p.name: PartOrder(p.component.name, str(captures / p.label)) for p in saved}
    # A GPU loads its libraries in a first call, which can be most of a short part's time.
    if any(part.component.device != "cpu" for part in saved):
        weigh_again(saved, program.run("weighing its parts once they are warm", originals))
    parts.sort(key=lambda part: -part.share)
    with contextlib.ExitStack() as stack:
        staging = request.to and stack.enter_context(export_folder.staged(request.to))
        share = _LATER_RUNS * survey.wall_s / request.seconds
        reserve_s = request.seconds * min(max(share, _LEAST_RESERVE), _MOST_RESERVE)
        waiting = [part for part in parts if not part.left_alone]
        while waiting:
            # By its share, and for the other half equally, since any part has its baselines to run.
            fraction = (waiting[0].share / sum(p.share for p in waiting) + 1 / len(waiting)) / 2
            seconds = max(budget.left_s - reserve_s, 0) * fraction
            part = waiting.pop(0)
            to = staging and staging / part.label
            if not seconds and (part.is_further or part.share < _WORTH_AN_OVERRUN):
                part.left_alone = "the budget ended before its turn"
            else:
                _tune_part(session, part, captures, replace(request, seconds=seconds, to=to))
            about["components"] = [each.about() for each in components]
            session.save()
        winners = {part.name: part for part in parts if part.winner}
        if staging:
            _write_apply(session, staging, captures, list(winners.values()))
        swaps = {name: _order(part, captures, staging) for name, part in winners.items()}

        def take_back(name: str, why: str) -> PartOrder | None:
            _take_back(session, part := winners[name], why, staging, budget)
            return _order(part, captures, staging) if part.winner else None

        tolerance = settings.tolerance or _tolerance(swaps, request)
        trial = InPlace(program, originals, swaps, tolerance, take_back)
        if capture:
            trial.settle([survey, capture], budget)
        if staging:
            _publish(session, staging, [part for part in parts if part.winner])
    _conclude(session, components, trial, survey)
    about |= {"runs": program.runs, "took_s": request.seconds - budget.left_s}
    about["folder"] = request.to and str(request.to)


def _capture(program: Program, parts: Sequence[Part], captures: Path) -> ProgramRun | None:
    """None if no part is worth a run. One that cannot be saved is left alone."""
    if not parts:
        return None
    orders = {
        part.name: PartOrder(part.component.name, str(captures / part.label), part.kind.wanted)
        for part in parts
    }
    run = program.run("saving its models and some of their calls", orders)
    for part in parts:
        saved = run.report.parts.get(part.name)
        part.left_alone = saved.problem if saved else "it was not called in the second run"
        part.weights = saved.weights if saved else None
    return run


def _tune_part(session: Session, part: Part, captures: Path, request: Request) -> None:
    name, device = part.component.name, part.component.device
    spec = replace(parse_spec(str(captures / part.label)), name=part.name)
    with session.beside("tune", None) as own:
        own.settings = replace(own.settings, device=(device,), started=time.monotonic())
        try:
            part.candidates = tune_model(own, spec, (), request)
        except CrosspathError as error:
            part.left_alone = error.cause.rstrip(".")
            return
        finally:
            for row in own.run.results:
                row.placement = Placement(component=name, share=part.component_share)
            session.run.results += own.run.results
    part.tuning = own.run.environment["tuning"]
    part.take_winner()


def _order(part: Part, captures: Path, staging: Path | None) -> PartOrder:
    """What ships is what is tried. Lines, unlike a worker's path, patch nothing for good."""
    assert part.winner
    job, folder = part.winner, captures / part.label
    allowed = max((check.rms_allowed or 0 for check in job.row.correctness.outputs), default=0)
    tolerance = allowed if job.row.candidate.is_lossy else _APART * allowed
    tolerance = max(tolerance, _ON_A_GPU if job.case.on_gpu else _EXACT)
    order = PartOrder(part.component.name, str(folder), tolerance=tolerance)
    if staging:
        return replace(order, how="apply", source=str(staging / "apply.py"))
    if job.case.path.export_kind == "settings" and job.row.summary.snippet:
        return replace(order, how="lines", source=job.row.summary.snippet)
    (folder / "case.pkl").write_bytes(pickle.dumps((job.case, job.artifacts.model.dtype)))
    return replace(order, how="case", source=str(folder / "case.pkl"))


def _tolerance(swaps: dict[str, PartOrder], request: Request) -> float:
    """For what the outermost models return, and for printed numbers."""
    own = _ADDED_UP * max((order.tolerance or 0 for order in swaps.values()), default=0)
    most = request.allowed_error or _MOST_TOLERANCE
    return max(min(own, most), _LEAST_TOLERANCE)


def _write_apply(session: Session, staging: Path, captures: Path, parts: Sequence[Part]) -> None:
    case = Case(ModelSpec("apply.py", "file", ""), known_paths()[EAGER])
    with make_jobs(session, [case], TuneResult)[0] as writer:
        (staging / "apply.py").write_text(writer.ask(ReadApply()), encoding="utf-8")
    for part in parts:
        shutil.copy(captures / part.label / PLAN_FILE, staging / f"{part.label}.pkl")


def _take_back(
    session: Session, part: Part, why: str, staging: Path | None, budget: Budget
) -> None:
    """The next best becomes the winner, while there is budget left."""
    assert part.winner and part.candidates
    row, part.winner, part.left_alone = part.winner.row, None, "its winner was taken back"
    row.placement.taken_back, row.folder, row.exported = why, None, []
    for other in _rows_of(session, part):
        other.standing.chosen = other.is_eager
    if staging:
        shutil.rmtree(staging / part.label)
    if budget.left_s > 0:
        part.candidates.decide(budget)
        part.take_winner()
    if staging and not part.winner:
        (staging / f"{part.label}.pkl").unlink()


def _publish(session: Session, staging: Path, parts: Sequence[Part]) -> None:
    listed = []
    for part in parts:
        assert part.winner
        part.winner.row.folder = str(staging.parent / part.label)
        where = {key: getattr(part.component, key) for key in ("name", "path", "kind")}
        listed.append(where | {"label": part.label, "weights": part.weights})
    manifest = export_folder.manifest_start(session.run) | {"kind": "program", "parts": listed}
    (staging / export_folder.MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
    export_folder.publish(staging)


def _conclude(
    session: Session, components: list[Surveyed], trial: InPlace, survey: ProgramRun
) -> None:
    """With nothing swapped, the program after is the program before."""
    about, before = session.run.environment["program"], trial.before or [survey]
    after = trial.after or before
    times = [[run.report.work_s for run in runs] for runs in (before, after)]
    about |= {
        "before_s": median(times[0]),
        "after_s": median(times[1]),
        "before_runs_s": times[0],
        "after_runs_s": times[1],
        "loading_s": median(run.loading_s for run in before),
        "compile_s": median(run.report.compile_s for run in after),
        "disturbed": any(run.disturbed for run in (*before, *after)),
        "same_output": True,
    }
    if checked := trial.checked:
        varying = len(trial.varying - {"count"})
        returns = 0 if "count" in trial.varying else checked.report.returns - varying
        about["same_output"] = True if returns or trial.printed.lines else None
        about["compared"] = {
            "tolerance": trial.tolerance,
            "returns": returns,
            "varying_returns": checked.report.returns - returns,
            "error": checked.report.error,
            "printed_lines": trial.printed.lines,
            "varying_lines": trial.printed.varying_lines,
        }
    for each in components:
        name = each.component.name
        old, new = (median(run.seconds_in(name) for run in runs) for runs in (before, after))
        each.share, each.times = old / (about["before_s"] or 1), {"before_s": old, "after_s": new}
        for part in each.parts:
            for row in _rows_of(session, part):
                row.placement.share = each.share
            if part.winner and checked:
                seen = vars(checked.report.parts[part.name])
                part.checked = {
                    key: seen[key] for key in ("swapped_calls", "checked_calls", "error")
                }
    about["components"] = [each.about() for each in components]


def _rows_of(session: Session, part: Part) -> list[TuneResult]:
    return [row for row in session.run.results if row.model == part.name]
