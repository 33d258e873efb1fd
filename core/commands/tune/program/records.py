"""What passes between `tune` and its agent. The program imports this, so it needs no package."""

from dataclasses import dataclass, field
from typing import Literal

from crosspath.commands.watch.records import Component

PLAN_FILE = "plan.pkl"


@dataclass(frozen=True)
class PartOrder:
    """What the agent is to do with one kind of call of a component."""

    component: str
    # Its capture, which also has its plan.
    folder: str
    # To capture: its calls that are wanted, by their number among all of them.
    wanted: list[int] = field(default_factory=list)
    # To swap in: an `apply.py`, lines that define `fast`, or the file of a pickled case.
    how: Literal["apply", "lines", "case"] | None = None
    source: str = ""
    # If it is given, calls are compared with the original's, and may be this far off.
    tolerance: float | None = None


@dataclass(frozen=True)
class CallKind:
    """Calls that differ only in their tensors. They are numbered among all of a component's."""

    first_call: int
    # Some that stand for all.
    wanted: list[int]
    # Their share of the component's time.
    covered: float


@dataclass
class PartReport:
    # Why it cannot be captured, or went wrong once it was swapped in.
    problem: str | None = None
    # From a survey, which reports on whole components. The most costly first.
    kinds: list[CallKind] = field(default_factory=list)
    # Once it is captured, a hash of its weights.
    weights: str | None = None
    seconds: float = 0.0
    swapped_calls: int = 0
    checked_calls: int = 0
    error: float | None = None


@dataclass
class ProgramReport:
    components: list[Component]
    parts: dict[str, PartReport]
    # By the clock on the wall.
    first_call_at: float
    work_s: float
    compile_s: float
    threads: int
    # How many results of outermost models were compared, and by number, how those that differ do.
    returns: int = 0
    differing: dict[str, str] = field(default_factory=dict)
    error: float | None = None


@dataclass(frozen=True)
class ProgramEvent:
    calls_a_module: bool = False
    report: ProgramReport | None = None
    failure: str | None = None
