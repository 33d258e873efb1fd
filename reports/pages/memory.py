"""What holds the memory of a call: each path's lines beside eager's."""

from collections import Counter
from collections.abc import Iterator, Sequence

from crosspath.base.text import listing
from crosspath.records.kernels import Holder
from crosspath.records.measurements import RunResult
from crosspath.reports.document import Block, Paragraph, Table
from crosspath.reports.formatting import MISSING, size

# A peak is well above eager's if it is both.
_TIMES, _MORE_BYTES = 1.5, 16 * 10**6
_MOST_LINES = 5


def above_eager(rows: Sequence[RunResult]) -> Iterator[Block]:
    eager = next((row for row in rows if row.is_eager), None)
    if eager is None or not (least := eager.profile.peak_memory_bytes):
        return
    limit = max(_TIMES * least, least + _MORE_BYTES)
    high = [
        row
        for row in rows
        if row.listing.peak_holders and (row.profile.peak_memory_bytes or 0) > limit
    ]
    if high:
        times = [
            f"{(row.profile.peak_memory_bytes or 0) / least:.1f}× on {row.path}" for row in high
        ]
        yield Paragraph(f"A call's peak memory is well above eager's: {listing(times)}. It holds:")
        yield _holders([eager, *high])


def details(rows: Sequence[RunResult]) -> Iterator[Block]:
    if listed := [row for row in rows if row.listing.peak_holders]:
        yield Paragraph("The tensors that are alive at a call's peak, by the line that wrote them.")
        yield _holders(listed)
    yield from between_calls(rows)


def between_calls(rows: Sequence[RunResult]) -> Iterator[Block]:
    kept = [
        f"{size(row.profile.compiler_memory_bytes)} on {row.path}"
        for row in rows
        if row.profile.compiler_memory_bytes and not row.is_eager
    ]
    if kept:
        yield Paragraph(f"Memory is a call's. The compiler's own is {listing(kept)}.")


def _holders(rows: Sequence[RunResult]) -> Table:
    by_row = [{_place(each): each for each in row.listing.peak_holders or ()} for row in rows]
    largest = Counter[str]()
    for own in by_row:
        largest |= Counter({place: holder.bytes for place, holder in own.items()})
    shown = [place for place, _ in largest.most_common(_MOST_LINES)]
    lines = [[place, *(_cell(own.get(place)) for own in by_row)] for place in shown]
    if len(largest) > len(shown):
        rest = (sum(own[place].bytes for place in own if place not in shown) for own in by_row)
        lines.append(["other lines", *map(size, rest)])
    lines.append(["measured peak", *(size(row.profile.peak_memory_bytes) for row in rows)])
    return Table(("line", *(row.path for row in rows)), lines, "w" + "r" * len(rows))


def _place(holder: Holder) -> str:
    return f"{holder.file}:{holder.line}" if holder.file else holder.module or "outside the model"


def _cell(holder: Holder | None) -> str:
    if holder is None:
        return MISSING
    saved = f", {size(holder.saved_bytes)} saved for backward" if holder.saved_bytes else ""
    return size(holder.bytes) + saved
