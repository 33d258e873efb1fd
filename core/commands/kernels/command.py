"""`kernels` and `fusion`, from a model, for a chip that is not here, or from a stored run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from crosspath.base.errors import CrosspathError, one_of
from crosspath.base.files import write_atomically
from crosspath.commands.kernels import extract as extraction
from crosspath.commands.kernels.records import CrossCompile, OpenCrossCompiler
from crosspath.commands.run.command import compare_paths
from crosspath.commands.run.passes import MEASURING_OPTIONS, default_passes
from crosspath.engine.command import ModelName, ModelNames, command
from crosspath.engine.flags import Flag, split_names
from crosspath.engine.jobs import Job, compile_with, make_jobs
from crosspath.engine.model_specs import model_names
from crosspath.engine.options import (
    COMPILING,
    MODEL,
    SAVING,
    OptionGroup,
    read_options,
    refuse_all_but,
)
from crosspath.engine.path_registry import choose_paths, known_paths
from crosspath.engine.prepare import raise_if_nothing_built, refuse_unused_params, run_isolated
from crosspath.engine.session import Session, open_session
from crosspath.records.case import ModelSpec
from crosspath.records.chips import CHIPS
from crosspath.records.measurements import RunResult
from crosspath.records.path_info import DEFAULT_PATH
from crosspath.records.run import Run
from crosspath.runtime.requests import Build
from crosspath.storage.run_folder import RunFolder
from crosspath.storage.runs import RUN_FILE, load, to_json

ModelsOrRun = Annotated[ModelNames, Flag("Models, or one stored run.", "MODEL", list[str], "")]
_EXTRACT = Flag("Write each generated kernel here, as a file to run and edit.", "DIR", Path)
# Latency is wanted only to set the kernels' time against.
_SECONDS_A_PATH = 0.3
_FOR_A_TARGET = (
    MODEL.plus("inputs", "train"),
    OptionGroup("", ("paths", "threads", "dtype", "autocast")),
    COMPILING.plus("compile_options"),
    SAVING.plus("shard"),
)


def _is_new(arguments: Mapping[str, Any]) -> bool:
    return not stored_run(arguments["models"])


@command(
    *MEASURING_OPTIONS, SAVING.plus("shard", "resume"), views=("show", "stage"), stores=_is_new
)
def kernels(
    models: ModelsOrRun,
    *,
    target: Annotated[Any, Flag(f"Generate with no GPU, for: {', '.join(CHIPS)}.", "A,B")] = None,
    extract: Annotated[ModelName | None, _EXTRACT] = None,
    **options: Any,
) -> Run:
    """What code did each compiler generate?

    Inductor's, unless `paths` says otherwise. With a `target` such as "sm_90", they are
    generated for that chip and not run.
    """
    if extract is None:
        return _list_kernels(models, target, options)
    extraction.refuse_as_a_folder(folder := Path(extract))
    run = _list_kernels(models, target, options)
    extraction.extract(run.results, folder)
    if out := options.get("out"):
        write_atomically(Path(out, RUN_FILE), to_json(run))
    return run


def _list_kernels(models: ModelNames, target: Any, options: dict[str, Any]) -> Run:
    settings, stored = read_options(options), stored_run(models)
    if stored and target is not None:
        raise CrosspathError("--target does not go with a stored run.", "Leave one of them out.")
    if stored:
        return _from_stored("kernels", stored, options)
    if target is not None:
        refuse_all_but(options, _FOR_A_TARGET, "--target")
    settings = replace(settings, paths=settings.paths or (DEFAULT_PATH,), prefers_warm=True)
    specs = settings.specs(models)
    if target is None:
        return compare_paths(
            "kernels", specs, settings, default_passes(_SECONDS_A_PATH, True, trials=False)
        )
    chips = [one_of(CHIPS, name, "target") for name in split_names(target, "--target")]
    if others := [path for path in settings.paths if path != DEFAULT_PATH]:
        raise CrosspathError(
            f"--target generates Inductor's default kernels, and not those of {others[0]}.",
            "Leave --paths out.",
        )
    with open_session("kernels", settings) as session:
        jobs = jobs_for_chips(session, specs, chips)
        session.run.results = [job.row for job in jobs]
        refuse_unused_params(session, jobs)
        cross_compile(jobs, stages=True)
        raise_if_nothing_built(jobs)
    return session.run


@command(*MEASURING_OPTIONS, SAVING.plus("shard", "resume"), views=("by",), stores=_is_new)
def fusion(models: ModelsOrRun, **options: Any) -> Run:
    """Which of my lines did each compiler put in which kernel?"""
    settings = read_options(options)
    if stored := stored_run(models):
        return _from_stored("fusion", stored, options)
    compilers = tuple(path.name for path in choose_paths((), "cpu"))
    settings = replace(settings, paths=settings.paths or compilers, prefers_warm=True)
    return compare_paths(
        "fusion", settings.specs(models), settings, default_passes(_SECONDS_A_PATH, trials=False)
    )


def jobs_for_chips(
    session: Session, specs: Sequence[ModelSpec], chips: Sequence[str]
) -> list[Job[RunResult]]:
    settings = replace(session.settings, quantize=None, ranks=1)
    path = known_paths()[DEFAULT_PATH]
    cases = (settings.case(spec, path, chip) for spec in specs for chip in dict.fromkeys(chips))
    jobs = make_jobs(session, cases, RunResult)
    for row in (job.row for job in jobs):
        row.generated_only = True
        row.missing = dict.fromkeys(("error", "latency_ms", "kernel_ms"), "nothing was run")
    return jobs


def cross_compile(jobs: Sequence[Job[RunResult]], stages: bool) -> None:
    build = Build(with_data=False)
    run_isolated(
        jobs, OpenCrossCompiler, build, lambda job: compile_with(job, CrossCompile(stages))
    )


def stored_run(models: Any) -> Path | None:
    names = model_names(models)
    if len(names) != 1:
        return None
    path = Path(names[0])
    if path.suffix == ".json":
        return path
    # A survey keeps its kernels one folder down.
    folders = (path, path / "run")
    return next((f for f in folders if os.path.isfile(f / RUN_FILE)), None)  # noqa: PTH113


def _from_stored(command: str, path: Path, options: Mapping[str, Any]) -> Run:
    refuse_all_but(options, [SAVING.plus("paths")], "a stored run")
    run, settings = load(path), read_options(options)
    if not any(getattr(row, "kernels", None) is not None for row in run.results):
        raise CrosspathError(
            f"the run at {path} holds no kernels.", f"Make one with `crosspath {command} MODEL`."
        )
    stored = list(dict.fromkeys(row.path for row in run.results))
    if absent := [name for name in settings.paths if name not in stored]:
        raise CrosspathError(
            f"the run at {path} has no path {absent[0]!r}.", f"It has: {', '.join(stored)}."
        )
    run.command, run.verdicts = command, []
    run.results = [row for row in run.results if row.path in (settings.paths or stored)]
    with RunFolder(settings.out) as folder:
        folder.save(run)
    return run
