"""A run: the answer to one command."""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

FORMAT = 1


@dataclass(frozen=True)
class Advice:
    """The verdict on one workload."""

    workload: str
    """The model, device and precision, in words."""
    correctness: str
    """Which paths are right, in words."""
    choice: str
    """Which path to use and why, in words."""
    use: str | None
    """The path to use, if one can be recommended."""
    all_right: bool
    """Whether every path is right."""

    @property
    def text(self) -> str:
        return f"{self.correctness} {self.choice}"


@dataclass(kw_only=True)
class Run:
    """The answer to one command."""

    format: int = FORMAT
    """The version of this format. Later releases open every earlier one."""
    command: str
    """The command that made it."""
    complete: bool = False
    """False if the run was stopped."""
    environment: dict[str, Any]
    """The machine, the versions and the settings."""
    results: list[Any]
    """The rows."""
    verdicts: list[Advice] = field(default_factory=list)
    """One for each workload that was compared."""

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
