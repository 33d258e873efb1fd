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
    regression: bool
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
    file: str
    line: int
    function: str
    source: str
    # The statement around the line, in a form that reformatting does not change.
    statement: str
    statement_line: int
    cost: BreakCost
    message: str
    fix: str
    # The function that the cost falls on. A break in a helper can cost its caller.
    costs_function: str
    hits: int | None = None
    # FILE:LINE where Dynamo stopped, which torch's log names, and the break's ID in its registry.
    origin: str = ""
    torch_id: str | None = None
    # The installed package whose code breaks, and the user's own line that leads there.
    library: str | None = None
    called_from: str | None = None
    # A Python statement that may remove the break with no other edit.
    setting: str | None = None
    also: tuple[Cause, ...] = ()
    # What one call leaves outside graphs because of it. None where that was not measured.
    ops_outside_graphs: int | None = None
    time_ms: float | None = None
    host_waits: int | None = None


@dataclass(frozen=True)
class Recompile:
    """A function whose guards all failed. The place is the function's, as in torch's log."""

    file: str
    line: int
    function: str
    # Torch's name for this compile, such as "7/1".
    compile_id: str
    guard: str
    kind: str
    cause: str
    fix: str
    stall_s: float
    # It was not compiled again, and such calls run in eager from now on.
    hit_limit: bool = False
    called_from: str | None = None


@dataclass(frozen=True)
class SettingTrial:
    """What was left when the model was traced again under these statements."""

    settings: list[str]
    # As FILE:LINE.
    removed: list[str]
    breaks_left: list[str] | None
    graphs: int | None = None
    uncompiled_share: float | None = None
    failure: str | None = None
    # In place of a setting: these were compiled, and not the whole model.
    submodules: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Uncompiled:
    """A function in which ops ran outside any graph."""

    file: str
    function: str
    # The first line of each statement that ran such ops.
    lines: list[int]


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
