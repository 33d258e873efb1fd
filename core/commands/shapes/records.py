"""The row and request of `shapes`."""

from dataclasses import dataclass, field

from crosspath.records.artifacts import Artifacts
from crosspath.records.checks import (
    Step,
)
from crosspath.records.row import Result, StatusInfo
from crosspath.runtime.protocol import Request


@dataclass(kw_only=True)
class Swept(StatusInfo):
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


class SendSweep(Request[Swept], frozen=True):
    handler = "commands.shapes.worker:sweep"
    artifacts: Artifacts
