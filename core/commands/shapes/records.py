"""The row and request of `shapes`."""

from dataclasses import dataclass, field

from crosspath.records.artifacts import Artifacts
from crosspath.records.checks import (
    Step,
)
from crosspath.records.row import PassResult, Record, Result
from crosspath.runtime.protocol import Request


@dataclass(kw_only=True)
class SweepSteps(Record):
    steps: list[Step] = field(default_factory=list)
    """One for each call."""
    compiles: int | None = None
    """Over all calls."""
    stall_s: float | None = None
    """The wait for all calls that compiled."""


@dataclass(kw_only=True)
class ShapesResult(Result):
    sweep: SweepSteps = field(default_factory=SweepSteps)
    strategy: str = "default"
    """How the path meets new shapes."""
    dynamic_axes: dict[str, list[int]] = field(default_factory=dict)
    """For each input, the dimensions that change from call to call."""
    compile_overlapped: bool | None = None
    """Whether other paths compiled at the same time."""
    price: float | None = None
    """Steady latency over that of the same compiler's static kernels, as a geometric mean."""


class SendSweep(Request[PassResult[SweepSteps]], frozen=True):
    handler = "commands.shapes.worker:sweep"
    artifacts: Artifacts
