"""Tries the winners in the program, and takes back those that change its output or slow it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from crosspath.commands.tune.budget import Budget
from crosspath.commands.tune.program.printed import Printed
from crosspath.commands.tune.program.records import PartOrder
from crosspath.commands.tune.program.runs import Program, ProgramFailed, ProgramRun

_MOST_PAIRS = 3


@dataclass
class InPlace:
    program: Program
    # Every part that was captured, to be warmed up as it is.
    originals: dict[str, PartOrder]
    # For each part, how to swap its winner in. One that is taken back is replaced or removed.
    swaps: dict[str, PartOrder]
    tolerance: float
    # Is told a part and why its swap goes, and gives the next to try there, if any.
    take_back: Callable[[str, str], PartOrder | None]
    # Runs of the program as it is, and with `swaps`.
    before: list[ProgramRun] = field(default_factory=list)
    after: list[ProgramRun] = field(default_factory=list)
    checked: ProgramRun | None = None

    def settle(self, earlier: Sequence[ProgramRun], budget: Budget) -> None:
        """`earlier` runs were unmodified too, and show what varies by itself."""
        if not self.swaps:
            return
        self._time_before()
        texts = [run.printed for run in (*earlier, *self.before)]
        self.printed = Printed(texts, self.tolerance)
        self.varying = set(self.before[0].report.differing)
        while self.swaps and (faults := self._faults() or self._losers(budget)):
            now = self.swaps | {name: self.take_back(name, why) for name, why in faults.items()}
            self.swaps = {name: order for name, order in now.items() if order}
            self.after, self.checked = [], None

    def _time_before(self) -> None:
        self.before.append(self.program.run("timing it as it is", self.originals, self.tolerance))

    def _faults(self) -> dict[str, str]:
        found = self._try("checking the swaps against the originals", self.swaps)
        if isinstance(found, dict):
            return found
        if isinstance(found, str):
            return self._blame(found)
        self.checked = found
        return {}

    def _try(self, why: str, swaps: dict[str, PartOrder]) -> ProgramRun | dict[str, str] | str:
        """The run if all is well. Or else the parts that are at fault, or only what is wrong."""
        try:
            run = self.program.run(why, self.originals | swaps, self.tolerance)
        except ProgramFailed as failure:
            return f"with it, {failure.cause.rstrip('.')}"
        parts = {name: part for name, part in run.report.parts.items() if name in swaps}
        if faults := {name: part.problem for name, part in parts.items() if part.problem}:
            return faults
        changed = (
            f"of what the models returned, {how}" if at == "count" else f"in return {at}, {how}"
            for at, how in run.report.differing.items()
            if at not in self.varying
        )
        if change := next(changed, None) or self.printed.difference(run.printed):
            return f"it changes the program's output: {change}"
        unused = (name for name in swaps if name not in parts or not parts[name].swapped_calls)
        return dict.fromkeys(unused, "none of the program's calls reached it") or run

    def _blame(self, why: str) -> dict[str, str]:
        """Each is tried alone. If only all together do it, the one with the least time goes."""
        alone = {}
        for name, order in self.swaps.items() if len(self.swaps) > 1 else ():
            found = self._try(f"with only {name} swapped", {name: order})
            if not isinstance(found, ProgramRun):
                alone[name] = found if isinstance(found, str) else found[name]
        together = f"together with the other swaps, {why}" if len(self.swaps) > 1 else why
        return alone or {min(self.swaps, key=self.before[0].seconds_in_part): together}

    def _losers(self, budget: Budget) -> dict[str, str]:
        unchecked = {name: replace(order, tolerance=None) for name, order in self.swaps.items()}
        while True:
            found = self._try("timing it with the swaps", unchecked)
            if not isinstance(found, ProgramRun):
                return found if isinstance(found, dict) else self._blame(found)
            self.after.append(found)
            losers, pair_s = self._slower_so_far(), found.wall_s + self.before[-1].wall_s
            # One slow run can be noise, and to take a swap back throws its search away.
            if len(self.after) == _MOST_PAIRS or (pair_s > budget.left_s and not losers):
                return losers
            self._time_before()

    def _slower_so_far(self) -> dict[str, str]:
        both = (self.before, self.after)
        spent = {
            name: [median(run.seconds_in_part(name) for run in runs) for runs in both]
            for name in self.swaps
        }
        losers = {
            name: f"it loses in place: its calls took {new:.3g} s, and the original's {old:.3g} s"
            for name, (old, new) in spent.items()
            if new >= old
        }
        old, new = (median(run.report.work_s for run in runs) for runs in both)
        if not losers and new >= old:
            least = min(spent, key=lambda name: spent[name][0] - spent[name][1])
            losers[least] = f"it loses in place: the program took {new:.3g} s, and not {old:.3g} s"
        return losers
