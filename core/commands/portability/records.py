"""The row and request of `portability`."""

from dataclasses import dataclass, field
from typing import Any

from crosspath.records.artifacts import Artifacts
from crosspath.records.measurements import RunResult
from crosspath.records.row import Result
from crosspath.runtime.protocol import Request

# For each route, whether the model took it, and what came out or what stopped it.
Lowerings = dict[str, tuple[bool | None, str]]


@dataclass(kw_only=True)
class Answer:
    key: str
    """A name for the question that does not change."""
    question: str
    answer: str | None = None
    """None if it was not measured here."""
    command: str | None = None
    """What would measure it."""
    evidence: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    """What stands in the way, as FILE:LINE."""
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class PortabilityResult(Result):
    answers: list[Answer] = field(default_factory=list)
    """One for each question."""
    rows: list[RunResult] = field(default_factory=list)
    """What the answers rest on, without the kernels' code."""


class TryLowerings(Request[Lowerings], frozen=True):
    handler = "commands.portability.worker:try_lowerings"
    artifacts: Artifacts
