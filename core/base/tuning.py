"""The rows of `tune` and `export`. docs/tune.md and docs/export.md describe every key."""

from dataclasses import dataclass, field

from crosspath.base.records import Interval, Record, Result, RunResult, Step, Timed, Tried, Verified


@dataclass(kw_only=True)
class Called(Record):
    steps: list[Step] = field(default_factory=list)
    took_effect: bool = True


@dataclass(kw_only=True)
class Described(Record):
    snippet: str | None = None
    # Against the reference, for the first float output: the lowest over its last axis' vectors,
    # and for scores, the share of those whose largest entry is the same one.
    cosine_similarity: float | None = None
    top1_agreement: float | None = None


@dataclass(kw_only=True)
class Shipped(Record):
    dynamic_axes: dict[str, list[int]] = field(default_factory=dict)
    folder: str | None = None


@dataclass(kw_only=True)
class ExportResult(Shipped, Called, Tried, Timed, Verified, Result):
    compile_overlapped: bool | None = None
    complexity: int = 0
    # In `folder`. Empty if nothing was exported, and `missing` then says why.
    files: list[str] = field(default_factory=list)
    passed: bool = False


@dataclass(kw_only=True)
class TuneResult(Shipped, Described, Called, RunResult):
    """One candidate: a path, and the changes that were made to it."""

    base_path: str = ""
    changes: list[str] = field(default_factory=list)
    threads: int = 1
    is_default: bool = False
    # It changes the precision, under --allow-error.
    is_lossy: bool = False
    chosen: bool = False
    # Its figures are from a fresh process, after the search. `search_ms` is the earlier one.
    confirmed: bool = False
    search_ms: Interval | None = None
    speedup_over_default: Interval | None = None
    # Rows with the same number were timed in the same rounds.
    timed_in: int | None = None
    # From starting its worker to having verified it.
    cost_s: float | None = None
    exported: list[str] = field(default_factory=list)

    @property
    def is_eager(self) -> bool:
        return super().is_eager and not self.changes
