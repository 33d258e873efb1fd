"""Trying a compiled case on further inputs, and again at a higher precision."""

from dataclasses import dataclass, field
from pathlib import Path

from crosspath.base.notices import Notice
from crosspath.base.records import Trial
from crosspath.runtime.protocol import Request
from crosspath.runtime.requests.building import Plan

# In the trials' folder: the name of the one that eager is running.
RUNNING = "running"


@dataclass(frozen=True)
class TrialInput:
    name: str
    # The inputs, with what they should give.
    file: Path
    eager_raises: bool


@dataclass
class Prepared:
    inputs: list[TrialInput] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


class PrepareTrials(Request[Prepared], frozen=True):
    """It reloads the model's data, so it is the last request to a worker of eager's."""

    plan: Plan
    folder: Path
    stress: bool
    # By name, how the inputs that ended an earlier worker did so.
    fatal: dict[str, str]


class RunTrial(Request[Trial], frozen=True):
    input: TrialInput


class RerunInFloat32(Request[list[float | None]], frozen=True):
    """For each input, None being the example: the error, or None if it is still not right."""

    plan: Plan
    inputs: list[TrialInput | None]
