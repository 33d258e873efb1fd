"""The row and request of `tune`."""

from dataclasses import dataclass, field

from crosspath.base.stats import Interval
from crosspath.commands.export.records import Shipped
from crosspath.records.measurements import Called, RunResult
from crosspath.records.row import Record
from crosspath.runtime.protocol import Request


@dataclass(kw_only=True)
class Described(Record):
    snippet: str | None = None
    # Against the reference, for the first float output: the lowest over its last axis' vectors,
    # and for scores, the share of those whose largest entry is the same one.
    cosine_similarity: float | None = None
    top1_agreement: float | None = None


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


class DescribeCandidate(Request[Described], frozen=True):
    handler = "commands.tune.worker:describe"
