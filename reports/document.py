"""A page is built once, as blocks of plain text, and rendered for a terminal or as Markdown."""

import html
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import simple_separated_format, tabulate

from crosspath.base.text import printable
from crosspath.reports.plots import Plot, drawn

WIDTH = 100
_NARROWEST_WRAPPED, _NARROWEST_SHORTENED, _LONGEST_WORD = 9, 12, 20
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-](?=.)")


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # One letter a column: l(eft) or r(ight); or, for a table that is too wide, the one that
    # w(raps) and any that are s(hortened).
    layout: str


@dataclass(frozen=True)
class Code:
    text: str
    # A name that Pygments knows.
    language: str

    @property
    def printable(self) -> str:
        return "\n".join(map(printable, self.text.expandtabs(4).rstrip().split("\n")))


@dataclass(frozen=True)
class Folded:
    """Closed until asked for, where the format can do that."""

    summary: str
    blocks: Sequence["Block"]


Block = Heading | Paragraph | Bullets | Table | Code | Folded | Plot


def shortened(text: str, width: int) -> str:
    """The start says what kind it is, and the end which one."""
    if len(text) <= width:
        return text
    return f"{text[: width // 2]}…{text[width // 2 + 1 - width :]}"


def to_text(blocks: Sequence[Block], colour: bool = False) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Table):
            parts.append(_text_table(block))
        elif isinstance(block, Bullets):
            parts.append("\n".join(_wrap(item, "- ", "  ") for item in block.items))
        elif isinstance(block, Code):
            parts.append(_highlighted(block) if colour else block.printable)
        elif isinstance(block, Plot):
            parts.append(to_text(_as_text(block)).rstrip())
        elif isinstance(block, Folded):
            parts += [_wrap(block.summary), to_text(block.blocks, colour).rstrip()]
        else:
            parts.append(_wrap(block.text))
    return "\n\n".join(filter(None, parts)) + "\n"


def to_markdown(blocks: Sequence[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Table):
            rule = ["---:" if letter == "r" else "---" for letter in block.layout]
            header, *rows = ([_escape(c) for c in row] for row in (block.header, *block.rows))
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
        elif isinstance(block, Bullets):
            parts.append("\n".join(f"- {_escape(item)}" for item in block.items))
        elif isinstance(block, Code):
            fence = "``" + max(re.findall("`+", block.text), key=len, default="`")
            parts.append(f"{fence}{block.language}\n{block.printable}\n{fence}")
        elif isinstance(block, Plot):
            parts.append(to_markdown(_as_text(block)).rstrip())
        elif isinstance(block, Folded):
            opening = f"<details><summary>{html.escape(printable(block.summary))}</summary>"
            parts += [opening, to_markdown(block.blocks).rstrip(), "</details>"]
        else:
            parts.append(("### " if isinstance(block, Heading) else "") + _escape(block.text))
    return "\n\n".join(filter(None, parts)) + "\n"


def _as_text(plot: Plot) -> list[Block]:
    picture, legend = drawn(plot)
    return [Paragraph(plot.caption), Code(picture, "text"), Paragraph(legend)]


def _highlighted(code: Code) -> str:
    from pygments import highlight
    from pygments.formatters import TerminalFormatter
    from pygments.lexers import get_lexer_by_name

    return highlight(code.printable, get_lexer_by_name(code.language), TerminalFormatter()).rstrip()


def _escape(text: str) -> str:
    return _MARKUP.sub(lambda found: f"\\{found[0]}", printable(text))


def _wrap(text: str, first: str = "", rest: str = "", width: int = WIDTH) -> str:
    return textwrap.fill(
        printable(text), width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def _text_table(table: Table) -> str:
    rows = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    wrapping = table.layout.find("w")
    is_prose = wrapping == len(widths) - 1
    gap = 2 if is_prose or WIDTH - sum(widths) >= 2 * (len(widths) - 1) else 1
    _narrow(widths, WIDTH - gap * (len(widths) - 1), table.layout, rows)
    for row in rows:
        for column, (letter, width) in enumerate(zip(table.layout, widths, strict=True)):
            if len(row[column]) > width:
                fit = _wrap if letter == "w" else shortened
                row[column] = fit(row[column], width=width)
    rows.insert(1, ["-" * width for width in widths])
    text = tabulate(
        [line for row in rows for line in _physical_lines(row)],
        tablefmt=simple_separated_format(" " * gap),
        disable_numparse=True,
        colalign=["right" if letter == "r" else "left" for letter in table.layout],
    )
    return "\n".join(line.rstrip() for line in text.splitlines())


def _narrow(widths: list[int], room: int, layout: str, rows: Sequence[Sequence[str]]) -> None:
    """Wraps between words first, then shortens names, and only then breaks a word."""

    def take(letter: str, narrowest: int) -> None:
        columns = [column for column, own in enumerate(layout) if own == letter]
        while columns and sum(widths) > room:
            widest = max(columns, key=widths.__getitem__)
            if widths[widest] <= narrowest:
                return
            widths[widest] -= 1

    words = (word for row in rows if "w" in layout for word in row[layout.index("w")].split())
    take("w", max(_NARROWEST_WRAPPED, min(max(map(len, words), default=0), _LONGEST_WORD)))
    take("s", _NARROWEST_SHORTENED)
    take("w", _NARROWEST_WRAPPED)


def _physical_lines(row: list[str]) -> list[list[str]]:
    cells = [cell.split("\n") for cell in row]
    return [["".join(c[i : i + 1]) for c in cells] for i in range(max(map(len, cells)))]
