"""Writing text with one case. After `Write`, a round of timing is one whole text."""

from crosspath.base.generation import AtLength, Paced, Written
from crosspath.runtime.protocol import Request
from crosspath.runtime.requests.building import Plan


class Write(Request[Written], frozen=True):
    plan: Plan


class Pace(Request[Paced], frozen=True):
    pass


class TryLengths(Request[list[AtLength]], frozen=True):
    """It compiles more, so it comes after the decode step's kernels have been listed."""
