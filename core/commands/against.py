"""`run --against`: two commits or installations, timed in turns and reported as a diff."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from crosspath.base.cases import Case, Recipe
from crosspath.base.errors import CrosspathError
from crosspath.base.records import Run, RunResult
from crosspath.commands.diff.command import diff
from crosspath.engine import origins
from crosspath.engine.comparison import Comparison, compare
from crosspath.engine.jobs import make_cases, make_jobs
from crosspath.engine.passes import usual_passes
from crosspath.engine.paths import choose_paths
from crosspath.engine.ratios import set_against_each_other
from crosspath.engine.session import Session, open_session
from crosspath.engine.settings import Settings
from crosspath.runtime.requests.building import Model
from crosspath.storage.runs import RunFolder

# A change of a few percent takes more rounds than telling compilers apart does.
_SECONDS_A_PATH = 4.0


def run_against(
    recipes: Sequence[Recipe], settings: Settings, ref: str | None, python: str | None
) -> Run:
    for recipe in recipes if ref else ():
        if recipe.kind == "block" or (recipe.is_from_library and recipe.source[0] != "/"):
            raise CrosspathError(
                f"{recipe.name} is not in your repository, so it is the same at every commit.",
                "Name your own file or module, or use --against-python.",
            )
    out = settings.out
    with RunFolder(out) as folder:
        with (
            open_session("run", replace(settings, out=out and out / "after")) as after,
            after.beside("run", out and out / "before") as before,
        ):
            _measure_both(before, after, recipes, ref, python)
        changes = diff(before.run, after.run)
        if shared := before.run.environment.get("shared_submodules"):
            warning = f"Both sides use the working tree's submodules: {', '.join(shared)}."
            changes.environment["warnings"].append(warning)
        folder.save(changes)
    return changes


def _measure_both(
    before: Session, after: Session, recipes: Sequence[Recipe], ref: str | None, python: str | None
) -> None:
    scratch, settings = after.pool.new_folder(), after.settings
    checkout = origins.check_out(ref, scratch) if ref else None
    installation = origins.find_installation(python, scratch) if python else None
    label = " ".join([*[f"at {ref}"] * bool(ref), *[f"under {python}"] * bool(python)])
    before.run.environment["origin"] = label
    before.run.environment["rounds"] = after.run.environment["rounds"] = secrets.token_hex(8)
    if checkout:
        before.run.environment["commit"] = checkout.commit
        before.run.environment["shared_submodules"] = list(checkout.submodules)
    if installation:
        before.run.environment["versions"] = installation.versions
    other = {r: origins.origin_of(r, label, checkout, installation) for r in recipes}
    ours = make_cases(recipes, settings, partial(choose_paths, settings.paths))
    theirs = (replace(case, origin=other[case.recipe]) for case in ours)
    old, new = make_jobs(before, theirs, RunResult), make_jobs(after, ours, RunResult)
    before.run.results, after.run.results = ([job.row for job in side] for side in (old, new))

    def built(case: Case, model: Model) -> None:
        if checkout and case.origin:
            origins.refuse_working_files(case.origin, checkout, list(model.sources))

    passes = replace(usual_passes(_SECONDS_A_PATH), conclude=[_conclude_each_side], built=built)
    # A row and its earlier self are neighbours in every round.
    compare(after, [job for pair in zip(old, new, strict=True) for job in pair], passes, False)


def _conclude_each_side(comparison: Comparison[RunResult]) -> None:
    for origin in {job.case.origin for job in comparison.jobs}:
        set_against_each_other(comparison.from_origin(origin))
