"""Kernels that appeared, vanished, changed or were fused differently.

A kernel is known by what it computes and by the text of its lines, never by a name or a number.
"""

import difflib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from crosspath.base.text import plural
from crosspath.commands.diff.records import Difference
from crosspath.records.kernels import Kernel, SourceLine
from crosspath.records.measurements import RunResult
from crosspath.reports import kernel_format

_MOST_NAMED = 4

_NOISE = re.compile(
    r"^\s*(?:#(?!\s*(?:pragma|include|if|else|endif))|//).*"
    r"|, metadata=\{(?:[^\"}\n]|\"(?:[^\"\\\n]|\\.)*\")*\}",
    re.MULTILINE,
)
_GENERATED = re.compile(
    r"%[\w.-]+"  # an HLO value
    r"|\b[A-Za-z_][\w.-]*(?=: \(?\w+\[)"  # an HLO parameter, in a signature
    r"|\b(?:triton|cpp)_\w+_\d+\b"
    r"|\b_?(?:tmp|tmp_acc|buf)\d+\w*"
)
_CONTEXT = 2


@dataclass(eq=False)
class _Seen:
    kernel: Kernel
    is_later: bool
    work: Hashable
    statements: frozenset[SourceLine]
    code: str
    meaning: Hashable


def kernel_changes(before: RunResult, after: RunResult) -> list[Difference]:
    left = [*_seen(before, False), *_seen(after, True)]
    _, left = _match(left, lambda seen: (seen.work, seen.meaning, seen.statements))
    _, left = _match(left, lambda seen: (seen.work, seen.meaning))
    rewritten, left = _match(left, lambda seen: (seen.work, seen.statements))
    groups = [*rewritten, *_related(left)]
    counted = Counter(change for group in groups for change in _describe(group))
    return [
        change if count == 1 else replace(change, message=f"{change.message} ({count} times)")
        for change, count in counted.items()
    ]


def _seen(row: RunResult, is_later: bool) -> Iterator[_Seen]:
    # How many launches a library call takes, and its settings, vary with autotuning.
    for kernel in (kernel for kernel in row.listing.kernels or () if not kernel.part_of):
        is_library = kernel.kind == "library"
        code = "" if is_library else row.listing.files.get(kernel.files.get("source", ""), "")
        code = kernel_format.without_preamble(code)
        work = (kernel.kind, tuple(sorted(kernel.ops)), kernel.outside_graphs, kernel.backward)
        lines = frozenset(
            row.listing.source_lines[at] for at in kernel.lines if at in row.listing.source_lines
        )
        yield _Seen(kernel, is_later, work, lines, code, meaning(code))


def _match(
    kernels: Sequence[_Seen], key: Callable[[_Seen], Hashable]
) -> tuple[list[list[_Seen]], list[_Seen]]:
    """The pairs that agree in `key`, and the kernels left over."""
    waiting: dict[Hashable, deque[_Seen]] = defaultdict(deque)
    pairs = []
    for seen in kernels:
        if not seen.is_later:
            waiting[key(seen)].append(seen)
        elif earlier := waiting[key(seen)]:
            pairs.append([earlier.popleft(), seen])
    paired = {seen for pair in pairs for seen in pair}
    return pairs, [seen for seen in kernels if seen not in paired]


def _related(kernels: Sequence[_Seen]) -> Iterator[list[_Seen]]:
    """Groups joined by a statement or, since one may have been edited, by an op in a function."""
    holders: dict[Hashable, list[_Seen]] = defaultdict(list)
    for seen in kernels:
        for link in _links(seen):
            holders[link].append(seen)
    order = {seen: index for index, seen in enumerate(kernels)}
    ungrouped = set(kernels)
    for first in (seen for seen in kernels if seen in ungrouped):
        group = [first]
        ungrouped.remove(first)
        for member in group:
            for link in _links(member):
                joined = ungrouped.intersection(holders.pop(link, ()))
                ungrouped -= joined
                group += joined
        yield sorted(group, key=order.__getitem__)


def _links(seen: _Seen) -> list[Hashable]:
    functions = {line.function for line in seen.statements} or {""}
    return [*seen.statements, *((function, op) for function in functions for op in seen.kernel.ops)]


