"""What `watch` sees in a program. This is imported there too, so it needs no package."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median, median_low
from typing import NamedTuple

from crosspath.base.break_records import CHEAPEST_FIRST, GraphBreak, Recompile
from crosspath.base.records import CheckResult

# Below this, the order of two times is noise.
_SHORTEST_RANKED_MS = 0.05


class Cost(NamedTuple):
    ops: int
    time_ms: float
    host_waits: int | None


def with_cost(found: GraphBreak, samples: Sequence[Cost]) -> GraphBreak:
    if not samples:
        return found
    waits = [sample.host_waits for sample in samples if sample.host_waits is not None]
    return replace(
        found,
        ops_outside_graphs=median_low(sample.ops for sample in samples),
        time_ms=median(sample.time_ms for sample in samples),
        host_waits=median_low(waits) if waits else None,
    )


def costliest_first(breaks: Iterable[GraphBreak]) -> list[GraphBreak]:
    def order(found: GraphBreak) -> tuple[float, int, int, str, int]:
        time = found.time_ms or 0.0
        ranked = time if time >= _SHORTEST_RANKED_MS else 0.0
        lost = CHEAPEST_FIRST.index(found.cost)
        return -ranked, -(found.ops_outside_graphs or 0), -lost, found.file, found.line

    return sorted(breaks, key=order)


@dataclass(frozen=True)
class Compile:
    """One stall of the program, on the timeline."""

    # "frame" for Dynamo's work with its backend's, or what torch put off until the first run:
    # "backward", "autotuning" or "cuda-graph".
    phase: str
    compile_id: str
    function: str
    # From the start of the command.
    start_s: float
    # None if the program ended in it.
    seconds: float | None
    made_graph: bool = False
    is_recompile: bool = False
    cache_hits: int = 0
    cache_misses: int = 0


@dataclass(frozen=True)
class Skipped:
    """A function that Dynamo gave up, which runs in eager."""

    file: str
    line: int
    function: str
    reason: str


@dataclass(frozen=True)
class Captured:
    """A module or function that `--capture` saved, or with a `failure`, could not."""

    name: str
    folder: str
    compiled: bool
    calls: int = 0
    weight_bytes: int = 0
    device: str = "cpu"
    train: bool = False
    autocast: str | None = None
    failure: str | None = None
    # Of its folder. None until the program has ended.
    disk_bytes: int | None = None
    # Whether text in its calls was replaced by filler.
    has_filler: bool = False


@dataclass(frozen=True)
class Process:
    pid: int
    started: float
    python: str
    has_torch: bool
    rank: int | None = None


@dataclass(frozen=True)
class Event:
    """One line of a process's log. A later break, compile or capture replaces its earlier self."""

    process: Process | None = None
    versions: dict[str, str] | None = None
    compile: Compile | None = None
    graph_break: GraphBreak | None = None
    recompile: Recompile | None = None
    skipped: Skipped | None = None
    cudagraph_skip: str | None = None
    captured: Captured | None = None
    device: str | None = None
    rank: int | None = None
    # Why the process cannot be watched any further.
    failure: str | None = None


@dataclass(kw_only=True)
class WatchResult(CheckResult):
    """A row of `watch`: one process."""

    pid: int | None = None
    rank: int | None = None
    # The whole command's; minus the signal's number if one ended it. None while it runs.
    exit_code: int | None = None
    timeline: list[Compile] = field(default_factory=list)
    compile_s: float = 0.0
    cache_hits: int = 0
    cache_misses: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    cudagraph_skips: list[str] = field(default_factory=list)
    captured: list[Captured] = field(default_factory=list)
