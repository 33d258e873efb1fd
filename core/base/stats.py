"""Medians and intervals over rounds of timing."""

import bisect
import itertools
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal, TypeVar

# Resampling rounds cannot see how two processes differ, so a winner has to clear this as well.
MARGIN = 1.05
# An interval that reaches further than this factor from its median gives no ratio.
_WIDEST = 1.5
_RESAMPLES = 1000

Item = TypeVar("Item")
Rounds = Sequence[Sequence[float]]
Versus = Literal["faster", "slower", "tie"]


@dataclass(frozen=True)
class Interval:
    """A median with its 95% bootstrap interval."""

    median: float
    low: float
    high: float


def latency(rounds: Rounds) -> Interval:
    return _bootstrap([median(calls) for calls in rounds if calls])


def latency_if_steady(rounds: Rounds) -> Interval | None:
    """None if too few rounds are left: one in which the path compiled is empty."""
    return latency(rounds) if sum(map(bool, rounds)) >= 3 else None


def is_steady(interval: Interval) -> bool:
    return interval.high <= _WIDEST * interval.median and interval.median <= _WIDEST * interval.low


def speedup(rounds: Rounds, baseline: Rounds, paired: bool) -> Interval:
    """How many times faster than `baseline`. Pairing the rounds cancels the machine's drift."""
    pairs = [(a, b) for a, b in zip(rounds, baseline, strict=False) if a and b]
    if paired and len(pairs) >= 3:
        return _bootstrap([median(theirs) / median(ours) for ours, theirs in pairs])
    return ratio(latency(baseline), latency(rounds))


def ratio(above: Interval, below: Interval) -> Interval:
    return Interval(above.median / below.median, above.low / below.high, above.high / below.low)


def floor(values: Sequence[float]) -> Interval:
    """The time on a quiet machine, since other load only ever adds to it.

    The further the lowest value stands from the next ones, the lower still the truth may be.
    """
    lowest = sorted(values)[:3]
    return Interval(lowest[0], lowest[0] * (lowest[0] / lowest[-1]) ** 2, lowest[0])


def verdict(ratio: Interval) -> Versus:
    if ratio.low > 1 and ratio.median > MARGIN:
        return "faster"
    if ratio.high < 1 and ratio.median < 1 / MARGIN:
        return "slower"
    return "tie"


def _bootstrap(values: list[float]) -> Interval:
    draw = random.Random(0).choices
    medians = sorted(median(draw(values, k=len(values))) for _ in range(_RESAMPLES))
    tail = _RESAMPLES // 40
    return Interval(median(values), medians[tail], medians[-tail - 1])


def strata(counts: Mapping[Item, int], most: int) -> dict[Item, float]:
    """Up to `most` of the items, in their order, with the share of all that each stands for.

    Of more items, it takes the middle one of each of `most` equal parts.
    """
    items, total = [item for item, count in counts.items() if count], sum(counts.values())
    if len(items) <= most:
        return {item: counts[item] / total for item in items}
    ends = list(itertools.accumulate(counts[item] for item in items))
    middles = Counter(items[bisect.bisect(ends, (n + 0.5) * total / most)] for n in range(most))
    return {item: parts / most for item, parts in middles.items()}
