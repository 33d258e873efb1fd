"""The row of `diff`."""

from dataclasses import dataclass, field

from crosspath.base.stats import Interval
from crosspath.records.breaks import Change
from crosspath.records.checks import Status
from crosspath.records.row import Result


@dataclass(frozen=True)
class Difference(Change):
    """One difference between two runs."""

    # For a kernel, the lines of its code that differ, as in a unified diff.
    code_diff: str | None = None


@dataclass(kw_only=True)
class DiffResult(Result):
    """A row of `diff`. Its key and status are the later run's, if that has the row."""

    # The command whose row this is.
    command: str
    # Each pair is before and after, with None where a run lacks it.
    statuses: tuple[Status | None, Status | None]
    latencies_ms: tuple[Interval | None, Interval | None] = (None, None)
    kernel_counts: tuple[int | None, int | None] = (None, None)
    break_counts: tuple[int | None, int | None] = (None, None)
    compile_counts: tuple[int | None, int | None] = (None, None)
    # How many times longer the machine took over the same work, and the row beyond that.
    drift: Interval | None = None
    slowdown: Interval | None = None
    # Why a change of latency could be neither found nor ruled out.
    unclear: str | None = None
    changes: list[Difference] = field(default_factory=list)
    passed: bool = True
