"""Lines that share a kernel on any path are timed as one, so that no kernel's time is split."""

from collections.abc import Sequence
from dataclasses import dataclass

from crosspath.records.kernels import Kernel
from crosspath.records.measurements import RunResult

# A path is far behind where it takes this many times as long, and so loses this share of its time.
_FAR, _OF_ITS_TIME = 1.5, 0.05


@dataclass(frozen=True)
class LineGroup:
    # Empty for the kernels that no line made.
    lines: list[str]
    # By path. One that has an op of these lines in no known kernel is left out.
    ms: dict[str, float]
    # The least that the device's limits allow, for any path's kernels.
    roofline_ms: float | None

    @property
    def best(self) -> str:
        return min(self.ms, key=self.ms.__getitem__)


def timed_rows(rows: Sequence[RunResult]) -> list[RunResult]:
    """Those that are right, and have a time for every kernel."""
    listed = (row for row in rows if row.is_correct and row.listing.kernels)
    return [r for r in listed if all(k.time_ms is not None for k in r.listing.kernels or ())]


def line_groups(rows: Sequence[RunResult]) -> list[LineGroup]:
    """Of `timed_rows`, the slowest first."""
    groups: dict[str | None, frozenset[str]] = {None: frozenset()}
    for kernel in (kernel for row in rows for kernel in row.listing.kernels or ()):
        joined = frozenset(kernel.lines).union(*(groups.get(line, ()) for line in kernel.lines))
        groups |= dict.fromkeys(joined, joined)
    held: dict[frozenset[str], dict[str, list[Kernel]]] = {}
    for row in rows:
        for kernel in row.listing.kernels or ():
            lines = groups[next(iter(kernel.lines), None)]
            held.setdefault(lines, {r.path: [] for r in rows})[row.path].append(kernel)
    found = []
    for lines, by_path in held.items():
        for row in rows:
            if any(op.line in lines and not op.folded for op in row.listing.loose_ops):
                del by_path[row.path]
        ms = {path: sum(k.time_ms or 0 for k in kernels) for path, kernels in by_path.items()}
        least = filter(None, map(_least_ms, by_path.values()))
        found += [LineGroup(sorted(lines), ms, min(least, default=None))] if ms else []
    return sorted(found, key=lambda group: -max(group.ms.values()))


def far_behind(groups: Sequence[LineGroup], path: str) -> list[LineGroup]:
    own = [group for group in groups if path in group.ms]
    total = sum(group.ms[path] for group in own)
    return [
        group
        for group in own
        if group.lines and group.ms[path] > _FAR * group.ms[group.best]
        if group.ms[path] - group.ms[group.best] > _OF_ITS_TIME * total
    ]


def _least_ms(kernels: list[Kernel]) -> float | None:
    counted = [kernel for kernel in kernels if not kernel.part_of]
    if any(kernel.share_of_limit is None for kernel in counted):
        return None
    return sum((kernel.share_of_limit or 0) * (kernel.time_ms or 0) for kernel in counted)
