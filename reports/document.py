"""A page is built once, as blocks, and rendered for a terminal, as Markdown or as HTML."""

import html
import io
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import rich.table
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group
from rich.measure import Measurement
from rich.rule import Rule
from rich.text import Text

from crosspath.base.text import printable
from crosspath.records.row import Result

WIDTH = 100
_NARROWEST_COLUMN, _LONGEST_WORD = 9, 20
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-](?=.)")
CODE_SPAN = re.compile(r"(?<!`)(?P<ticks>``?)(?P<code>[^`]+)(?P=ticks)(?!`)")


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
class Remarks(Bullets):
    """HTML shows each once for a workload, however many of its panels have it."""


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # One letter a column: l(eft) or r(ight); or, for a table that is too wide, the one that
    # w(raps) and any that are s(hortened).
    layout: str
    # The index of the row to highlight.
    winner: int | None = None


@dataclass(frozen=True)
class Code:
    text: str
    # A name that Pygments knows.
    language: str
    wraps: bool = False

    @property
    def printable(self) -> str:
        return "\n".join(map(printable, self.text.expandtabs(4).rstrip().split("\n")))


@dataclass(frozen=True)
class Folded:
    """Closed until asked for, where the format can do that."""

    summary: str
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Verdict:
    """HTML puts these at the top of the page."""

    sentence: str
    is_good: bool
    # What follows from it.
    choice: str = ""
    # For HTML, where the remarks that hold them are far below.
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Panel:
    """One workload's part of a page. HTML gathers the panels of all runs by section."""

    section: str
    title: str
    blocks: Sequence["Block"]
    # Says which device it is about.
    row: Result | None = None
    # It gives way to any other panel of its section and title.
    is_fallback: bool = False


@dataclass(frozen=True)
class ByFormat:
    """`html` takes blocks, and whatever else web/templates/parts.html has a macro for."""

    html: Sequence[object] = ()
    text: Sequence["Block"] = ()


Block = Heading | Paragraph | Bullets | Table | Code | Folded | Verdict | Panel | ByFormat
PlainBlock = Heading | Paragraph | Bullets | Table | Code | Folded


def plain(blocks: Sequence[Block]) -> Iterator[PlainBlock]:
    """The page as one column, with no charts."""
    for block in blocks:
        if isinstance(block, Panel):
            yield Heading(block.title)
            yield from plain(block.blocks)
        elif isinstance(block, ByFormat):
            yield from plain(block.text)
        elif isinstance(block, Verdict):
            yield Paragraph(f"{block.sentence} {block.choice}".strip())
        else:
            yield block


def shortened(text: str, width: int) -> str:
    """The start says what kind it is, and the end which one."""
    if len(text) <= width:
        return text
    return f"{text[: width // 2]}…{text[len(text) + width // 2 + 1 - width :]}"


def to_text(blocks: Sequence[Block], colour: bool = False) -> str:
    parts = []
    for block in plain(blocks):
        if isinstance(block, Table):
            parts.append(_text_table(block))
        elif isinstance(block, Bullets):
            parts.append("\n".join(_wrap(item, "- ", "  ") for item in block.items))
        elif isinstance(block, Code) and block.wraps:
            parts.append("\n".join(_wrap(line, "  ", "  ") for line in block.text.split("\n")))
        elif isinstance(block, Code):
            parts.append(_highlighted(block) if colour else block.printable)
        elif isinstance(block, Folded):
            parts += [_wrap(block.summary), to_text(block.blocks, colour).rstrip()]
        else:
            parts.append(_wrap(block.text))
    return "\n\n".join(filter(None, parts)) + "\n"


