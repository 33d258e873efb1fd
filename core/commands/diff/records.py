"""The row of `diff`."""

from dataclasses import dataclass, field

from crosspath.base.stats import Interval
from crosspath.records.breaks import Change
from crosspath.records.checks import Status
from crosspath.records.row import Result


@dataclass(frozen=True)
class Difference(Change):
    """One difference between two runs."""

    code_diff: str | None = None
    """For a kernel, the lines of its code that differ, as in a unified diff."""


@dataclass(kw_only=True)
class DiffResult(Result):
    """A row of `diff`. Its key and status are the later run's, if that has the row."""

    command: str
    """The command whose row this is."""
    statuses: tuple[Status | None, Status | None]
    """Before and after, as in the other pairs. None where a run lacks it."""
    latencies_ms: tuple[Interval | None, Interval | None] = (None, None)
    kernel_counts: tuple[int | None, int | None] = (None, None)
    break_counts: tuple[int | None, int | None] = (None, None)
    compile_counts: tuple[int | None, int | None] = (None, None)
    drift: Interval | None = None
    """How many times longer the machine took over fixed work. None with `--against`."""
    slowdown: Interval | None = None
    """The same for the row, beyond that. Its ends are bounds, except with `--against`."""
    unclear: str | None = None
    """Why a change of latency could be neither found nor ruled out."""
    changes: list[Difference] = field(default_factory=list)
    """Each difference between the runs."""
    passed: bool = True
    """Whether nothing regressed."""
