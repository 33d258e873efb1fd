"""What the ranks exchange in one call, path by path."""

from collections.abc import Sequence

from crosspath.records.checks import RAN
from crosspath.records.kernels import Collective
from crosspath.records.measurements import RunResult
from crosspath.reports import formatting
from crosspath.reports.document import Block, Paragraph, Table
from crosspath.reports.formatting import MISSING

_HEADER = ("path", "collective", "count", "each", "total ms", "line")


def exchanges(rows: Sequence[RunResult]) -> list[Block]:
    lines = [line for row in rows for line in _lines(row)]
    blocks: list[Block] = [Table(_HEADER, lines, "llrrrw")] if lines else []
    for row in rows:
        if row.status in RAN and (why := row.missing.get("collectives")):
            blocks.append(Paragraph(f"The collectives of {row.path} are not listed: {why}."))
    return blocks


def _lines(row: RunResult) -> list[list[str]]:
    """A stack of layers repeats its collectives, so those that are alike share a line."""
    alike: dict[tuple[str, int, str | None], list[Collective]] = {}
    for found in row.collectives or ():
        alike.setdefault((found.kind, found.bytes, found.line), []).append(found)
    return [
        [row.path, kind, str(len(group)), formatting.size(size), _total(group), line or MISSING]
        for (kind, size, line), group in alike.items()
    ]


def _total(group: Sequence[Collective]) -> str:
    times = [found.time_ms for found in group if found.time_ms is not None]
    return formatting.significant(sum(times)) if len(times) == len(group) else MISSING
