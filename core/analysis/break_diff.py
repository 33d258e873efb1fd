"""What changed among a model's graph breaks and compiles, for `check`, `watch` and `diff`."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from crosspath.records.breaks import CHEAPEST_FIRST, BreakCost, GraphBreak


class HasCost(Protocol):
    """A break that was found, or one that a baseline holds."""

    @property
    def cost(self) -> BreakCost: ...


Earlier = TypeVar("Earlier", bound=HasCost)


@dataclass
class BreakDiff(Generic[Earlier]):
    new: list[GraphBreak] = field(default_factory=list)
    # They were there before, and now leave more in eager.
    costlier: list[GraphBreak] = field(default_factory=list)
    fixed: list[Earlier] = field(default_factory=list)


def one_a_statement(breaks: Iterable[GraphBreak]) -> list[GraphBreak]:
    """How many of a statement's lines break depends on how it is formatted."""
    first: dict[tuple[str, int], GraphBreak] = {}
    for found in sorted(breaks, key=lambda found: (found.file, found.line)):
        first.setdefault((found.file, found.statement_line), found)
    return list(first.values())


def diff_breaks(
    before: Sequence[Earlier],
    after: Iterable[GraphBreak],
    identity: Callable[[Earlier | GraphBreak], Hashable],
) -> BreakDiff[Earlier]:
    """Breaks with one identity are counted off, those of the same cost first."""
    diff = BreakDiff(fixed=list(before))
    for found in one_a_statement(after):
        same = [earlier for earlier in diff.fixed if identity(earlier) == identity(found)]
        if not same:
            diff.new.append(found)
            continue
        match = min(same, key=lambda earlier: earlier.cost != found.cost)
        diff.fixed.remove(match)
        if CHEAPEST_FIRST.index(found.cost) > CHEAPEST_FIRST.index(match.cost):
            diff.costlier.append(found)
    return diff


def excuses_more_compiles(before: Iterable[HasCost], after: Iterable[HasCost]) -> bool:
    """Code that a break used to leave in eager cannot be compiled without more graphs."""
    skipping = [sum(each.cost != "resumed" for each in side) for side in (before, after)]
    return skipping[1] < skipping[0]
