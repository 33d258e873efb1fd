"""A path's stages, and the places in the model for which one is blamed."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import fx

from crosspath.base.errors import Unsupported, raised_at, reason_for
from crosspath.base.frames import file_and_line, short_path
from crosspath.capture.sites import site_at
from crosspath.commands.reduce.records import Fault
from crosspath.models.workload.workload import Workload
from crosspath.paths.contract import CompilerStage, Repro, Stages
from crosspath.paths.dynamo import dynamo_stage
from crosspath.paths.export.graph import export_stage
from crosspath.records.measurements import Location
from crosspath.records.path_info import PathInfo
from crosspath.worker.runner import LoadedModel

Site = tuple[str, int] | None
IN_TRACING = "the fault is in how the model's Python is traced, and not in its ops"


def first_stage(
    path: PathInfo, run_graph: Callable[..., Any] | None = None
) -> CompilerStage | None:
    """The one that reads the model's Python. None if the path does not declare one."""
    if path.uses_torch_export:
        return export_stage(run_graph or fx.GraphModule.__call__)
    if path.takes_compile_options and run_graph:
        return dynamo_stage("Dynamo", lambda graph, _: partial(run_graph, graph))
    return dynamo_stage("Dynamo", "eager") if path.takes_compile_options else None


def stages_of(loaded: LoadedModel, fault: Fault) -> Stages:
    path, declared = loaded.case.path, getattr(loaded.path, "stages", None)
    later = declared(fault.details) if declared else Stages([], path.name)
    return Stages(list(filter(None, [first_stage(path), *later.checked])), later.last)


def repro_of(loaded: LoadedModel, workload: Workload, fault: Fault) -> Repro | None:
    declared = getattr(loaded.path, "repro", None)
    return declared(workload, loaded.target, fault.details) if declared else None


def fails_alike(fault: Fault, error: Exception) -> bool:
    """Whatever the errors' details and places."""
    kinds = {re.split(r":| at ", reason)[0] for reason in (reason_for(error), fault.reason)}
    return fault.status == "failed" and len(kinds) == 1 and not isinstance(error, Unsupported)


def location(module: str, site: Site, detail: str) -> Location:
    if site is None:
        return Location(module, detail)
    return Location(module, detail, short_path(site[0]), site[1], site_at(*site, "").source)


def site_in(line: str | None) -> Site:
    file, _, number = (line or "").rpartition(":")
    return (file, int(number)) if file else None


def where_it_raises(error: Exception, stage: str) -> Location:
    site = site_in(raised_at(error.__cause__ or error))
    return location("", site, f"{stage} fails here: {reason_for(error)}")


def other_lines(sites: Iterable[Site], besides: Site) -> list[str]:
    return [file_and_line(s) for s in dict.fromkeys(sites) if s and s != besides]
