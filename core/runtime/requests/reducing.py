"""Shrinking a case's fault, one candidate a request, so that a crash or a hang loses nothing."""

from dataclasses import dataclass

from crosspath.base.records import Reduced, Status
from crosspath.runtime.protocol import Open, Request
from crosspath.runtime.requests.building import Plan, TrialInput
from crosspath.runtime.requests.measuring import OpenCase


@dataclass(frozen=True)
class Fault:
    plan: Plan
    status: Status
    reason: str
    # None for the example.
    trial: TrialInput | None
    # Whether to shrink the inputs as well, and write a script.
    in_full: bool
    opset: int


class OpenReduction(Open, frozen=True):
    preload = OpenCase.preload
    fault: Fault


class CheckTracing(Request[Reduced | None], frozen=True):
    """The whole answer, if the fault is in the stage that reads the model's Python."""


class TryNext(Request[bool | None], frozen=True):
    """Whether the next candidate has the fault. None if there is none."""

    # For each candidate so far. A new worker catches up from these.
    answers: tuple[bool, ...]


class Describe(Request[Reduced], frozen=True):
    """The smallest program so far. It compiles nothing, unless it is to check each stage."""

    answers: tuple[bool, ...]
    check_stages: bool
