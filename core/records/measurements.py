"""What is measured of one path, and the row of `run` that holds it."""

from dataclasses import dataclass, field
from typing import Any

from crosspath.base.stats import Interval, Versus
from crosspath.records.breaks import GraphBreak
from crosspath.records.checks import OutputCheck, Step, Trial
from crosspath.records.kernels import Collective, KernelListing, Limit, Roofline
from crosspath.records.path_info import EAGER
from crosspath.records.row import Record, Result


@dataclass(frozen=True)
class Location:
    """Where a wrong path first leaves the reference. The model itself is the module ""."""

    module: str
    """The module that the op at fault is in. The model itself has the empty name."""
    detail: str
    """What is wrong there."""
    file: str | None = None
    line: int | None = None
    source: str | None = None
    """The text of the line."""


@dataclass(kw_only=True)
class Correctness(Record):
    error: float | None = None
    """The worst relative RMS error."""
    reference: str | None = None
    """What `error` is measured against."""
    outputs: list[OutputCheck] = field(default_factory=list)
    """Each output's errors and limits."""
    quantization_error: float | None = None
    """For a quantized row, the error of quantizing alone, in float64."""


@dataclass(kw_only=True)
class Compilation(Record):
    compile_s: float | None = None
    """From a loaded model to its first result. 0 for eager."""
    compile_overlapped: bool | None = None
    """Whether other paths compiled at the same time."""
    warm_compile_s: float | None = None
    """With `--warm-cache`, the compile time in a new process."""
    graphs: int | None = None
    """How many graphs Dynamo made, on paths that use `torch.compile`."""
    compiles: int | None = None
    """How often the path compiled during verification."""
    breaks: list[GraphBreak] | None = None
    """The graph breaks, on paths that use `torch.compile`."""
    took_effect: bool = True
    """False if the path did not do what its name says. It is then never recommended."""
    details: dict[str, Any] = field(default_factory=dict)
    """The path's own facts, such as `provider` and `opset`."""
    replaced: list[str] = field(default_factory=list)
    """With `--replace-kernels`, the names of the kernels that your files stand in for."""
    weight_bytes: int | None = None
    """The size of the parameters, with tied ones counted once."""
    complexity: int = 0
    """How much there is to adopting the path, from 0 for eager. It breaks ties."""


@dataclass(kw_only=True)
class Timing(Record):
    latency_ms: Interval | None = None
    """The time of one call that is waited for."""
    back_to_back_ms: Interval | None = None
    """On a GPU, the time of one call among many that are waited for at the end."""
    tokens_per_s: float | None = None
    """For a model that counts its tokens."""
    interleaved: bool | None = None
    """Whether its rounds alternated with the other paths'."""
    samples_ms: list[list[float]] = field(default_factory=list)
    """Each call of each round."""
    calibration_ms: dict[str, list[float]] = field(default_factory=dict)
    """For each kind of fixed work, its time after each round."""


@dataclass(kw_only=True)
class Profile(Record):
    peak_memory_bytes: int | None = None
    """The most that a call needs beyond the model itself."""
    memory_basis: str | None = None
    """How that was found."""
    compiler_memory_bytes: int | None = None
    """On the CPU, what the path holds between calls: its compiler, and any copy of the weights."""
    model_bytes: int | None = None
    """The model's weights, buffers and other tensors, as torch holds them."""
    worker_peak_bytes: int | None = None
    """The peak of the whole worker."""
    kernel_count: int | None = None
    """How many kernels one call runs."""
    kernel_unit: str | None = None
    """What was counted, such as `launches` or `ops`."""
    kernel_ms: float | None = None
    """Their time on a GPU."""


@dataclass(kw_only=True)
class KernelList(KernelListing, Record):
    collectives: list[Collective] | None = None
    """With `--ranks`, what the ranks exchange in one call."""
    extracted: list[str] = field(default_factory=list)
    """With `--extract`, the names of the files that were written."""


@dataclass(kw_only=True)
class Blame(Record):
    location: Location | None = None
    """With `--locate` or `reduce`, where the fault is."""
    culprit: str | None = None
    """The stage of the compiler that is at fault, or `eager` if that is the odd one."""
    other_lines: list[str] = field(default_factory=list)
    """The lines that the fault needs besides that of `location`, as FILE:LINE."""
    cure: str | None = None
    """A setting with which the fault was gone, as `--compile-option` takes it."""
    cure_code: str | None = None
    """The same as a line of Python."""


