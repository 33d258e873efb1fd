"""Sizes that nobody named, at which a graph with open axes is verified before it ships."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator

from crosspath.capture.internals.shape_guards import Guard
from crosspath.paths.export.dynamic_shapes import Axes, Shapes, evaluate, holds

# An input's position, and one of its axes.
Axis = tuple[int, int]
_FOLLOWS = re.compile(r"\{(\d+)}\.shape\[(\d+)] == (.*)")
# A bound is looked for up to here, or to 8 times the largest size that was named.
_REACH, _LARGE = 600, 129
# Of a longer range, only the start and the end are looked through.
_MOST_SCANNED, _NEARBY = 2048, 64
# The inputs of a probe may have this many elements, or 4 times those of the largest call.
_FEW_ELEMENTS = 2**16
_MOST_AXES_AT_ONE = 3
# More axes than this that were always equal, such as a cache's, are so by design.
_MOST_APART = 4


class SizeProbes:
    """Sorts a graph's limits into the `firm` and the `doubtful`, which a probe can lift.

    Doubtful are a size of 1, for which export keeps no guard; the single sizes that an op left out;
    what an op assumed but a named call does without; and that axes which were always equal are so.
    If `is_narrow`, it is firm that each axis stays within the range and the equalities of `calls`.
    """

    def __init__(
        self, guards: list[Guard], axes: Axes, calls: list[Shapes], base: Shapes, is_narrow: bool
    ) -> None:
        self._calls, self._base = calls, base
        equal = (_FOLLOWS.fullmatch(g.text) for g in guards if g.kind in ("fixed", "equal"))
        self._following = {(int(m[1]), int(m[2])): m[3] for m in equal if m}
        together = defaultdict(list)
        for position, own in enumerate(axes):
            for axis in (axis for axis in own if (position, axis) not in self._following):
                together[tuple(call[position][axis] for call in calls)].append((position, axis))
        self._groups: list[list[Axis]] = list(together.values())
        self.free = [axis for group in self._groups for axis in group]
        self.doubtful = [
            guard
            for guard in guards
            if guard.kind == "excluded"
            or (guard.kind == "op" and not all(holds(guard, call) for call in calls))
        ]
        self.firm = [guard for guard in guards if guard not in self.doubtful]
        self._apart: list[Axis] = []
        for sizes, (first, *others) in together.items():
            same = [Guard(f"{_name(a)} == {_name(first)}", "equal") for a in others]
            if is_narrow:
                self.firm.append(Guard(f"{min(sizes)} <= {_name(first)} <= {max(sizes)}", "op"))
            if is_narrow or len(others) >= _MOST_APART:
                self.firm += same
                self.free = [axis for axis in self.free if axis not in others]
            elif others:
                self.doubtful += same
                self._apart += [first, *others]
        self.doubtful += [at_least(2, axis) for axis in self.free]

    def broken(self, shapes: Shapes) -> list[Guard]:
        return [guard for guard in self.doubtful if not holds(guard, shapes)]

    def shapes(self, most_elements: float) -> list[Shapes]:
        """Those that break the fewest limits come first."""
        largest = max(map(_elements, self._calls))
        most = min(most_elements, max(4 * largest, _FEW_ELEMENTS))
        found = [shapes for group in self._groups for shapes in self._along(group, most)]
        for count in range(1, _MOST_AXES_AT_ONE + 1):
            found += [self._at(dict.fromkeys(a, 1)) for a in self._choices(count)]
        found.append(self._at({axis: 1 for group in self._groups for axis in group}))
        for axis in self._apart:
            found += [self._at({axis: size}) for size in (1, *self._beside(axis))]
        new = (s for s in dict.fromkeys(found) if s not in self._calls and self._is_allowed(s))
        return sorted(new, key=lambda shapes: len(self.broken(shapes)))

    def _along(self, group: list[Axis], most_elements: float) -> Iterator[Shapes]:
        """The smallest size, an odd one, a large one or the bound, and those that are in doubt."""

        def at(size: int) -> Shapes:
            return self._at(dict.fromkeys(group, size))

        position, axis = group[0]
        named = {call[position][axis] for call in self._calls}
        reach = max(8 * max(named), _REACH)
        while reach > max(named) + 2 and _elements(at(reach)) > most_elements:
            reach = max(reach * 7 // 8, max(named) + 2)
        large = min(max(4 * max(named) + 1, _LARGE), reach)
        sizes = set(range(2, min(reach, _MOST_SCANNED)))
        for middle in (reach, large, max(named)):
            sizes |= set(range(max(middle - _NEARBY, 2), min(middle + _NEARBY, reach) + 1))
        broken = {n: self.broken(at(n)) for n in sorted(sizes) if self._is_allowed(at(n))}
        clean = [size for size, guards in broken.items() if not guards]
        odd = [size for size in clean if size % 2 and size > min(named) and size not in named]
        chosen = clean[:1] + odd[:1]
        if clean:
            is_bounded = clean[-1] <= reach - min(_NEARBY, reach // 2)
            chosen.append(clean[-1] if is_bounded else min(clean, key=lambda n: abs(n - large)))
        for guard in self.doubtful:
            outside = [size for size, guards in broken.items() if guard in guards]
            chosen += outside[:2] + outside[-1:]
        yield from map(at, chosen)
        # A branch on a size of 1 hides from export what else it tests.
        for other in (other for other in self._groups if other != group and clean):
            for size in (*odd[:1], min(clean, key=lambda n: abs(n - large))):
                yield self._at(dict.fromkeys(group, size) | dict.fromkeys(other, 1))

    def _choices(self, count: int) -> Iterator[list[Axis]]:
        for groups in itertools.combinations(self._groups, count):
            yield [axis for group in groups for axis in group]

    def _beside(self, axis: Axis) -> list[int]:
        """The nearest sizes below and above its own that it may have alone."""
        size = self._base[axis[0]][axis[1]]
        sides = range(size - 1, max(size - _NEARBY, 1), -1), range(size + 1, size + _NEARBY)
        allowed = ([n for n in side if self._is_allowed(self._at({axis: n}))] for side in sides)
        return [side[0] for side in allowed if side]

    def _at(self, sizes: dict[Axis, int]) -> Shapes:
        shapes = [list(shape) for shape in self._base]
        for (position, axis), size in sizes.items():
            shapes[position][axis] = size
        for (position, axis), expression in self._following.items():
            shapes[position][axis] = int(evaluate(expression, shapes))
        return tuple(map(tuple, shapes))

    def _is_allowed(self, shapes: Shapes) -> bool:
        has_sizes = all(shapes[position][axis] > 0 for position, axis in self._following)
        return has_sizes and all(holds(guard, shapes) for guard in self.firm)


def at_least(size: int, axis: Axis) -> Guard:
    return Guard(f"{_name(axis)} >= {size}", "op")


def _name(axis: Axis) -> str:
    return f"{{{axis[0]}}}.shape[{axis[1]}]"


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
