"""What a page is made of, beyond the blocks that every format shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from crosspath.base.records import Run


@dataclass(frozen=True)
class Verdict:
    sentence: str
    is_good: bool
    warnings: Sequence[str] = ()
    # What follows from it.
    choice: str = ""


@dataclass(frozen=True)
class Panel:
    title: str
    subtitle: str
    # Blocks, charts and the like: templates/parts.html has a macro for each kind.
    parts: Sequence[object]


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    panels: Sequence[Panel]


@dataclass(frozen=True)
class Workload:
    """One model on one device in one run."""

    run: Run
    title: str
    rows: list[Any]
    machine: str

    def panel(self, *parts: object) -> Panel:
        return Panel(self.title, self.machine, [part for part in parts if part])


@dataclass(frozen=True)
class Answers:
    # Each is a question, its answer, and then the evidence.
    lines: Sequence[Sequence[str]]