@dataclass(kw_only=True)
class Speedups(Record):
    speedup: Interval | None = None
    """How many times faster it is than eager."""
    versus_eager: Versus | None = None
    """None for eager, for a wrong row and for disturbed timing."""
    payback_calls: int | None = None
    """The break-even: after how many calls the compile has paid for itself."""
    speedup_by_quantizing: Interval | None = None
    """A quantized row's speed over the same path's unquantized row."""
    speedup_by_replacing: Interval | None = None
    """With `--replace-kernels`, its speed over the same path with its own kernels."""
    low_precision_share: float | None = None
    """The share of its matmul FLOPs that are in low-precision kernels."""


@dataclass(kw_only=True)
class Bottleneck(Record):
    roofline: Roofline | None = None
    """The device's measured limits."""
    time_by_limit: dict[Limit, float] = field(default_factory=dict)
    """The share of a call's time that goes to each limit."""
    bound_by: Limit | None = None
    """The largest of those shares."""


@dataclass(kw_only=True)
class HostTime(Record):
    guard_ms: float | None = None
    """On Inductor, a call's time in Dynamo's guards."""
    python_ms: float | None = None
    """In Python around its graphs, with any op that a break leaves there."""
    graph_ms: float | None = None
    """The host's time in its graphs. On a GPU that is launching, and on the CPU kernels too."""
    launch_ms: float | None = None
    """The part of that which is in no kernel."""
    host_share: float | None = None
    """Guards, Python and launches over those and the kernels. Above 0.5, the host binds."""


@dataclass(kw_only=True)
class CallChecks(Record):
    steps: list[Step] = field(default_factory=list)
    """The verdict on each call of `calls()` and `--sweep`."""
    dynamic_axes: dict[str, list[int]] = field(default_factory=dict)
    """For each input, the dimensions that change from call to call."""


@dataclass(kw_only=True)
class ConsecutiveSteps(Record):
    steps_compared: int | None = None
    """How many consecutive steps were judged, each from the state that the path had reached."""
    steps_in_doubt: int = 0
    """How many of those had a value that could not be judged."""
    first_bad_step: int | None = None
    """The first with a fault, from 1."""
    first_bad_value: str | None = None
    """Of its wrong outputs, gradients and state, the one that eager makes first."""
    first_bad_line: str | None = None
    """Where eager last writes that value, or first uses the tensor whose gradient it is."""
    only_by_steps: bool = False
    """The fault shows only in a later step, or once the random numbers are held fixed."""
    drift: float | None = None
    """With `--steps`, how far the run ends from eager's, relative to the weights or outputs."""
    control_drift: float | None = None
    """The same for eager, started with each weight off by one rounding."""
    drift_by_step: list[tuple[int, float, float]] = field(default_factory=list)
    """The step and both drifts, for up to 100 steps."""


@dataclass(kw_only=True)
class VerifiedResult(Result):
    """A row for a path that is compiled, judged and timed."""

    correctness: Correctness = field(default_factory=Correctness)
    compilation: Compilation = field(default_factory=Compilation)
    timing: Timing = field(default_factory=Timing)
    trials: list[Trial] = field(default_factory=list)
    """The verdict on each further input."""


@dataclass(kw_only=True)
class RunResult(VerifiedResult):
    """A row of `run`, `kernels` or `fusion`."""

    profile: Profile = field(default_factory=Profile)
    listing: KernelList = field(default_factory=KernelList)
    host: HostTime = field(default_factory=HostTime)
    consecutive: ConsecutiveSteps = field(default_factory=ConsecutiveSteps)
    blame: Blame = field(default_factory=Blame)
    speedups: Speedups = field(default_factory=Speedups)
    bottleneck: Bottleneck = field(default_factory=Bottleneck)
    generated_only: bool = False
    """With `--target`: `device` is a chip, nothing ran, and `ok` means generated."""

    @property
    def is_eager(self) -> bool:
        """Whether the other rows can be set against it."""
        return self.compiler == EAGER and not self.quantize
