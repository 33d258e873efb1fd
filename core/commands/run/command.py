"""`run`: each path's verdict, latency, kernels and memory, set against eager's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from crosspath.base.errors import CrosspathError
from crosspath.commands.run.against import run_against
from crosspath.commands.run.passes import MEASURING_OPTIONS, default_passes
from crosspath.engine import schedule as comparison
from crosspath.engine.command import Models, command
from crosspath.engine.flags import Flag
from crosspath.engine.jobs import make_cases, make_jobs
from crosspath.engine.live import sent_to_workers
from crosspath.engine.options import SAVING, TRIALS, Settings, read_options, refuse
from crosspath.engine.path_registry import choose_paths
from crosspath.engine.replacing import ReplaceKernels, raise_if_refused, with_replaced_kernels
from crosspath.engine.session import open_session
from crosspath.records.case import ModelSpec
from crosspath.records.measurements import RunResult
from crosspath.records.run import Run

if TYPE_CHECKING:
    from torch import nn


_AGAINST = Flag("Time this commit beside the working tree, and report what changed.", "REF")
_AGAINST_PYTHON = Flag("The same, for this interpreter's packages.", "PYTHON")


@command(*MEASURING_OPTIONS, TRIALS.plus("steps"), SAVING.plus("shard", "resume"))
def run(
    models: Models,
    *,
    against: Annotated[str | None, _AGAINST] = None,
    against_python: Annotated[str | os.PathLike[str] | None, _AGAINST_PYTHON] = None,
    replace_kernels: ReplaceKernels = None,
    **options: Any,
) -> Run:
    """Which path is right, and which is fastest?

    Raises CrosspathError for bad input. A path that fails is a row, not an exception.
    With `against` or `against_python`, the answer is that of `diff`.
    """
    settings = read_options(options)
    specs = settings.specs(models)
    if replace_kernels is not None:
        refuse(options, ("resume", "quantize", "ranks"), "--replace-kernels")
        if against or against_python:
            raise CrosspathError("--against does not go with --replace-kernels.", "Leave one out.")
        settings, edited = replace(settings, all_trials=True), Path(replace_kernels)
        return raise_if_refused(compare_paths("run", specs, settings, default_passes(), edited))
    if against is None and against_python is None:
        return compare_paths("run", specs, settings, default_passes())
    if "" in (against, against_python):
        raise CrosspathError("--against is empty.", "Name a commit or an interpreter.")
    refuse(options, ["resume"], "--against")
    python = os.fspath(against_python) if against_python else None
    return run_against(specs, replace(settings, all_trials=True), against, python)


def compare(
    module: "nn.Module", args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Run:
    """`run` for a live module, on the device that it is on. The workers get copies of it."""
    with sent_to_workers(module, args, kwargs, None, options) as (specs, settings):
        return compare_paths("run", specs, settings, default_passes())


def compare_paths(
    name: str,
    specs: Sequence[ModelSpec],
    settings: Settings,
    passes: comparison.Passes[RunResult],
    edited_kernels: Path | None = None,
) -> Run:
    cases = make_cases(specs, settings, partial(choose_paths, settings.paths))
    cases = with_replaced_kernels(cases, edited_kernels) if edited_kernels else cases
    with open_session(name, settings) as session:
        comparison.compare(session, make_jobs(session, cases, RunResult), passes)
    return session.run
