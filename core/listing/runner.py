"""`kernels` and `fusion`, from a model or from a stored run."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from crosspath.capture.kernels.chips import CHIPS
from crosspath.errors import CrosspathError, one_of
from crosspath.measure.building import ask_to_build, refuse_unused_params
from crosspath.measure.plans import Model
from crosspath.measure.runner import RunContest, run_recipes
from crosspath.models.workload.recipe import Recipe, model_names
from crosspath.paths.registry import choose_paths
from crosspath.records import Run, RunResult
from crosspath.session import Session, open_session
from crosspath.settings import Settings, split_names
from crosspath.store import RUN_FILE, RunFolder, load
from crosspath.workers.messages import Failure

_GENERATED_PATH = "inductor"
_GENERATOR = "crosspath.listing.generator:Generator"
# So that the answer is the same on a machine that has one.
_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


class FusionContest(RunContest):
    command = "fusion"
    # Latency is wanted only to set the kernels' time against.
    seconds_a_path = 0.3


class KernelsContest(FusionContest):
    command = "kernels"
    stages = True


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


def from_stored(command: str, path: Path, settings: Settings) -> Run:
    run = load(path)
    if not any(getattr(row, "kernels", None) is not None for row in run.results):
        raise CrosspathError(
            f"the run at {path} holds no kernels.", f"Make one with `crosspath {command} MODEL`."
        )
    stored = list(dict.fromkeys(row.path for row in run.results))
    if absent := [name for name in settings.paths if name not in stored]:
        raise CrosspathError(
            f"the run at {path} has no path {absent[0]!r}.", f"It has: {', '.join(stored)}."
        )
    run.command = command
    run.results = [row for row in run.results if row.path in (settings.paths or stored)]
    with RunFolder(settings.out) as folder:
        folder.save(run)
    return run


def list_kernels(recipes: Sequence[Recipe], settings: Settings) -> Run:
    settings = replace(settings, paths=settings.paths or (_GENERATED_PATH,))
    return run_recipes(recipes, settings, KernelsContest)


def map_fusion(recipes: Sequence[Recipe], settings: Settings) -> Run:
    compilers = tuple(choose_paths((), "cpu"))
    return run_recipes(recipes, replace(settings, paths=settings.paths or compilers), FusionContest)


def generate_kernels(
    recipes: Sequence[Recipe], targets: Any, settings: Settings, stages: bool = True
) -> Run:
    chips = dict.fromkeys(one_of(CHIPS, n, "target") for n in split_names(targets, "--target"))
    if others := [path for path in settings.paths if path != _GENERATED_PATH]:
        raise CrosspathError(
            f"--target generates Inductor's default kernels, and not those of {others[0]}.",
            "Leave --paths out.",
        )
    settings.refuse_clash("--target")
    with open_session("kernels", settings) as session:
        work = [(recipe, _blank_row(recipe, chip)) for recipe in recipes for chip in chips]
        session.run.results = [row for _, row in work]
        models = session.crew.each(
            lambda job: _generate(session, *job, stages), work, settings.jobs
        )
        refuse_unused_params(session, models)
    return session.run


def _blank_row(recipe: Recipe, chip: str) -> RunResult:
    row = RunResult(model=recipe.name, path=_GENERATED_PATH, device=chip, dtype="")
    row.generated_only = True
    row.missing = dict.fromkeys(("error", "latency_ms", "kernel_ms"), "nothing was run")
    return row


def _generate(session: Session, recipe: Recipe, row: RunResult, stages: bool) -> Model:
    title, settings = f"{recipe.name} for {row.device}", session.settings
    session.progress.show(title, "building")
    worker = session.crew.spawn(_GENERATOR, recipe, settings, variables=_NO_GPU)
    model = ask_to_build(session, worker, recipe)
    model.describe(row, settings)
    session.progress.show(title, "generating and assembling")
    try:
        vars(row).update(vars(worker.ask("generate", row, stages, timeout=settings.timeout)))
    except Failure as failure:
        session.crew.raise_if_stopped()
        failure.mark(row)
    worker.close()
    session.progress.show(title, row.status, done=True)
    session.save()
    return model
