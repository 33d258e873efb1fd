"""Statuses, and the results of checking one output or one call."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from crosspath.base.stats import Interval

Status = Literal[
    "ok",  # It ran, and its answer is right.
    "wrong",  # Its answer is outside the allowed error. It is timed, but never ranked.
    "imprecise",  # Its error is too large, and comes from rounding in too few bits.
    "unverified",  # It cannot be judged: eager disagrees with itself, or a near-tie flipped.
    "unsupported",  # The path cannot take this model, device or dtype.
    "failed",  # It raised. `stage` says where.
    "crashed",  # Its worker died.
    "timeout",  # Its worker did not finish within `--timeout`.
    "not_run",  # The run was stopped first, or eager gave nothing to compare with.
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
    """The output, changed input or changed buffer."""
    call: int
    """Which of the calls that were verified, from 1."""
    status: Status
    reason: str | None = None
    rms_error: float | None = None
    """Relative to the reference's RMS."""
    rms_allowed: float | None = None
    """The limit on `rms_error`."""
    max_error: float | None = None
    """Relative to the reference's largest value."""
    max_allowed: float | None = None
    """The limit on `max_error`."""
    like_rounding: bool = False
    """It is wrong by an error that rounding could leave, which a rerun tests."""
    not_finite: bool = False
    """It is wrong by a NaN or an infinity, where eager has a number."""


def are_off_in_value(checks: Iterable[OutputCheck]) -> bool:
    """Whether some are wrong, and each of those by a finite error, not by its form or a NaN."""
    errors = [check.rms_error for check in checks if check.status == "wrong"]
    return bool(errors) and all(errors)


@dataclass(kw_only=True)
class CallResult:
    """One call against the reference."""

    status: Status = "not_run"
    reason: str | None = None
    error: float | None = None
    """The worst relative RMS error."""
    like_rounding: bool = False
    """Every wrong output has an error that rounding could leave."""
    raised: bool = False
    """It raised, and rightly, since eager does."""

    @property
    def is_finding(self) -> bool:
        """Whether it counts against the path."""
        return self.status not in ("ok", "unverified", "not_run")


@dataclass
class Trial(CallResult):
    """A path's answer on one more input."""

    name: str
    """Which input, such as `padding`."""


@dataclass(kw_only=True)
class Step(CallResult):
    """One call of a sequence, on one path."""

    label: str
    """Which call, such as `seq=16`."""
    compiled: bool = False
    """Whether the call made the path compile."""
    guard: str | None = None
    """What made it compile, as the compiler puts it."""
    cause: str | None = None
    """The same, in words."""
    fell_back: bool = False
    """It ran in eager, wholly or in part, past the recompile limit."""
    stall_s: float | None = None
    """The wait for a call that compiled."""
    latency_ms: Interval | None = None
    """Its steady latency, timed after the whole sequence."""
    samples_ms: list[list[float]] = field(default_factory=list)
    """Each call of each round."""
