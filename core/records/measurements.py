"""What is measured of one path, and the row of `run` that holds it."""

from dataclasses import dataclass, field
from typing import Any

from crosspath.base.stats import Interval, Versus
from crosspath.records.breaks import GraphBreak
from crosspath.records.checks import OutputCheck, Step, Trial
from crosspath.records.kernels import Collective, KernelListing, Limit, Roofline
from crosspath.records.row import Record, Result, StatusInfo


@dataclass(frozen=True)
class Location:
    """Where a wrong path first leaves the reference. The model itself is the module ""."""

    module: str
    detail: str
    file: str | None = None
    line: int | None = None
    source: str | None = None


@dataclass(kw_only=True)
class Verified(StatusInfo):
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
    # For a quantized row: what quantizing alone costs, in float64.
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
class RunResult(Located, Tried, Listed, Inspected, Timed, Verified, Result):
    """A row of `run`, `kernels` or `fusion`. Its own fields set it against something else."""

    speedup: Interval | None = None
    versus_eager: Versus | None = None
    payback_calls: int | None = None
    compile_overlapped: bool | None = None
    warm_compile_s: float | None = None
    # For a quantized row: its speed against the same path's unquantized row, and the share of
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
class Called(Record):
    steps: list[Step] = field(default_factory=list)
    took_effect: bool = True
