"""A run: the answer to one command."""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

FORMAT = 1


@dataclass(frozen=True)
class Advice:
    """The verdict on one workload."""

    workload: str
    correctness: str
    choice: str
    # The path to use, if one can be recommended.
    use: str | None
    all_right: bool

    @property
    def text(self) -> str:
        return f"{self.correctness} {self.choice}"


@dataclass(kw_only=True)
class Run:
    """The answer to one command."""

    format: int = FORMAT
    command: str
    complete: bool = False
    environment: dict[str, Any]
    results: list[Any]
    verdicts: list[Advice] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """For `check`, whether nothing regressed; for the others, whether every row is right."""
        return all(getattr(row, "passed", row.is_correct) for row in self.results)

    def render(self, format: str) -> str:
        # Reports lie above the records, and only a caller that prints a run needs them.
        return resolve_name("crosspath.reports:render_run")(self, format)

    def __str__(self) -> str:
        return self.render("table")

    def _repr_markdown_(self) -> str:
        return self.render("markdown")

    def _repr_html_(self) -> str:
        return self.render("notebook")
