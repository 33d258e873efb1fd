"""`tune`: its flags, for a model or for a whole program."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from crosspath.base.errors import CrosspathError, one_of
from crosspath.commands.export.folder import for_export, refuse_other_files
from crosspath.commands.tune.model import Request, paths_to_search, tune_model
from crosspath.commands.tune.program.steps import tune_program
from crosspath.commands.tune.ranking import GOALS, Ranking
from crosspath.commands.watch.launcher import check_command, command_words
from crosspath.engine.command import ModelName, ModelNames, Sweep
from crosspath.engine.command import command as interface
from crosspath.engine.flags import Flag, positive, sweep_steps
from crosspath.engine.model_specs import FORMS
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
from crosspath.engine.path_registry import known_paths
from crosspath.engine.prepare import one_model
from crosspath.engine.replacing import ReplaceKernels, kernel_files, raise_if_refused
from crosspath.engine.session import open_session
from crosspath.records.run import Run

USUAL_BUDGET_S, _PROGRAM_BUDGET_S = 300.0, 600.0
# The program decides these itself.
_FOR_A_MODEL = (*MODEL.names, "inputs", "submodule", "train", "device", "dtype", "resume")
_MODELS = Flag(f"{FORMS} For a whole program, give `-- COMMAND` instead.", "MODEL", list[str], "")
_COMMAND = Flag(
    "A program to tune, unmodified. It is run several times.", "COMMAND", list[str], "--"
)
_BUDGET = Flag(
    f"How long it may take. Default: {USUAL_BUDGET_S:g}, or for a program {_PROGRAM_BUDGET_S:g}.",
    "SECONDS",
    float,
)
_ALLOW_ERROR = Flag("Admit lower precisions whose relative error is within this.", "E", float)
_MAX_MEMORY = Flag(
    "The most that the model and a call may need. It tries recomputing too.", "GB", float
)
_TO = Flag("Export the winner to this folder; for a program, with apply.py.", "DIR", Path)
_FOR = Flag(
    "latency; throughput, the time of calls back to back; or startup, to the first result.",
    "GOAL",
    name="--for",
)


@interface(
    MODEL.plus("inputs", "submodule", "train"),
    DEVICE,
    PATHS,
    COMPILING.plus("memory"),
    TRIALS,
    TIMING,
    SAVING.plus("resume"),
)
def tune(
    models: Annotated[ModelNames | None, _MODELS] = None,
    budget: Annotated[float | None, _BUDGET] = None,
    allow_error: Annotated[float | None, _ALLOW_ERROR] = None,
    to: Annotated[ModelName | None, _TO] = None,
    for_: Annotated[str | None, _FOR] = None,
    sweep: Sweep = None,
    max_memory: Annotated[float | None, _MAX_MEMORY] = None,
    command: Annotated[str | Sequence[str] | None, _COMMAND] = None,
    replace_kernels: ReplaceKernels = None,
    **options: Any,
) -> Run:
    """What is the fastest configuration that is right?

    One row has `chosen` set, unless none could be verified. With a `command` in place of a model,
    one row of each part has, and `environment["program"]` has the program's figures.
    """
    settings, steps = replace(read_options(options), all_trials=True), sweep_steps(sweep or {})
    words = command_words(command, "tune")
    usual_s = _PROGRAM_BUDGET_S if words else USUAL_BUDGET_S
    seconds = positive(usual_s if budget is None else budget, "--budget")
    allowed = None if allow_error is None else positive(allow_error, "--allow-error")
    limit = None if max_memory is None else math.ceil(1e9 * positive(max_memory, "--max-memory"))
    ranking, folder = Ranking(one_of(GOALS, for_ or GOALS[0], "goal")), Path(to) if to else None
    is_for_startup = ranking.goal == "startup"
    if is_for_startup:
        refuse(options, ("cache", "resume"), "--for startup")
        _refuse({"--to": to, "--allow-error": allowed, "--max-memory": limit}, "--for startup")
        # The environment's cache would make a cold start warm.
        settings = replace(settings, cache=None)
    if folder:
        refuse(options, ("train",), "--to")
        refuse_other_files(folder, settings.out)
    paths = paths_to_search(settings.paths, settings.device[0], settings.train)
    edited = () if replace_kernels is None else kernel_files(replace_kernels, paths)
    request = Request(seconds, ranking, allowed, limit, folder, edited, bool(words))
    if edited:
        others = {"A command": words, "--for startup": is_for_startup, "--resume": settings.resume}
        _refuse(others, "--replace-kernels")
    if words:
        refuse(options, _FOR_A_MODEL, "a command")
        own = {"A model": models, "--sweep": sweep, "--max-memory": limit}
        _refuse(own | {f"--for {for_}": ranking.goal != GOALS[0]}, "a command")
        check_command(words, "tune")
        with open_session("tune", settings) as session:
            tune_program(session, words, request)
        return session.run
    spec = one_model(models or [], settings, steps, "tune")
    if is_for_startup and settings.paths and (lacking := [p.name for p in paths if not p.remedies]):
        able = ", ".join(name for name, path in known_paths().items() if path.remedies)
        raise CrosspathError(f"{lacking[0]} has no lines for start-up.", f"These have: {able}.")
    with open_session("tune", settings) as session:
        tune_model(session, for_export(spec) if folder else spec, steps, request)
    raise_if_refused(session.run)
    if folder and not any(row.exported for row in session.run.results):
        raise _nothing_exported(session.run)
    return session.run


def _refuse(given: dict[str, Any], other: str) -> None:
    for name in (name for name, value in given.items() if value):
        raise CrosspathError(f"{name} does not go with {other}.", "Leave one of them out.")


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
