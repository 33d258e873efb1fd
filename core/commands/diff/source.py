"""A diff of two kernels' code that ignores generated names, and lines that only moved."""

import difflib
import re
from collections import Counter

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
_ASSIGNED = re.compile(rf"({_GENERATED.pattern}) = ")
_CONTEXT = 2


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
        for index in range(i, i_end) if tag != "equal" else ():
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
