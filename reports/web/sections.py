"""Gathers the pages of several runs into the sections of one HTML report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from crosspath.analysis import comparability
from crosspath.base.text import assignments, listing
from crosspath.commands import COMMANDS
from crosspath.records.kernels import SourceLine
from crosspath.records.row import Result
from crosspath.records.run import Run
from crosspath.reports import across_runs, formatting
from crosspath.reports.across_runs import Column
from crosspath.reports.document import (
    Block,
    Bullets,
    ByFormat,
    Panel,
    Paragraph,
    Remarks,
    Table,
    Verdict,
)
from crosspath.reports.pages import fusion as fusion_page
from crosspath.reports.pages import kernels as kernels_page
from crosspath.reports.pages import run as run_page
from crosspath.reports.pages.breaks import BreakSites

# These store the same rows, so the report of any of them has all three pages.
_ALIKE = ("run", "kernels", "fusion")
_FIRST = {"verdict": "Verdict", "diff": "Changes"}
# A section with any other key comes between, under its own name.
_LAST = {
    "latency": "Latency",
    "compile": "Compile time",
    "memory": "Memory",
    "fusion": "Fusion map",
    "roofline": "Roofline",
    "shapes": "Shapes",
    "breaks": "Graph breaks",
    "portability": "Portability",
    "environment": "Environment",
}


@dataclass(frozen=True)
class Card:
    title: str
    subtitle: str = ""
    # templates/parts.html has a macro for each kind.
    parts: list[object] = field(default_factory=list)
    is_fallback: bool = False


def sections(
    runs: Sequence[Run], sides: Sequence[Column], by: str
) -> list[tuple[str, str, list[Card]]]:
    """The key, title and cards of each."""
    report = _Report(runs, sides)
    report.card("latency", "").parts.extend(across_runs.page(sides))
    for run in sorted(runs, key=lambda run: run.command not in _ALIKE):
        report.add(run, _blocks(run, by), report.card(run.command, ""))
    cautions = across_runs.warnings(sides)
    if not all(run.complete for run in runs):
        cautions.append("A run was stopped before it finished.")
    if cautions:
        report.cards["verdict"].append(Card("", "", [Verdict("", False, warnings=cautions)]))
    report.cards["environment"] = [*_environments(runs, sides)]
    own = {key: key.capitalize() for key in report.cards if key not in _FIRST | _LAST}
    titles = _FIRST | own | _LAST
    return [(key, title, cards) for key, title in titles.items() if (cards := report.shown(key))]


def _blocks(run: Run, by: str) -> list[Block]:
    if run.command in _ALIKE:
        return [*run_page.page(run), *fusion_page.page(run, by), *kernels_page.page(run)]
    return COMMANDS[run.command].blocks(run)


class _Report:
    def __init__(self, runs: Sequence[Run], sides: Sequence[Column]) -> None:
        self._sides = sides
        self.cards: dict[str, list[Card]] = {"verdict": []}
        # By a card's title and subtitle.
        self._said: dict[tuple[str, str], set[str]] = {}
        self._sources: dict[str, dict[str, SourceLine]] = {}
        for title, rows in formatting.by_workload(row for r in runs for row in r.results).items():
            for row in rows:
                self._sources.setdefault(title, {}).update(getattr(row, "source_lines", {}))

    def card(self, section: str, title: str, subtitle: str = "", is_fallback: bool = False) -> Card:
        """A workload has one card in a section."""
        cards, new = self.cards.setdefault(section, []), Card(title, subtitle, [], is_fallback)
        for card in cards:
            if title and replace(card, parts=[]) == new:
                return card
        cards.append(new)
        return new

    def add(self, run: Run, parts: Sequence[object], card: Card) -> Card:
        """Returns the card that the next part goes in: a footnote follows its panel."""
        for part in parts:
            said = self._said.setdefault((card.title, card.subtitle), set())
            if isinstance(part, Panel):
                subtitle = _subtitle(run, part.row, self._sides) if part.row else ""
                card = self.card(part.section, part.title, subtitle, part.is_fallback)
                self.add(run, part.blocks, card)
            elif isinstance(part, ByFormat):
                self.add(run, part.html, card)
            elif isinstance(part, Verdict):
                self.card("verdict", card.title, card.subtitle).parts.append(
                    replace(part, warnings=[text for text in part.warnings if text not in said])
                )
                said.update(part.warnings)
            elif isinstance(part, Remarks):
                card.parts.append(Bullets([text for text in part.items if text not in said]))
                said.update(part.items)
            elif isinstance(part, BreakSites):
                card.parts.extend(part.excerpts(self._sources.get(card.title, {})))
            else:
                card.parts.append(part)
        return card

    def shown(self, section: str) -> list[Card]:
        empty = (None, Paragraph(""), Bullets([]))
        cards = [
            replace(card, parts=[part for part in card.parts if part not in empty])
            for card in self.cards.get(section, ())
        ]
        titles = {card.title for card in cards if not card.is_fallback}
        return [
            card for card in cards if card.parts and not (card.is_fallback and card.title in titles)
        ]


def _machine(run: Run, row: Result) -> str:
    torch = f"torch {run.environment.get('versions', {}).get('torch', '?')}"
    if getattr(row, "generated_only", False):
        return torch
    return f"{comparability.hardware_name(run.environment, row.device)}, {torch}"


def _subtitle(run: Run, row: Result, sides: Sequence[Column]) -> str:
    return _letters(run, [side for side in sides if side.device == row.device]) + _machine(run, row)


def _letters(run: Run, sides: Sequence[Column]) -> str:
    """A run that timed nothing has those of the runs that were made on its machine."""
    alike = [s for s in sides if _machine(run, s.rows[0]) == _machine(s.run, s.rows[0])]
    own = [side for side in sides if side.run is run] or alike
    return f"{', '.join(side.label for side in own)}: " if own else ""


def _environments(runs: Sequence[Run], sides: Sequence[Column]) -> Iterator[Card]:
    shown: dict[str, tuple[list[str], dict[str, Any]]] = {}
    for run in runs:
        compared: dict[str, Any] = {
            s: run.environment[s] for s in ("before", "after") if s in run.environment
        }
        for name, environment in (compared or {run.command: run.environment}).items():
            key = repr([environment.get(part) for part in ("hardware", "versions", "settings")])
            names, _ = shown.setdefault(key, ([], environment))
            names.append(f"{_letters(run, sides)}{name}, {environment.get('started', 'undated')}")
    for names, environment in shown.values():
        yield Card("; ".join(names), "", [_environment_table(environment)])
    given = {run.command for run in runs}
    absent = [name for name in ("shapes", "breaks", "portability") if name not in given]
    if absent and given.intersection(_ALIKE):
        said = f"No run was given of {listing([f'`crosspath {name}`' for name in absent])}."
        yield Card("Not in this report", "", [Paragraph(said)])


def _environment_table(environment: Mapping[str, Any]) -> Table:
    hardware = environment.get("hardware", {})
    memory = hardware.get("memory_bytes")
    chosen = {key: value for key, value in environment.get("settings", {}).items() if value}
    chosen |= {key: ",".join(map(str, v)) for key, v in chosen.items() if isinstance(v, list)}
    if "seed" in environment:
        chosen["seed"] = environment["seed"]
    gpus = [f"{gpu['name']}, driver {gpu.get('driver', '?')}" for gpu in hardware.get("gpus", [])]
    facts = {
        "system": hardware.get("system"),
        "CPU": hardware.get("cpu"),
        "cores": hardware.get("cores"),
        "memory": memory and formatting.size(memory),
        "GPUs": "; ".join(gpus),
        "software": formatting.software(environment.get("versions", {})),
        "settings": assignments(chosen),
        "variables": assignments(environment.get("variables", {})),
        "allocator": assignments(environment.get("allocator", {})),
    }
    return Table(("what", "as recorded"), [[k, str(v)] for k, v in facts.items() if v], "lw")