def _describe(group: Sequence[_Seen]) -> Iterator[Difference]:
    old, new = ([seen for seen in group if seen.is_later == side] for side in (False, True))
    if not (old and new):
        kind = "appeared" if new else "vanished"
        for seen in group:
            yield _difference(f"kernel-{kind}", f"a kernel {kind}: {_work(seen)}", [seen])
        return
    before, after = (Counter(op for s in side for op in s.kernel.ops) for side in (old, new))
    shapes = f"{_summary(old)} became {_summary(new)}"
    lines = code_diff(*("\n".join(_bodies(side)) for side in (old, new))) or None
    if len(group) == 2 and old[0].work == new[0].work:
        message = f"the code of a kernel changed: {_work(new[0])}"
        yield _difference("kernel-changed", message, new, lines)
    elif before == after:
        yield _difference("fused-differently", f"fused differently: {shapes}", new, lines)
    else:
        gained = [
            f"{verb} {kernel_format.ops(list(ops.elements()))}"
            for verb, ops in (("gains", after - before), ("loses", before - after))
            if ops
        ]
        yield _difference("kernel-changed", f"it {' and '.join(gained)}: {shapes}", new, lines)


def _bodies(side: Sequence[_Seen]) -> list[str]:
    return list({seen.meaning: seen.code for seen in side}.values())


def _work(seen: _Seen) -> str:
    outside = ", outside any graph" if seen.kernel.outside_graphs else ""
    return f"[{kernel_format.ops(seen.kernel.ops) or seen.kernel.kind}{outside}]"


def _summary(side: Sequence[_Seen]) -> str:
    named = list(dict.fromkeys(map(_work, side)))
    more = " …" if named[_MOST_NAMED:] else ""
    return f"{plural(len(side), 'kernel')} {' '.join(named[:_MOST_NAMED])}{more}"


def _difference(
    kind: str, message: str, side: Sequence[_Seen], lines: str | None = None
) -> Difference:
    place = next((at for seen in side for at in seen.kernel.lines), "")
    file, _, number = place.rpartition(":")
    line = int(number) if number.isdecimal() else None
    return Difference(kind, False, message, file or None, line, lines)


_ASSIGNED = re.compile(rf"({_GENERATED.pattern}) = ")


def meaning(code: str) -> frozenset[tuple[int, int]]:
    """Equal for two texts that differ only in generated names, and in the order of free lines.

    A name stands for what was assigned to it, so `a - b` still differs from `b - a`.
    """
    return frozenset(Counter(_resolved(_lines(code))).items())


def code_diff(before: str, after: str) -> str:
    old, new = _lines(before), _lines(after)
    # An added op alters every value after it, so names are followed only if nothing else differs.
    keys = [[hash(_GENERATED.sub("_", line.strip())) for line in side] for side in (old, new)]
    if Counter(keys[0]) == Counter(keys[1]):
        keys = [_resolved(old), _resolved(new)]
    removed, added = Counter(keys[0]) - Counter(keys[1]), Counter(keys[1]) - Counter(keys[0])
    marked: list[str] = []
    for tag, i, i_end, j, j_end in difflib.SequenceMatcher(None, keys[0], keys[1]).get_opcodes():
        if tag != "equal":
            for index in range(i, i_end):
                if _take(removed, keys[0][index]):
                    marked.append(f"-{old[index]}")
        for index in range(j, j_end):
            is_new = tag != "equal" and _take(added, keys[1][index])
            marked.append(f"{'+' if is_new else ' '}{new[index]}")
    return _near_changes(marked)


def _lines(code: str) -> list[str]:
    return [line.rstrip() for line in _NOISE.sub("", code).splitlines() if line.strip()]


def _resolved(lines: list[str]) -> list[int]:
    values: dict[str, int] = {}
    keys = []
    for line in lines:
        assigned = _ASSIGNED.search(line)
        read = line.replace(assigned[0], "= ", 1) if assigned else line
        keys.append(hash(_GENERATED.sub(lambda name: f"<{values.get(name[0])}>", read.strip())))
        if assigned:
            values[assigned[1]] = keys[-1]
    return keys


def _take(left: Counter[int], key: int) -> bool:
    left[key] -= 1
    return left[key] >= 0


def _near_changes(marked: list[str]) -> str:
    changed = (index for index, line in enumerate(marked) if line[0] != " ")
    shown = {index + step for index in changed for step in range(-_CONTEXT, _CONTEXT + 1)}
    lines: list[str] = []
    for index, line in enumerate(marked):
        if index in shown:
            lines += ["@@", line] if lines and index - 1 not in shown else [line]
    return "\n".join(lines)
