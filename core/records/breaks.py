"""What tracing finds: graph breaks, recompiles, and the fixes that were tried."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median, median_low
from typing import Literal, NamedTuple, Self, get_args

BreakCost = Literal["resumed", "rest_skipped", "nothing_compiled"]
Effect = Literal["none", "changes-training", "stops-training", "drops-outputs", "changes-outputs"]
Shortfall = Literal[
    "failed",
    "changes-outputs",
    "recompile-limit",
    "more-recompiles",
    "more-in-eager",
    "no-fewer-breaks",
]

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
    along_with: tuple[str, ...] = field(default=(), kw_only=True)
    """What else got worse and is folded under this change: breaks that follow, and counts."""

    def located(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        said = f"{place}: {self.message}" if place else self.message
        return f"{said} With it: {'; '.join(self.along_with)}." if self.along_with else said


CHEAPEST_FIRST: tuple[BreakCost, ...] = get_args(BreakCost)


@dataclass(frozen=True)
class Location:
    file: str
    line: int


@dataclass(frozen=True)
class Condition:
    """Something that decides whether a line inside a library is reached, by its source."""

    kind: Literal["config-field", "attribute", "argument", "training-mode", "random-draw"]
    name: str
    """As the library spells it."""
    file: str
    function: str
    """The function that reads it."""
    off: str | None = None
    """A value, in Python, that leads away from the line. None if the source shows none."""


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
    caused_by: Location | None = None
    """The break that this one only follows from. None if it is a cause itself."""
    conditions: tuple[Condition, ...] = ()
    """For a line inside a library, what decides whether it is reached, the nearest first."""

    @property
    def location(self) -> Location:
        return Location(self.file, self.line)

    @property
    def causes(self) -> list[Cause]:
        return [Cause(self.kind, self.message, self.fix, self.origin, self.setting), *self.also]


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
    modules: tuple[str, ...] = ()
    """The different modules that share the function, if that is why it recompiled."""
    caused_by: Location | None = None
    """The break without which it would not have happened."""
    follows: str | None = None
    """The `compile_id` of an earlier recompile in the same call, for the same change."""


@dataclass(frozen=True)
class Remedy:
    """One thing to do before compiling, with no edit to the model's code."""

    statement: str
    """In Python, with the module named `model`."""
    effect: Effect = "none"
    """What it does to eager's results, on the example and `calls()`."""
    is_setting: bool = False
    """Whether it sets Dynamo's config, and not the model."""
    argument: str | None = None
    """In place of a statement to run: this argument is passed as None."""
    drops: tuple[str, ...] = ()
    """The outputs that go with that argument."""
    submodules: tuple[str, ...] = ()
    """Those that it compiles, in place of the whole model."""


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
    """These were compiled, and not the whole model."""
    remedies: tuple[Remedy, ...] = ()
    """The statements, each with its effect."""
    added: int = 1
    """How many of them, at the end, this trial added to the best before it."""
    ops: int | None = None
    ops_outside_graphs: int | None = None
    """With those that a dropped argument leaves to the caller."""
    recompiles: int | None = None
    """Over the example and `calls()`."""
    at_recompile_limit: list[str] = field(default_factory=list)
    lost: Shortfall | None = None
    """Why it is no improvement. None if it is one."""
    is_advised: bool = False
    """It won, and no later trial with the same effect went further."""

    @classmethod
    def of(cls, remedies: Sequence[Remedy]) -> Self:
        statements = [remedy.statement for remedy in remedies]
        parts = [name for remedy in remedies for name in remedy.submodules]
        return cls(statements, [], None, submodules=parts, remedies=tuple(remedies))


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


def with_echoes(breaks: Iterable[GraphBreak]) -> list[tuple[GraphBreak, list[GraphBreak]]]:
    """Each cause among them, with the breaks that only follow from it."""
    every = list(breaks)
    places = {found.location for found in every}
    return [
        (found, [echo for echo in every if echo.caused_by == found.location])
        for found in every
        if found.caused_by not in places
    ]


def costliest_first(breaks: Iterable[GraphBreak]) -> list[GraphBreak]:
    """A break that only follows from another comes after it, and counts towards its cost."""

    def order(group: list[GraphBreak]) -> tuple[float, int, int, str, int]:
        time = sum(found.time_ms or 0.0 for found in group)
        ranked = time if time >= _SHORTEST_RANKED_MS else 0.0
        ops, cause = sum(found.ops_outside_graphs or 0 for found in group), group[0]
        return -ranked, -ops, -CHEAPEST_FIRST.index(cause.cost), cause.file, cause.line

    groups = ([cause, *echoes] for cause, echoes in with_echoes(breaks))
    return [found for group in sorted(groups, key=order) for found in group]
