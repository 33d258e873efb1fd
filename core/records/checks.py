"""Statuses, and the results of checking one output or one call."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from crosspath.base.stats import Interval

Status = Literal[
    "ok",
    "wrong",
    "imprecise",
    "unverified",
    "unsupported",
    "failed",
    "crashed",
    "timeout",
    "not_run",
]
Stage = Literal["build", "export", "lowering", "compile", "run"]
StageListener = Callable[[Stage], None]

# A row with one of these ran to the end, and so has figures.
RAN: tuple[Status, ...] = ("ok", "wrong", "imprecise", "unverified")
WORST_FIRST: tuple[Status, ...] = (
    *("wrong", "failed", "crashed", "timeout", "unsupported"),
    *("imprecise", "unverified", "not_run", "ok"),
)


def worst_status(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=WORST_FIRST.index, default="ok")


@dataclass(frozen=True)
class OutputCheck:
    """One output of one call against the reference. Errors are relative to its size."""

    name: str
    call: int
    status: Status
    reason: str | None = None
    rms_error: float | None = None
    rms_allowed: float | None = None
    max_error: float | None = None
    max_allowed: float | None = None
    # It is wrong by an error that arithmetic in too few bits could leave, which a rerun tests.
    like_rounding: bool = False


@dataclass(kw_only=True)
class CallResult:
    """One call against the reference."""

    status: Status = "not_run"
    reason: str | None = None
    error: float | None = None
    # As in `OutputCheck`, for every output that is wrong.
    like_rounding: bool = False
    # It raised, and rightly, since eager does.
    raised: bool = False

    @property
    def is_finding(self) -> bool:
        """Whether it counts against the path."""
        return self.status not in ("ok", "unverified", "not_run")


@dataclass
class Trial(CallResult):
    """A path's answer on one more input."""

    name: str


@dataclass(kw_only=True)
class Step(CallResult):
    """One call of a sequence, on one path."""

    label: str
    compiled: bool = False
    # What made it compile, as the compiler puts it and in words.
    guard: str | None = None
    cause: str | None = None
    # It ran in eager, wholly or in part, past the recompile limit.
    fell_back: bool = False
    stall_s: float | None = None
    latency_ms: Interval | None = None
    samples_ms: list[list[float]] = field(default_factory=list)
