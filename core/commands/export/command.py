"""`export`: verify and time a path, then write what was verified."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from crosspath.base.errors import CrosspathError
from crosspath.commands.export.folder import export_to, for_export, refuse_other_files
from crosspath.commands.export.records import ExportResult
from crosspath.engine import passes
from crosspath.engine.command import ModelName, Models, Sweep, command
from crosspath.engine.flags import Flag, sweep_steps
from crosspath.engine.jobs import Job, compile_parallel, make_jobs, refuse_unused_compile_options
from crosspath.engine.obstacles import find_obstacles
from crosspath.engine.options import (
    COMPILING,
    DEVICE,
    MODEL,
    PATHS,
    SAVING,
    TIMING,
    TRIALS,
    read_options,
)
from crosspath.engine.path_registry import choose_paths, known_paths
from crosspath.engine.prepare import one_model, prepare_with_calls
from crosspath.engine.replacing import ReplaceKernels, kernel_files, raise_if_refused, with_kernels
from crosspath.engine.rounding import tell_rounding_from_faults
from crosspath.engine.schedule import Comparison
from crosspath.engine.session import open_session
from crosspath.engine.steps import follow_state
from crosspath.engine.trials import try_inputs
from crosspath.records.path_info import PathInfo
from crosspath.records.run import Run
from crosspath.reports import formatting
from crosspath.runtime.protocol import Failure

_TO = "The folder for the files. Several paths get a sub-folder each."
_TIMING_S = 1.0


@command(
    MODEL.plus("inputs", "submodule"),
    DEVICE.plus("autocast"),
    PATHS,
    COMPILING.plus("compile_options"),
    TRIALS,
    TIMING,
    SAVING,
    is_gate=True,
)
def export(
    models: Models,
    to: Annotated[ModelName, Flag(_TO, "DIR", Path)],
    sweep: Sweep = None,
    replace_kernels: ReplaceKernels = None,
    **options: Any,
) -> Run:
    """Give me the files to ship.

    A path that is not exported is a row whose `files` is empty, and the run has then not passed.
    """
    settings, steps = replace(read_options(options), all_trials=True), sweep_steps(sweep or {})
    spec, device = one_model(models, settings, steps, "export"), settings.device[0]
    folders = _folders(settings.paths, device, Path(to), settings.out)
    refuse_unused_compile_options(settings, folders)
    edited = () if replace_kernels is None else kernel_files(replace_kernels, folders)
    jobs = []
    with open_session("export", settings) as session:
        spec = for_export(spec)
        artifacts = prepare_with_calls(session, spec, steps, infer=True)
        for path, folder in folders.items():
            case = with_kernels(settings.case(spec, path, device), edited)
            case = replace(case, lists_kernels=False, for_export=True)
            (job,) = make_jobs(session, [case], ExportResult)
            session.run.results.append(job.row)
            job.take(artifacts)
            _export(job, folder)
            job.close()
            jobs.append(job)
            session.save()
        find_obstacles(jobs)
    return raise_if_refused(session.run)


def _folders(
    names: tuple[str, ...], device: str, to: Path, out: Path | None
) -> dict[PathInfo, Path]:
    able = ", ".join(
        n for n, path in known_paths().items() if path.export_kind and not path.shapes_only
    )
    if not names:
        raise CrosspathError("export needs a path.", f"Give --paths one or more of: {able}.")
    paths = list(dict.fromkeys(choose_paths(names, device)))
    for path in (path for path in paths if not path.export_kind):
        raise CrosspathError(f"{path.name} has no files to export.", f"These have: {able}.")
    folders = {p: to / re.sub(r"\W+", "-", p.name) if paths[1:] else to for p in paths}
    for folder in folders.values():
        refuse_other_files(folder, out)
    return folders


def _export(job: Job[Any], folder: Path) -> None:
    row, comparison = job.row, Comparison(job.session, [job])
    compile_parallel([job], passes.verify_on_all_calls, 1)
    if row.status in ("ok", "unverified"):
        passes.time(comparison, _TIMING_S)
        follow_state(job)
        try_inputs(comparison)
    tell_rounding_from_faults(job, passes.verify_on_all_calls)
    if why := _why_not(row):
        row.missing["files"] = why
        return
    try:
        row.files, row.passed = export_to(job, folder), True
    except Failure as failure:
        row.missing["files"], row.traceback = failure.reason, failure.traceback


def _why_not(row: ExportResult) -> str | None:
    if row.status not in ("ok", "unverified"):
        return f"the row is {row.status}"
    if row.status == "unverified" and row.notice("training-mode"):
        return "it could not be verified, and the module is in training mode; call .eval() on it"
    if not row.passes_trials:
        return f"it is {formatting.trial_problem(row)}"
    return None if row.compilation.took_effect else "the path did not do what its name says"
