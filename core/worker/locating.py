"""`--locate` compiles the model once more, with taps on it."""

from crosspath.base.frames import short_path
from crosspath.base.records import Location, OutputCheck
from crosspath.capture.sites import site_at
from crosspath.models.workload.snapshot import load_snapshot
from crosspath.models.workload.training import GRADIENT
from crosspath.runtime.requests.building import Plan
from crosspath.runtime.requests.locating import WatchLines, WatchModules
from crosspath.worker.handlers import handles
from crosspath.worker.judge import judge
from crosspath.worker.loaded import LoadedCase
from crosspath.worker.reference import Oracle
from crosspath.worker.taps import Place, Taps

_TAPS = "output['taps']['"


@handles
def watch_modules(loaded: LoadedCase, request: WatchModules) -> tuple[Location | None, bool]:
    loaded.load(plan := request.plan)
    taps = Taps(loaded.workload.module)
    taps.watch_modules()
    wrong, _ = _first_wrong(loaded, plan, taps)
    if wrong is None:
        return None, False
    if (tap := _tap_of(wrong)) is None:
        after = "the forward pass is right" if GRADIENT in wrong.name else "its parts are right"
        name = wrong.name.replace("['result']", "")
        detail = f"{after}, and {name} is not: {wrong.reason}"
        return Location("", detail), GRADIENT not in name
    place, caller = taps.place_of(tap), taps.caller_of(tap)
    if caller and place.value == "its input":
        detail = f"what it passes to {place.module} is wrong: {wrong.reason}"
        return _location(caller, detail), True
    called = Place(place.module, "", caller.site if caller else None)
    return _location(called, f"its output is wrong: {wrong.reason}"), True


@handles
def watch_lines(loaded: LoadedCase, request: WatchLines) -> tuple[Location | None, bool]:
    loaded.load(plan := request.plan)
    taps = Taps(loaded.workload.module)
    if not taps.watch_lines(request.module):
        return None, False
    wrong, unmatched = _first_wrong(loaded, plan, taps)
    if wrong is None:
        return None, True
    if unmatched:
        place = taps.place_of(unmatched)
        detail = "eager does not run this line, and the next value that both have is wrong"
        return _location(place, f"{detail}: {wrong.reason}"), False
    if (tap := _tap_of(wrong)) is None:
        return None, False
    place = taps.place_of(tap)
    return _location(place, f"{place.value} is wrong: {wrong.reason}"), False


def _first_wrong(
    loaded: LoadedCase, plan: Plan, taps: Taps
) -> tuple[OutputCheck | None, str | None]:
    """Also the last tap before it, if that one has no counterpart in eager."""
    workload = loaded.workload
    reference = Oracle(workload, plan.snapshot, loaded.target).reference()
    load_snapshot(workload, plan.snapshot, str(loaded.target.device))
    taps.notes_callers = False
    compiled = loaded.path_module.prepare(workload, loaded.target)
    bound = compiled.bind(workload.inputs.fresh())
    for call in (1, 2):
        outcome, expected = compiled.read(compiled.call(bound)), reference.expected(call)
        wrong = {
            c.name: c
            for c in judge(outcome, expected, loaded.tolerance, call)
            if c.status == "wrong"
        }
        if all(name.startswith(_TAPS) for name in wrong):
            continue
        unmatched = None
        for name in outcome:
            if name.startswith(_TAPS) and name not in expected.eager:
                unmatched = name.removeprefix(_TAPS).removesuffix("']")
            elif name in wrong:
                return wrong[name], unmatched
            else:
                unmatched = None
        return next(check for name, check in wrong.items() if not name.startswith(_TAPS)), None
    return None, None


def _tap_of(check: OutputCheck) -> str | None:
    return (
        check.name.removeprefix(_TAPS).removesuffix("']") if check.name.startswith(_TAPS) else None
    )


def _location(place: Place, detail: str) -> Location:
    if place.site is None:
        return Location(place.module, detail)
    file, line = place.site
    return Location(place.module, detail, short_path(file), line, site_at(file, line, "").source)
