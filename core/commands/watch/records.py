"""What `watch` sees in a program. This is imported there too, so it needs no package."""

from dataclasses import dataclass, field

from crosspath.commands.check.records import CheckResult
from crosspath.records.breaks import GraphBreak, Recompile


@dataclass(frozen=True)
class CompileEvent:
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
    compile: CompileEvent | None = None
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
    timeline: list[CompileEvent] = field(default_factory=list)
    compile_s: float = 0.0
    cache_hits: int = 0
    cache_misses: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    cudagraph_skips: list[str] = field(default_factory=list)
    captured: list[Captured] = field(default_factory=list)
