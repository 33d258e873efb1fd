"""Graph breaks set in their function, among whatever lines of it the runs have stored."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from crosspath.base.break_records import GraphBreak, SettingTrial
from crosspath.base.kernel_records import SourceLine
from crosspath.reports import breaks_page

_NEARBY = 4


@dataclass(frozen=True)
class NumberedLine:
    number: int
    text: str
    # For a line that breaks: each thing to say, with its label.
    remarks: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Excerpt:
    title: str
    lines: Sequence[NumberedLine]


def excerpts(
    breaks: Iterable[GraphBreak],
    known: Mapping[str, SourceLine],
    tried: Sequence[SettingTrial] = (),
) -> list[Excerpt]:
    by_function: dict[tuple[str, str], list[GraphBreak]] = {}
    for found in breaks:
        by_function.setdefault((found.file, found.function), []).append(found)
    return [
        Excerpt(f"{file}, in {function}", _lines(held, known, tried))
        for (file, function), held in by_function.items()
    ]


def _lines(
    breaks: Sequence[GraphBreak], known: Mapping[str, SourceLine], tried: Sequence[SettingTrial]
) -> list[NumberedLine]:
    texts = {
        number: line.text
        for found in breaks
        for number in range(found.line - _NEARBY, found.line + _NEARBY + 1)
        if (line := known.get(f"{found.file}:{number}")) and line.function == found.function
    }
    texts |= {found.line: found.source or "(source not available)" for found in breaks}
    return [
        NumberedLine(
            number,
            texts[number],
            [
                said
                for b in breaks
                if b.line == number
                for said in breaks_page.explanation(b, tried)
            ],
        )
        for number in sorted(texts)
    ]