def to_markdown(blocks: Sequence[Block]) -> str:
    parts = []
    for block in plain(blocks):
        if isinstance(block, Table):
            rule = ["---:" if letter == "r" else "---" for letter in block.layout]
            header, *rows = ([_escape(c) for c in row] for row in (block.header, *block.rows))
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
        elif isinstance(block, Bullets):
            parts.append("\n".join(f"- {_escape(item)}" for item in block.items))
        elif isinstance(block, Code):
            fence = "``" + max(re.findall("`+", block.text), key=len, default="`")
            parts.append(f"{fence}{block.language}\n{block.printable}\n{fence}")
        elif isinstance(block, Folded):
            opening = f"<details><summary>{html.escape(printable(block.summary))}</summary>"
            parts += [opening, to_markdown(block.blocks).rstrip(), "</details>"]
        elif block.text:
            parts.append(("### " if isinstance(block, Heading) else "") + _escape(block.text))
    return "\n\n".join(filter(None, parts)) + "\n"


def _highlighted(code: Code) -> str:
    from pygments import highlight
    from pygments.formatters import TerminalFormatter
    from pygments.lexers import get_lexer_by_name

    return highlight(code.printable, get_lexer_by_name(code.language), TerminalFormatter()).rstrip()


def _escape(text: str) -> str:
    """A code span stays one, unless it could end a table's cell or open a tag."""

    def escaped(found: re.Match[str]) -> str:
        if found["code"] and not {"|", "<"} & set(found["code"]):
            return found[0]
        return _MARKUP.sub(r"\\\g<0>", found[0]) if found["code"] else f"\\{found[0]}"

    return re.sub(f"{CODE_SPAN.pattern}|{_MARKUP.pattern}", escaped, printable(text))


def _wrap(text: str, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        printable(text), WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


@dataclass(frozen=True)
class _Shortened:
    """A cell that loses its middle, and not its end, to a narrow column."""

    text: str

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, cell_len(self.text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        yield Text(shortened(self.text, options.max_width))


@dataclass(frozen=True)
class _Joined:
    """A name such as a candidate's, which breaks after a plus where it has to."""

    text: str

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, Text(self.text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        lines = [""]
        for part in re.split(r"(?<=\+)", self.text):
            if lines[-1] and cell_len(lines[-1] + part.partition(" ")[0]) > options.max_width:
                lines.append("")
            lines[-1] += part
        yield Text("\n".join(lines))


def _cell(letter: str, text: str) -> _Shortened | _Joined | Text:
    if letter == "s":
        return _Shortened(text)
    return _Joined(text) if letter == "w" and "+" in text.partition(" ")[0] else Text(text)


def _text_table(table: Table) -> str:
    header, *rows = ([printable(cell) for cell in row] for row in (table.header, *table.rows))
    columns = list(zip(table.layout, zip(header, *rows, strict=True), strict=True))
    sizes = [(letter, max(map(cell_len, cells))) for letter, cells in columns]
    spare, gaps = WIDTH - sum(size for _, size in sizes), len(header) - 1
    gap = 2 if table.layout.endswith("w") or spare >= 2 * gaps else 1
    grid = rich.table.Table(box=None, padding=(0, gap, 0, 0), pad_edge=False)
    for (letter, cells), (_, size) in zip(columns, sizes, strict=True):
        width = None
        if letter == "w" and "s" in table.layout:  # wrap between words before names are shortened
            longest = max(map(cell_len, " ".join(cells).split()))
            width = min(size, max(size + spare - gap * gaps, min(longest, _LONGEST_WORD)))
        grid.add_column(
            Group(Text(cells[0]), Rule(characters="-")),
            justify="right" if letter == "r" else "left",
            overflow="fold",
            no_wrap=letter in "lr",
            width=width,
        )
    for row in rows:
        grid.add_row(*map(_cell, table.layout, row))
    # A table that cannot fit runs past the edge, where rich would cut its figures off.
    least = sum(size if letter in "lr" else _NARROWEST_COLUMN for letter, size in sizes)
    console = Console(file=io.StringIO(), width=max(WIDTH, least + gap * gaps), height=1)
    lines = console.render_lines(grid, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)
