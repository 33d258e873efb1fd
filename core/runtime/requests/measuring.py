"""Running one case. Each request after `Verify` works on what that compiled."""

from pathlib import Path

from crosspath.base.kernel_records import Roofline
from crosspath.base.records import Inspected, Listed, Verified
from crosspath.runtime.protocol import Open, Request
from crosspath.runtime.requests.building import Plan


class OpenCase(Open, frozen=True):
    preload = ("crosspath.worker.measuring", "crosspath.paths.exported")
    # For one process among ranks: its number, and the file through which they meet.
    rank: tuple[int, Path] | None = None


class Compile(Request[float], frozen=True):
    """Seconds from a loaded model to its first result."""

    plan: Plan


class Verify(Request[Verified], frozen=True):
    plan: Plan


class WarmUp(Request[None], frozen=True):
    # It ends sooner once the time of a call is steady.
    seconds: float
    # A call of a sweep, or None for the example.
    step: int | None = None


class TimeRound(Request[list[float]], frozen=True):
    """Milliseconds for each call, or nothing if the path compiled meanwhile."""

    seconds: float
    step: int | None = None


class TimeBackToBack(Request[float | str], frozen=True):
    """Milliseconds a call when only the last is waited for, or else why that is not known."""

    calls: int


class Inspect(Request[Inspected], frozen=True):
    pass


class ListKernels(Request[Listed], frozen=True):
    # Whether to keep each Triton kernel's IR and assembly.
    stages: bool


class MeasureRoofline(Request[Roofline], frozen=True):
    cache: Path | None
    keep: bool
