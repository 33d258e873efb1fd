"""What is tuned in a program. A part is one kind of call of a component, such as a prefill."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from crosspath.commands.tune.model import TunedModel
from crosspath.commands.tune.pool import TuneJob
from crosspath.commands.tune.program.records import CallKind
from crosspath.commands.tune.program.runs import ProgramRun
from crosspath.commands.watch.records import Component

# Less of the program's time is left alone. A further kind needs more, as it has its own weights.
_LEAST_SHARE, _LEAST_FURTHER_SHARE = 0.03, 0.06
# On a GPU, the first call's start-up can make every other share in the survey this much smaller.
_DILUTED = 0.1


@dataclass(eq=False)
class Part:
    component: Component
    kind: CallKind
    name: str
    # A name for its files.
    label: str
    # Of the program's time, in the survey.
    component_share: float
    # Whether its component has a more costly kind of call.
    is_further: bool
    # Its own share: in the survey, or else once it is warm.
    share: float
    left_alone: str | None = None
    weights: str | None = None
    # As `environment["tuning"]` is for a model.
    tuning: dict[str, Any] | None = None
    candidates: TunedModel | None = None
    winner: TuneJob | None = None
    # What the run that checked its swap found.
    checked: dict[str, Any] = field(default_factory=dict)

    def take_winner(self) -> None:
        self.winner, self.left_alone = self.candidates.winner if self.candidates else None, None
        if self.winner is None:
            self.left_alone = "no candidate could be verified"
        elif self.winner.row.is_eager:
            self.winner, self.left_alone = None, "no candidate is clearly faster than eager"

    def about(self) -> dict[str, Any]:
        winner = self.winner and self.winner.row.path
        own = {"name": self.name, "left_alone": self.left_alone, "tuning": self.tuning}
        return own | {"winner": winner} | self.checked


@dataclass
class Surveyed:
    component: Component
    share: float
    parts: list[Part] = field(default_factory=list)
    # Why it has no part.
    left_alone: str | None = None
    times: dict[str, float] = field(default_factory=dict)

    def about(self) -> dict[str, Any]:
        winners = dict.fromkeys(part.winner.row.path for part in self.parts if part.winner)
        return {
            "component": self.component.name,
            "class": self.component.kind,
            "share": self.share,
            "calls": self.component.calls,
            "winner": ", ".join(winners) or None,
            "left_alone": self.left_alone,
            "parts": [part.about() for part in self.parts],
        } | self.times


def components_of(survey: ProgramRun) -> list[Surveyed]:
    """The most costly first."""
    found: list[Surveyed] = []
    labels: list[str] = []
    for component in sorted(survey.report.components, key=lambda each: -each.seconds):
        seen = survey.report.parts[component.name]
        found.append(own := Surveyed(component, component.seconds / (survey.report.work_s or 1)))
        at_most = own.share if component.device == "cpu" else own.share / _DILUTED
        kinds = _worth_tuning(seen.kinds, at_most)
        if at_most < _LEAST_SHARE:
            own.left_alone = f"it took under {_LEAST_SHARE:.0%} of the first run's time"
        elif not kinds:
            unlike = "its calls differ in more than their tensors, and no kind is frequent"
            own.left_alone = seen.problem or unlike
        for kind in kinds:
            name = component.name + (f" as on call {kind.first_call}" if kinds[1:] else "")
            labels.append(_label(name, labels))
            standing = own.share, bool(own.parts), own.share * kind.covered
            own.parts.append(Part(component, kind, name, labels[-1], *standing))
    return found


def weigh_again(parts: Sequence[Part], warm: ProgramRun) -> None:
    for part in parts:
        part.share = warm.seconds_in_part(part.name) / (warm.report.work_s or 1)
        if part.share < (least := _LEAST_FURTHER_SHARE if part.is_further else _LEAST_SHARE):
            part.left_alone = f"once it is warm, it takes under {least:.0%} of the time"


def _worth_tuning(kinds: Sequence[CallKind], share: float) -> list[CallKind]:
    costly = [kind for kind in kinds if share * kind.covered >= _LEAST_SHARE]
    return costly[:1] + [k for k in costly[1:] if share * k.covered >= _LEAST_FURTHER_SHARE]


def _label(name: str, taken: Sequence[str]) -> str:
    label = re.sub(r"\W+", "_", name, flags=re.ASCII)
    while label.lower() in map(str.lower, taken):
        label += "_"
    return label
