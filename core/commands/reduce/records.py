"""The row and requests of `reduce`. A request tries one candidate, so a crash loses nothing."""

from dataclasses import dataclass, field
from typing import Any

from crosspath.records.artifacts import Artifacts, TrialInput
from crosspath.records.checks import Status
from crosspath.records.measurements import Blame, RunResult
from crosspath.records.row import PassResult, Record
from crosspath.runtime.protocol import Open, Request
from crosspath.runtime.requests import OpenCase


@dataclass(kw_only=True)
class ReducedProgram(Record):
    ops: list[str] | None = None
    """The fewest ops that still have the fault."""
    ops_in_model: int | None = None
    """How many ops the whole call has."""
    script: str | None = None
    """The text of the script that shows the fault."""


@dataclass(kw_only=True)
class ReduceResult(RunResult):
    reduced: ReducedProgram = field(default_factory=ReducedProgram)
    reduced_input: str | None = None
    """`the example`, or a trial's name. None if the row had no fault."""
    reduce_s: float | None = None
    """How long reducing took."""
    script_file: str | None = None
    """The script's name in the run's folder."""


Reduced = PassResult[Blame, ReducedProgram]


@dataclass(frozen=True)
class Fault:
    artifacts: Artifacts
    status: Status
    reason: str
    # None for the example.
    trial: TrialInput | None
    # Whether to shrink the inputs as well, and write a script.
    in_full: bool
    # What the path said of how it ran.
    details: dict[str, Any]


class OpenReduction(Open, frozen=True):
    handler = "commands.reduce.worker:open_reduction"
    preload = OpenCase.preload
    fault: Fault


class CheckTracing(Request[Reduced | None], frozen=True):
    """The whole answer, if the fault is in the stage that reads the model's Python."""

    handler = "commands.reduce.worker:check_tracing"


class TryNext(Request[bool | None], frozen=True):
    """Whether the next candidate has the fault. None if there is none."""

    handler = "commands.reduce.worker:try_next"

    # For each candidate so far. A new worker catches up from these.
    answers: tuple[bool, ...]


class DescribeFault(Request[Reduced], frozen=True):
    """The smallest program so far. It compiles nothing, unless it is to check each stage."""

    handler = "commands.reduce.worker:describe"

    answers: tuple[bool, ...]
    check_stages: bool
