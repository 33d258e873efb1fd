"""The row and requests of `reduce`. A request tries one candidate, so a crash loses nothing."""

from dataclasses import dataclass, field
from typing import Any

from crosspath.records.artifacts import Artifacts, TrialInput
from crosspath.records.checks import OutputCheck, Status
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
    # How many calls it takes to show, and whether they are those of the consecutive steps.
    calls: int = 1
    by_steps: bool = False
    # With --steps, which has every item of `calls()` and an optimiser.
    steps_in_full: bool = False
    # It shows only as a backward pass that disagrees with its own forward pass.
    by_own_backward: bool = False


@dataclass(frozen=True)
class Witness:
    """How the whole model showed the fault."""

    same_draws: bool
    step: int
    # Of that step, with the value that eager makes first at the head.
    checks: list[OutputCheck]
    # The place of the first stage that shows it, if that is not the last.
    stage: int | None = None


@dataclass
class WholeAnswer:
    found: Reduced
    witness: Witness | None = None
    # Where a closer look could still find its line: in how the model is traced, among its ops.
    in_tracing: bool = True
    in_ops: bool = True


class OpenReduction(Open, frozen=True):
    handler = "commands.reduce.worker:open_reduction"
    preload = OpenCase.preload
    fault: Fault


class CheckWhole(Request[WholeAnswer], frozen=True):
    handler = "commands.reduce.worker.whole:check_stages"


class TrySettings(Request[Reduced], frozen=True):
    handler = "commands.reduce.worker.whole:try_settings"

    witness: Witness


class WriteWholeScript(Request[Reduced], frozen=True):
    handler = "commands.reduce.worker.whole:write_script"

    witness: Witness
    culprit: str


class RunScript(Request[bool], frozen=True):
    """Whether it shows the fault."""

    handler = "commands.reduce.worker:run_script"

    script: str


class CheckTracing(Request[Reduced | None], frozen=True):
    """Its line, if the fault is in the stage that reads the model's Python."""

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
