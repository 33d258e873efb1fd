"""`kernels` and `fusion`, from a model, for a chip that is not here, or from a stored run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from crosspath.base.cases import Recipe
from crosspath.base.chips import CHIPS
from crosspath.base.errors import CrosspathError, one_of
from crosspath.base.records import Run, RunResult
from crosspath.commands.registry import FOR_COMPARING, ModelNames, command
from crosspath.commands.run import compare_paths
from crosspath.engine.building import each_on_its_own, raise_if_nothing_built, refuse_unused_params
from crosspath.engine.flags import Flag, split_names
from crosspath.engine.jobs import Job, compile_with, make_jobs
from crosspath.engine.passes import usual_passes
from crosspath.engine.paths import choose_paths, known_paths
from crosspath.engine.recipes import model_names
from crosspath.engine.session import Session, open_session
from crosspath.engine.settings import OPTIONS, read_options, refuse
from crosspath.reports import fusion_page, kernels_page
from crosspath.reports.pages import Page
from crosspath.runtime.requests.building import Build
from crosspath.runtime.requests.offline import Generate, OpenGenerator
from crosspath.storage.runs import RUN_FILE, RunFolder, load

ModelsOrRun = Annotated[ModelNames, Flag("Models, or one stored run.", "MODEL", list[str], "")]
_GENERATED_PATH = "inductor"
# Latency is wanted only to set the kernels' time against.
_SECONDS_A_PATH = 0.3
_FOR_TRIALS = ("stress", "all_trials")
_A_LINE_A_KERNEL = ("kernels", "kernel.")


def _is_new(arguments: Mapping[str, Any]) -> bool:
    return not stored_run(arguments["models"])


@command(
    RunResult,
    Page(kernels_page.page, _A_LINE_A_KERNEL),
    views=("show", "stage"),
    without=_FOR_TRIALS,
    stores=_is_new,
)
def kernels(
    models: ModelsOrRun,
    *,
    target: Annotated[Any, Flag(f"Generate with no GPU, for: {', '.join(CHIPS)}.", "A,B")] = None,
    **options: Any,
) -> Run:
    """What code did each compiler generate?

    Inductor's, unless `paths` says otherwise. With a `target` such as "sm_90", they are
    generated for that chip and not run.
    """
    settings, stored = read_options(options), stored_run(models)
    if stored and target is not None:
        raise CrosspathError("--target does not go with a stored run.", "Leave one of them out.")
    if stored:
        return _from_stored("kernels", stored, options)
    if target is not None:
        refuse(options, ["device", "quantize", "submodule", *FOR_COMPARING[1:]], "--target")
    settings = replace(settings, paths=settings.paths or (_GENERATED_PATH,), prefers_warm=True)
    recipes = settings.recipes(models)
    if target is None:
        return compare_paths(
            "kernels", recipes, settings, usual_passes(_SECONDS_A_PATH, True, trials=False)
        )
    chips = [one_of(CHIPS, name, "target") for name in split_names(target, "--target")]
    if others := [path for path in settings.paths if path != _GENERATED_PATH]:
        raise CrosspathError(
            f"--target generates Inductor's default kernels, and not those of {others[0]}.",
            "Leave --paths out.",
        )
    with open_session("kernels", settings) as session:
        jobs = jobs_for_chips(session, recipes, chips)
        session.run.results = [job.row for job in jobs]
        refuse_unused_params(session, jobs)
        generate(jobs, stages=True)
        raise_if_nothing_built(jobs)
    return session.run


@command(
    RunResult,
    Page(fusion_page.page, _A_LINE_A_KERNEL, has_sides=True),
    views=("by",),
    without=_FOR_TRIALS,
    stores=_is_new,
)
def fusion(models: ModelsOrRun, **options: Any) -> Run:
    """Which of my lines did each compiler put in which kernel?"""
    settings = read_options(options)
    if stored := stored_run(models):
        return _from_stored("fusion", stored, options)
    compilers = tuple(path.name for path in choose_paths((), "cpu"))
    settings = replace(settings, paths=settings.paths or compilers, prefers_warm=True)
    return compare_paths(
        "fusion", settings.recipes(models), settings, usual_passes(_SECONDS_A_PATH, trials=False)
    )


def jobs_for_chips(
    session: Session, recipes: Sequence[Recipe], chips: Sequence[str]
) -> list[Job[RunResult]]:
    settings, path = (
        replace(session.settings, quantize=None, ranks=1),
        known_paths()[_GENERATED_PATH],
    )
    cases = (
        settings.case(recipe, path, chip) for recipe in recipes for chip in dict.fromkeys(chips)
    )
    jobs = make_jobs(session, cases, RunResult)
    for row in (job.row for job in jobs):
        row.generated_only = True
        row.missing = dict.fromkeys(("error", "latency_ms", "kernel_ms"), "nothing was run")
    return jobs


def generate(jobs: Sequence[Job[RunResult]], stages: bool) -> None:
    build = Build(with_data=False)
    each_on_its_own(jobs, OpenGenerator, build, lambda job: compile_with(job, Generate(stages)))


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
    refuse(
        options,
        [name for name in OPTIONS if name not in ("paths", "out", "progress")],
        "a stored run",
    )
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
