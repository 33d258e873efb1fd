"""What `watch` sees in a program. This is imported there too, so it needs no package."""

from dataclasses import dataclass, field
from typing import Literal

from crosspath.commands.check.records import CheckResult
from crosspath.records.breaks import GraphBreak, Recompile

CacheState = Literal["hit", "miss", "bypass"]


@dataclass(frozen=True)
class CacheLookup:
    """What one of torch's caches said of a graph."""

    cache: str
    """`aot_autograd` or `inductor`. A hit in the first brings Inductor's code too."""
    state: CacheState
    reason: str | None = None
    """Torch's for a bypass. For a miss, what differs in its key from the last watched run."""


@dataclass(frozen=True)
class TracedFunction:
    file: str
    line: int
    function: str
    seconds: float
    """In Dynamo, with torch's own code that it calls, but no other function that is listed."""


@dataclass(frozen=True)
class UncompiledModule:
    """A module that was given to `torch.compile`, and then called directly."""

    module: str
    """Its class."""
    training: bool
    site: str | None
    """The line that calls it, as FILE:LINE."""
    calls: int


@dataclass(frozen=True)
class CompileEvent:
    """One stall of the program, on the timeline."""

    phase: str
    """`frame` for Dynamo and its backend; `backward`, `autotuning` or `cuda-graph` later."""
    compile_id: str
    """Torch's name for this compile."""
    function: str
    start_s: float
    """From the start of the command."""
    seconds: float | None
    """None if the program ended in it."""
    made_graph: bool = False
    is_recompile: bool = False
    cache_hits: int = 0
    cache_misses: int = 0
    cache: CacheState | None = None
    """A bypass of either cache, or else a miss of either. None if neither was asked."""
    cache_reason: str | None = None
    caches: tuple[CacheLookup, ...] = ()
    """Each cache's own answer."""
    phases: dict[str, float] = field(default_factory=dict, hash=False)
    """Seconds in `dynamo`, `aot_autograd`, `inductor`, `kernel_compiler` (C++ or Triton),
    `autotuning`, `cache`, `cuda_graph`, or another `backend`."""
    traced: tuple[TracedFunction, ...] = ()
    """The functions that took longest to trace."""
    backend: str | None = None


@dataclass(frozen=True)
class Skipped:
    """A function that Dynamo gave up, which runs in eager."""

    file: str
    line: int
    function: str
    reason: str


@dataclass
class Component:
    """A module that the program calls, and that no other module is running at the time."""

    # As the program would write it: a variable, and then `path`.
    name: str
    path: list[str]
    # Its class.
    kind: str
    # The outermost method of its holders that calls it, as MODULE:CLASS.METHOD.
    entry: str | None = None
    device: str = "cpu"
    calls: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Captured:
    """A module or function that `--capture` saved, or with a `failure`, could not."""

    name: str
    folder: str
    compiled: bool
    """Whether the program compiled it."""
    calls: int = 0
    """How many calls were saved."""
    weight_bytes: int = 0
    device: str = "cpu"
    train: bool = False
    autocast: str | None = None
    failure: str | None = None
    """Why it could not be saved."""
    disk_bytes: int | None = None
    """The size of its folder. None until the program has ended."""
    has_filler: bool = False
    """Whether text in its calls was replaced by filler."""
    component: str | None = None
    """Its attribute path in the program. None if the program compiled it."""
    calls_made: int | None = None
    """How often the program called it."""
    share: float | None = None
    """Of the time from the first call of a module to the last. None if the program compiled it."""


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
    uncompiled: UncompiledModule | None = None
    device: str | None = None
    rank: int | None = None
    # Why the process cannot be watched any further.
    failure: str | None = None


@dataclass(kw_only=True)
class WatchResult(CheckResult):
    """A row of `watch`: one process."""

    pid: int | None = None
    """The process."""
    rank: int | None = None
    """That of `torch.distributed`, or else of the launcher's variables."""
    exit_code: int | None = None
    """The whole command's. Negative for a signal, and None while it runs."""
    timeline: list[CompileEvent] = field(default_factory=list)
    """Each stall for a compile."""
    compile_s: float = 0.0
    """The sum over the timeline."""
    cache_hits: int = 0
    """Of Inductor's cache, over the timeline."""
    cache_misses: int = 0
    """Of the same cache."""
    skipped: list[Skipped] = field(default_factory=list)
    """The functions that Dynamo gave up."""
    cudagraph_skips: list[str] = field(default_factory=list)
    """Torch's reasons for skipping CUDA graphs."""
    captured: list[Captured] = field(default_factory=list)
    """What `--capture` saved."""
    uncompiled_calls: int | None = None
    """How often a module that was given to `torch.compile` was called directly, in eager."""
    uncompiled_modules: list[UncompiledModule] = field(default_factory=list)
    """Where."""
