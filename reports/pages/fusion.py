"""The map of `fusion`: which kernel each compiler put each line in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from crosspath.analysis.line_groups import LineGroup, far_behind, line_groups, timed_rows
from crosspath.base.text import printable
from crosspath.records.kernels import Kernel
from crosspath.records.measurements import RunResult
from crosspath.records.run import Run
from crosspath.reports import formatting, kernel_format
from crosspath.reports.document import Block, ByFormat, Code, Paragraph, Table
from crosspath.reports.formatting import MISSING
from crosspath.reports.pages import code as code_page

SIDES = ("line", "module")
_TOTALS = ("path", "kernels", "kernel µs", "moved", "saved", "ops placed", "bound by")
_MOST_LISTED, _MOST_GROUPS = 6, 8
_CELL_WIDTH = 9
_NOWHERE = "(no line)"
# For each place in the model, each path's kernels.
Map = dict[str, dict[str, list[Kernel]]]


@dataclass(frozen=True)
class FusionMap:
    """The table, with what the HTML page's script needs to show a line's kernels."""

    table: Table
    # The source of each of its lines.
    sources: Sequence[str]
    legend: str
    # Kernels and code go in as data, and only those of the chosen line become elements.
    data: dict[str, Any]


def page(run: Run, side: str = "line") -> list[Block]:
    return [
        *formatting.panels(run, "fusion", partial(_workload, side=side)),
        formatting.footer(run),
    ]


def _workload(rows: Sequence[RunResult], side: str) -> Iterator[Block]:
    if listed := [row for row in rows if row.listing.kernels is not None]:
        cells = _kernels_by_place(listed, side)
        table = _map_table(cells, listed, side)
        legend = (
            "A cell has the kernels' numbers and their µs. A * means that a kernel also "
            f"holds another {side}, and all its time is shown. A ? is an unplaced op."
        )
        known = {
            place: line.text for row in listed for place, line in row.listing.source_lines.items()
        }
        sources = [known.get(place, "") for place in cells]
        interactive = FusionMap(table, sources, legend, _script_data(cells, listed))
        yield ByFormat([interactive], [table, Paragraph(legend)])
        yield Table(_TOTALS, [_totals(row, listed) for row in listed], "lrrrrrl")
        yield from _bounds(listed)
        yield from _reasons(listed)
    yield formatting.remarks(rows, kernel_format.remarks)
    yield ByFormat(text=[Paragraph(kernel_format.roofline(rows))])


def _kernels_by_place(rows: Sequence[RunResult], side: str) -> Map:
    """Places come in the order in which the first path, eager as a rule, reaches them."""
    cells: Map = {}
    for row in rows:
        for kernel in row.listing.kernels or ():
            for place in _places(kernel, side):
                cells.setdefault(place, {}).setdefault(row.path, []).append(kernel)
        for place in _unplaced(row, side):
            cells.setdefault(place, {})
    return dict(sorted(cells.items(), key=lambda item: item[0] == _NOWHERE))


def _places(kernel: Kernel, side: str) -> list[str]:
    return (kernel.lines if side == "line" else kernel.modules) or [_NOWHERE]


def _unplaced(row: RunResult, side: str) -> set[str]:
    found = (
        op.line if side == "line" else op.module for op in row.listing.loose_ops if not op.folded
    )
    return {_NOWHERE if place is None else place for place in found}


def _label(place: str, rows: Sequence[RunResult], side: str) -> str:
    if side == "module" or place == _NOWHERE:
        return place or "(the model itself)"
    function = next(
        (
            row.listing.source_lines[place].function
            for row in rows
            if place in row.listing.source_lines
        ),
        "",
    )
    return f"{kernel_format.places([place])} {function.removesuffix('.forward')}".strip()


def _map_table(cells: Map, rows: Sequence[RunResult], side: str) -> Table:
    unplaced = {row.path: _unplaced(row, side) for row in rows}
    lines = [
        [_label(place, rows, side)]
        + [_cell(held.get(row.path, []), side, place in unplaced[row.path]) for row in rows]
        for place, held in cells.items()
    ]
    return Table([side, *(row.path for row in rows)], lines, "w" + "r" * len(rows))


def _cell(kernels: Sequence[Kernel], side: str, has_unplaced: bool) -> str:
    if not kernels:
        return "?" if has_unplaced else MISSING
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(k.number for k in kernels), lambda pair: pair[1] - pair[0])
    ]
    numbers = "#" + ",".join(f"{r[0]}-{r[-1]}" if r[1:] else str(r[0]) for r in runs)
    if len(numbers) > _CELL_WIDTH:
        numbers = f"{len(kernels)} kernels"
    shared = "*" if any(len(_places(kernel, side)) > 1 for kernel in kernels) else ""
    unplaced = "?" if has_unplaced else ""
    return f"{numbers}{unplaced}: {kernel_format.microseconds(_time(kernels))}{shared}"


def _time(kernels: Sequence[Kernel]) -> float | None:
    if any(kernel.time_ms is None for kernel in kernels):
        return None
    return sum(kernel.time_ms or 0 for kernel in kernels)


def _totals(row: RunResult, rows: Sequence[RunResult]) -> list[str]:
    kernels, placed = row.listing.kernels or [], row.listing.placed_ops or 0
    eager = next((other for other in rows if other.is_eager and other is not row), None)
    moved = kernel_format.bytes_moved(kernels)
    before = eager and kernel_format.bytes_moved(eager.listing.kernels or [])
    saved = MISSING
    if moved is not None and before:
        saved = ("-" if moved > before else "") + formatting.size(abs(before - moved))
    return [
        row.path,
        str(len(kernels)),
        kernel_format.microseconds(_time(kernels)),
        formatting.size(moved),
        saved,
        f"{placed} of {placed + sum(not op.folded for op in row.listing.loose_ops)}",
        kernel_format.bound_by(row) or MISSING,
    ]


def _bounds(listed: Sequence[RunResult]) -> Iterator[Block]:
    """Each compiler shows what the others could reach."""
    rows = timed_rows(listed)
    if len(rows) < 2 or not (groups := line_groups(rows)):
        return
    paths, in_us = [row.path for row in rows], kernel_format.microseconds

    def label(group: LineGroup) -> str:
        return kernel_format.places(group.lines) or _NOWHERE

    lines = [
        [label(group), *(in_us(group.ms.get(path)) for path in paths), in_us(group.roofline_ms)]
        for group in groups[:_MOST_GROUPS]
    ]
    yield Paragraph("Lines that share a kernel on any path, and their µs, the slowest first:")
    yield Table(["lines", *paths, "roofline"], lines, "w" + "r" * (len(paths) + 1))
    if any(map(formatting.is_noisy, rows)):
        return
    behind = sorted(
        ((group, path) for path in paths for group in far_behind(groups, path)),
        key=lambda pair: pair[0].ms[pair[0].best] - pair[0].ms[pair[1]],
    )
    compiled = {row.path for row in rows if not row.is_eager}
    said = [
        f"{label(group)}: {path} is behind {group.best}, {in_us(group.ms[path])} µs against "
        f"{in_us(group.ms[group.best])}"
        for group, path in behind
        if path in compiled
    ]
    yield formatting.first_of(said, _MOST_LISTED)
    totals = {row.path: _time(row.listing.kernels or ()) or 0.0 for row in rows}
    fastest, best = min(totals, key=totals.__getitem__), sum(g.ms[g.best] for g in groups)
    yield Paragraph(
        f"The best of each adds up to {in_us(best)} µs, against {in_us(totals[fastest])} for "
        f"{fastest}. That is an estimate: it leaves out changes of layout between compilers."
    )


def _reasons(rows: Sequence[RunResult]) -> list[Block]:
    said: dict[str, None] = {}
    for row in rows:
        for apart in row.listing.not_fused:
            pair = [k for k in row.listing.kernels or () if k.number in (apart.first, apart.second)]
            named = " and ".join(f"#{k.number} ({kernel_format.places(k.lines)})" for k in pair)
            said[f"{row.path}, {named}: {apart.reason}"] = None
    heading = Paragraph("Why Inductor did not fuse, in its words:")
    return [heading, formatting.first_of(list(said), _MOST_LISTED)] if said else []


def _script_data(cells: Map, rows: Sequence[RunResult]) -> dict[str, Any]:
    positions = {id(k): index for row in rows for index, k in enumerate(row.listing.kernels or ())}
    with_code = [
        sum(any(k.kind == "generated" and k.files for k in kernels) for kernels in paths.values())
        for paths in cells.values()
    ]
    return {
        "paths": [*map(_path_data, rows)],
        "lines": [
            [[positions[id(kernel)] for kernel in paths.get(row.path, ())] for row in rows]
            for paths in cells.values()
        ],
        "first": with_code.index(max(with_code)) if with_code else None,
    }


def _path_data(row: RunResult) -> dict[str, Any]:
    used = {name for kernel in row.listing.kernels or () for name in kernel.files.values()}
    files = {
        name: Code(text, "").printable for name, text in row.listing.files.items() if name in used
    }
    kernels = [_kernel_data(kernel, row) for kernel in row.listing.kernels or ()]
    return {"name": printable(row.path), "kernels": kernels, "files": files}


def _kernel_data(kernel: Kernel, row: RunResult) -> dict[str, Any]:
    files = [[stage, name] for stage, name in kernel.files.items() if name in row.listing.files]
    facts = code_page.facts(kernel)
    if len(kernel.lines) > 1:
        facts.append(f"lines {kernel_format.places(kernel.lines)}")
    if not files:
        is_copy = kernel.kind == "copy"
        facts.append(kernel.library or ("a copy" if is_copy else "its code was not stored"))
    name = f"#{kernel.number} {kernel.name}"
    return {"name": printable(name), "facts": printable("; ".join(facts)), "files": files}
