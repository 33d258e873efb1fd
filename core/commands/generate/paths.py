"""The paths of `generate`, which may have knobs turned, as in `inductor+captured+joined`."""

from dataclasses import replace
from itertools import combinations

from crosspath.base.errors import CrosspathError, suggest
from crosspath.engine.knobs import SearchContext, knobs_for, with_knobs
from crosspath.engine.options import Settings
from crosspath.engine.path_registry import choose_paths, device_kind, known_paths
from crosspath.records.artifacts import ModelTraits
from crosspath.records.case import Case, ModelSpec
from crosspath.records.measurements import RunResult
from crosspath.records.path_info import PathInfo


def paths_to_run(settings: Settings, spec: ModelSpec, device: str) -> list[PathInfo]:
    usual = [
        path.name
        for path in known_paths().values()
        if device_kind(device) in path.generates_on
        and (spec.kind == "hf" or not path.only_generates)
    ]
    return [_named(name, device) for name in settings.paths or usual]


def _named(name: str, device: str) -> PathInfo:
    plain, *changes = name.split("+")
    (path,) = choose_paths([plain], device, generating=True)
    return replace(path, changes=tuple(changes))


def turn_knobs(case: Case) -> Case:
    names, usual = case.path.changes, case.path.stands_for
    if not (names or usual):
        return case
    unrun = RunResult(model="", path="", device="", dtype="")
    at = SearchContext(case, "", ModelTraits(), False, False, False, lambda: unrun, is_unseen=True)
    knobs = {} if case.path.only_generates else knobs_for(case.path, at)
    if (unknown := next((name for name in names if name not in knobs), None)) is not None:
        raise CrosspathError(
            f"generate has no change {unknown!r} for {case.path.name} on {case.device}."
            + suggest(unknown, knobs),
            f"It has: {', '.join(knobs) or 'none'}.",
        )
    turned = [knobs[name] for name in (*usual, *names) if name in knobs]
    for first, second in combinations(turned, 2):
        if first is second or (first.group and first.group == second.group):
            raise CrosspathError(
                f"{case.label} has both {first.name} and {second.name}.", "Keep one of them."
            )
    case = with_knobs(case, turned)
    return replace(case, path=replace(case.path, changes=names))
