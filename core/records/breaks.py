"""What tracing finds: graph breaks, recompiles, and the fixes that were tried."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median, median_low
from typing import Literal, NamedTuple, get_args

BreakCost = Literal["resumed", "rest_skipped", "nothing_compiled"]

# Below this, the order of two times is noise.
_SHORTEST_RANKED_MS = 0.05


@dataclass(frozen=True)
class Change:
    """One difference from the baseline."""

    kind: str
    """What changed."""
    regression: bool
    """Whether it fails the gate."""
    message: str
    file: str | None = None
    line: int | None = None

    def located(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.message}" if place else self.message


CHEAPEST_FIRST: tuple[BreakCost, ...] = get_args(BreakCost)


@dataclass(frozen=True)
class Cause:
    """A further reason for which a line breaks."""

    kind: str
    message: str
    fix: str
    origin: str
    setting: str | None = None


@dataclass(frozen=True)
class GraphBreak:
    kind: str
    """Such as `data-dependent-branch`."""
    file: str
    line: int
    function: str
    source: str
    """The text of the line."""
    statement: str
    """The statement around the line, in a form that reformatting does not change."""
    statement_line: int
    cost: BreakCost
    """How much Dynamo gave up."""
    message: str
    """Dynamo's own words."""
    fix: str
    """What to do about it."""
    costs_function: str
    """The function that the cost falls on. A break in a helper can cost its caller."""
    hits: int | None = None
    """How often an eager call reaches the line. None if none did, or none was made."""
    origin: str = ""
    """The FILE:LINE where Dynamo stopped, as torch's log has it."""
    torch_id: str | None = None
    """Its ID in torch's registry of graph breaks."""
    library: str | None = None
    """The installed package whose code breaks."""
    called_from: str | None = None
    """The user's own line that leads there."""
    setting: str | None = None
    """A Python statement that may remove the break with no other edit."""
    also: tuple[Cause, ...] = ()
    """Further causes on the same line."""
    ops_outside_graphs: int | None = None
    """The ops that it leaves outside graphs in one call. None if not measured."""
    time_ms: float | None = None
    """Their time in eager."""
    host_waits: int | None = None
    """How many of them wait for the GPU. None on the CPU."""


@dataclass(frozen=True)
class Recompile:
    """A function whose guards all failed. The place is the function's, as in torch's log."""

    file: str
    line: int
    function: str
    compile_id: str
    """Torch's name for this compile, such as `7/1`."""
    guard: str
    """The guard that failed."""
    kind: str
    """Such as `learning-rate`."""
    cause: str
    """The guard in words."""
    fix: str
    """What to do about it."""
    stall_s: float
    hit_limit: bool = False
    """It was not compiled again, and such calls run in eager from now on."""
    called_from: str | None = None
    """For a library's function, the user's own line that leads there."""


@dataclass(frozen=True)
class SettingTrial:
    """What was left when the model was traced again under these statements."""

    settings: list[str]
    """The statements that were tried."""
    removed: list[str]
    """The breaks that they removed, as FILE:LINE."""
    breaks_left: list[str] | None
    graphs: int | None = None
    uncompiled_share: float | None = None
    failure: str | None = None
    """Why tracing failed under them."""
    submodules: list[str] = field(default_factory=list)
    """In place of a setting: these were compiled, and not the whole model."""


@dataclass(frozen=True)
class Uncompiled:
    """A function in which ops ran outside any graph."""

    file: str
    function: str
    lines: list[int]
    """The first line of each statement that ran such ops."""


class Cost(NamedTuple):
    ops: int
    time_ms: float
    host_waits: int | None


def with_cost(found: GraphBreak, samples: Sequence[Cost]) -> GraphBreak:
    if not samples:
        return found
    waits = [sample.host_waits for sample in samples if sample.host_waits is not None]
    return replace(
        found,
        ops_outside_graphs=median_low(sample.ops for sample in samples),
        time_ms=median(sample.time_ms for sample in samples),
        host_waits=median_low(waits) if waits else None,
    )


def costliest_first(breaks: Iterable[GraphBreak]) -> list[GraphBreak]:
    def order(found: GraphBreak) -> tuple[float, int, int, str, int]:
        time = found.time_ms or 0.0
        ranked = time if time >= _SHORTEST_RANKED_MS else 0.0
        lost = CHEAPEST_FIRST.index(found.cost)
        return -ranked, -(found.ops_outside_graphs or 0), -lost, found.file, found.line

    return sorted(breaks, key=order)
