"""Trying a compiled case on further inputs, and again at a higher precision."""

from pathlib import Path

from crosspath.base.records import Trial
from crosspath.runtime.protocol import Request
from crosspath.runtime.requests.building import Plan, Prepared, TrialInput

# In the trials' folder: the name of the one that eager is running.
RUNNING = "running"


class PrepareTrials(Request[Prepared], frozen=True):
    """It reloads the model's data, so it is the last request to a worker of eager's."""

    plan: Plan
    folder: Path
    stress: bool
    leave_none_out: bool
    # By name, how the inputs that ended an earlier worker did so.
    fatal: dict[str, str]


class RunTrial(Request[Trial], frozen=True):
    input: TrialInput


class Upcast(Request[tuple[Plan, list[TrialInput]]], frozen=True):
    """For a new worker of eager's: the same model and trials at a higher precision."""

    plan: Plan
    trials: list[TrialInput]
    dtype: str
    folder: Path
