"""The records that commands return and store. docs/run-format.md describes every key.

Each pass returns a small `Record`, and a row has the fields of the records that make it up.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from crosspath.base.break_records import GraphBreak, Recompile, SettingTrial, Uncompiled
from crosspath.base.kernel_records import KernelListing, Limit, Roofline
from crosspath.base.notices import Notice
from crosspath.base.workload_key import WorkloadKey

FORMAT = 1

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
Versus = Literal["faster", "slower", "tie"]

# A row with one of these ran to the end, and so has figures.
RAN: tuple[Status, ...] = ("ok", "wrong", "imprecise", "unverified")
WORST_FIRST: tuple[Status, ...] = (
    *("wrong", "failed", "crashed", "timeout", "unsupported"),
    *("imprecise", "unverified", "not_run", "ok"),
)


def worst_status(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=WORST_FIRST.index, default="ok")


@dataclass(frozen=True)
class Interval:
    """A median with its 95% bootstrap interval."""

    median: float
    low: float
    high: float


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


@dataclass(frozen=True)
class Collective:
    """One exchange between ranks, in one call."""

    # "all-reduce", "all-gather", "reduce-scatter", …
    kind: str
    # The whole message: for a gather its result, and for a scatter its input.
    bytes: int
    time_ms: float | None = None
    line: str | None = None


@dataclass(frozen=True)
class Location:
    """Where a wrong path first leaves the reference. The model itself is the module ""."""

    module: str
    detail: str
    file: str | None = None
    line: int | None = None
    source: str | None = None


@dataclass(kw_only=True)
class Record:
    """What one pass found."""

    notices: list[Notice] = field(default_factory=list)
    # For each figure that is None, why.
    missing: dict[str, str] = field(default_factory=dict)

    def notice(self, *codes: str) -> Notice | None:
        """The first with one of these codes."""
        return next((notice for notice in self.notices if notice.code in codes), None)

    @property
    def disturbed(self) -> bool:
        """Whether other work was seen on the machine during timing."""
        return self.notice("disturbed") is not None


@dataclass(kw_only=True)
class Judged(Record):
    status: Status = "not_run"
    reason: str | None = "the run ended before this row"
    stage: Stage | None = None
    traceback: str | None = None

    @property
    def findings(self) -> list[Trial]:
        """The trials that count against the path."""
        return [trial for trial in getattr(self, "trials", ()) if trial.is_finding]

    @property
    def passes_trials(self) -> bool:
        return not (self.findings or self.notice("trials-failed"))

    @property
    def is_correct(self) -> bool:
        """The one answer to "is it right?", for every gate, recommendation, export and diff."""
        return self.status == "ok" and self.passes_trials


@dataclass(kw_only=True)
class Key:
    model: str
    path: str
    device: str
    dtype: str
    # What a path and its variants have in common, such as "inductor".
    compiler: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    autocast: bool = False
    mode: str | None = None
    # Whether a call included the backward pass.
    train: bool = False
    quantize: str | None = None
    ranks: int = 1
    fingerprint: str | None = None
    submodule: str | None = None
    # Of the example's tensors. None in a run that was stored without them.
    input_shapes: list[list[int]] | None = None
    # For `generate`: the length of each text, and a hash of the prompts.
    new_tokens: int | None = None
    prompt_digest: str | None = None

    @property
    def workload(self) -> WorkloadKey:
        return WorkloadKey.of(self)


@dataclass(kw_only=True)
class Result(Judged, Key):
    """What the rows of every command have: the key, and how it went."""

    # The notices, in words.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Verified(Judged):
    error: float | None = None
    reference: str | None = None
    outputs: list[OutputCheck] = field(default_factory=list)
    compile_s: float | None = None
    graphs: int | None = None
    compiles: int | None = None
    breaks: list[GraphBreak] | None = None
    # False when the path did not do what its name says; such a row is never recommended.
    took_effect: bool = True
    details: dict[str, Any] = field(default_factory=dict)
    weight_bytes: int | None = None
    # For a quantised row: what quantising alone costs, in float64.
    quantization_error: float | None = None


@dataclass(kw_only=True)
class Timed(Record):
    latency_ms: Interval | None = None
    # On a GPU, a call's share of many that are waited for only at the end.
    back_to_back_ms: Interval | None = None
    tokens_per_s: float | None = None
    interleaved: bool | None = None
    samples_ms: list[list[float]] = field(default_factory=list)
    # For each kind of fixed work, its time after each round: how fast the machine was then.
    calibration_ms: dict[str, list[float]] = field(default_factory=dict)


@dataclass(kw_only=True)
class Inspected(Record):
    peak_memory_bytes: int | None = None
    memory_basis: str | None = None
    worker_peak_bytes: int | None = None
    kernel_count: int | None = None
    kernel_unit: str | None = None
    kernel_ms: float | None = None


@dataclass(kw_only=True)
class Listed(KernelListing, Record):
    collectives: list[Collective] | None = None


@dataclass(kw_only=True)
class Tried(Record):
    trials: list[Trial] = field(default_factory=list)


@dataclass(kw_only=True)
class Located(Record):
    location: Location | None = None
    # The stage of the compiler that is at fault.
    culprit: str | None = None


@dataclass(kw_only=True)
class Reduced(Located):
    # The fewest ops that still have the fault.
    ops: list[str] | None = None
    ops_in_model: int | None = None
    script: str | None = None


@dataclass(kw_only=True)
class RunResult(Located, Tried, Listed, Inspected, Timed, Verified, Result):
    """A row of `run`, `kernels` or `fusion`. Its own fields set it against something else."""

    speedup: Interval | None = None
    versus_eager: Versus | None = None
    payback_calls: int | None = None
    compile_overlapped: bool | None = None
    warm_compile_s: float | None = None
    # For a quantised row: its speed against the same path's unquantised row, and the share of
    # its matmul FLOPs that are in low-precision kernels.
    speedup_by_quantizing: Interval | None = None
    low_precision_share: float | None = None
    roofline: Roofline | None = None
    # The share of a call's time that goes to each limit, and the largest of them.
    time_by_limit: dict[Limit, float] = field(default_factory=dict)
    bound_by: Limit | None = None
    # True if `device` is a chip for which the kernels were generated, and nothing ran.
    generated_only: bool = False
    # How much there is to adopting the path, from 0 for eager. It breaks ties.
    complexity: int = 0

    @property
    def is_eager(self) -> bool:
        """Whether the other rows can be set against it."""
        return self.compiler == "eager" and not self.quantize


@dataclass(kw_only=True)
class ReduceResult(Reduced, RunResult):
    # "the example" or a trial's name. None if the row had no fault.
    reduced_input: str | None = None
    reduce_s: float | None = None
    # In the run's folder.
    script_file: str | None = None


@dataclass(kw_only=True)
class Traced(Judged):
    graphs: int | None = None
    # None when tracing did not finish: unknown, which is not the same as none.
    breaks: list[GraphBreak] | None = None
    ops: int | None = None
    ops_outside_graphs: int | None = None
    uncompiled_share: float | None = None
    uncompiled: list[Uncompiled] = field(default_factory=list)
    # The functions that reached Dynamo's recompile limit.
    at_recompile_limit: list[str] = field(default_factory=list)
    recompiles: list[Recompile] = field(default_factory=list)


@dataclass(kw_only=True)
class BreaksResult(Traced, Result):
    """A row of `breaks`."""

    settings_tried: list[SettingTrial] = field(default_factory=list)


@dataclass(frozen=True)
class Change:
    """One difference from the baseline."""

    kind: str
    regression: bool
    message: str
    file: str | None = None
    line: int | None = None

    def located(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.message}" if place else self.message


@dataclass(kw_only=True)
class Gated(Traced):
    # Over the model's calls(); None if it has none.
    compiles: int | None = None
    # The guard that failed before each recompile.
    guards: list[str] = field(default_factory=list)
    exports: bool | None = None
    export_failure: str | None = None
    kernel_count: int | None = None


@dataclass(kw_only=True)
class CheckResult(Gated, BreaksResult):
    passed: bool = False
    changes: list[Change] = field(default_factory=list)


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


@dataclass(kw_only=True)
class Swept(Judged):
    steps: list[Step] = field(default_factory=list)
    compiles: int | None = None
    stall_s: float | None = None


@dataclass(kw_only=True)
class ShapesResult(Swept, Result):
    strategy: str = "default"
    dynamic_axes: dict[str, list[int]] = field(default_factory=dict)
    compile_overlapped: bool | None = None
    # Steady latency over that of the same compiler's static kernels, as a geometric mean.
    price: float | None = None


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


@dataclass(frozen=True)
class Advice:
    """The verdict on one workload."""

    workload: str
    correctness: str
    choice: str
    # The path to use, if one can be recommended.
    use: str | None
    all_right: bool

    @property
    def text(self) -> str:
        return f"{self.correctness} {self.choice}"


@dataclass(kw_only=True)
class Run:
    """The answer to one command."""

    format: int = FORMAT
    command: str
    complete: bool = False
    environment: dict[str, Any]
    results: list[Any]
    verdicts: list[Advice] = field(default_factory=list)
    # Set by the reports, which lie above the records. It takes a format.
    render: ClassVar[Callable[["Run", str], str]]

    @property
    def passed(self) -> bool:
        """For `check`, whether nothing regressed; for the others, whether every row is right."""
        return all(getattr(row, "passed", row.is_correct) for row in self.results)

    def __str__(self) -> str:
        return self.render("table")

    def _repr_markdown_(self) -> str:
        return self.render("markdown")

    def _repr_html_(self) -> str:
        return self.render("notebook")
