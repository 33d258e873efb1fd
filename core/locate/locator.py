"""The worker behind `--locate`. It compiles the model once more, with taps on it."""

from crosspath.capture.sites import site_at
from crosspath.frames import short_path
from crosspath.locate.taps import Place, Taps
from crosspath.measure.bench import Bench
from crosspath.measure.judge import judge
from crosspath.measure.plans import Plan
from crosspath.measure.reference import Oracle
from crosspath.models.workload.snapshot import load_snapshot
from crosspath.models.workload.training import GRADIENT
from crosspath.records import Location, OutputCheck

_TAPS = "output['taps']['"


class Locator(Bench):
    def watch_modules(self, plan: Plan) -> tuple[Location | None, bool]:
        """Where the fault is, if it is still there, and whether lines could say more."""
        plan = self._tapped(plan)
        self._taps.watch_modules()
        wrong, _ = self._first_wrong(plan)
        if wrong is None:
            return None, False
        if (tap := _tap_of(wrong)) is None:
            after = "the forward pass is right" if GRADIENT in wrong.name else "its parts are right"
            name = wrong.name.replace("['result']", "")
            detail = f"{after}, and {name} is not: {wrong.reason}"
            return Location("", detail), GRADIENT not in name
        place, caller = self._taps.place_of(tap), self._taps.caller_of(tap)
        if caller and place.value == "its input":
            detail = f"what it passes to {place.module} is wrong: {wrong.reason}"
            return _location(caller, detail), True
        called = Place(place.module, "", caller.site if caller else None)
        return _location(called, f"its output is wrong: {wrong.reason}"), True

    def watch_lines(self, plan: Plan, module: str) -> tuple[Location | None, bool]:
        """The line, if one is found, and whether the fault vanished."""
        plan = self._tapped(plan)
        if not self._taps.watch_lines(module):
            return None, False
        wrong, unmatched = self._first_wrong(plan)
        if wrong is None:
            return None, True
        if unmatched:
            place = self._taps.place_of(unmatched)
            detail = "eager does not run this line, and the next value that both have is wrong"
            return _location(place, f"{detail}: {wrong.reason}"), False
        if (tap := _tap_of(wrong)) is None:
            return None, False
        place = self._taps.place_of(tap)
        return _location(place, f"{place.value} is wrong: {wrong.reason}"), False

    def _tapped(self, plan: Plan) -> Plan:
        plan = self.load(plan)
        self._taps = Taps(self.workload.module)
        return plan

    def _first_wrong(self, plan: Plan) -> tuple[OutputCheck | None, str | None]:
        """Also the last tap before it, if that one has no counterpart in eager."""
        workload = self.workload
        reference = Oracle(workload, plan.snapshot, self.target).reference()
        load_snapshot(workload, plan.snapshot, str(self.target.device))
        self._taps.notes_callers = False
        compiled = self.path_module.prepare(workload, self.target)
        bound = compiled.bind(workload.inputs.fresh())
        for call in (1, 2):
            outcome, expected = compiled.read(compiled.call(bound)), reference.expected(call)
            wrong = {
                c.name: c
                for c in judge(outcome, expected, self.tolerance, call)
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
