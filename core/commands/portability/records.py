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
    question: str
    # None if it was not measured here. `command` may then say what would measure it.
    answer: str | None = None
    command: str | None = None
    evidence: list[str] = field(default_factory=list)
    # As FILE:LINE, what stands in the way.
    lines: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class PortabilityResult(Result):
    answers: list[Answer] = field(default_factory=list)
    # What the answers rest on, without the kernels' code.
    rows: list[RunResult] = field(default_factory=list)


class TryLowerings(Request[Lowerings], frozen=True):
    handler = "commands.portability.worker:try_lowerings"
    artifacts: Artifacts
