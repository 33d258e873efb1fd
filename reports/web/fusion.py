"""The fusion map, with what the page's script needs to show a line's kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from crosspath.base.kernel_records import Kernel
from crosspath.base.records import RunResult
from crosspath.base.text import printable
from crosspath.reports import code_page, fusion_page
from crosspath.reports import kernel_words as words
from crosspath.reports.document import Code


@dataclass(frozen=True)
class MapLine:
    label: str
    source: str
    cells: Sequence[str]


@dataclass(frozen=True)
class FusionMap:
    header: Sequence[str]
    lines: Sequence[MapLine]
    legend: str
    # Kernels and code go in as data, and only those of the chosen line become elements.
    data: dict[str, Any]


def fusion_map(rows: Sequence[RunResult], side: str) -> FusionMap:
    held = fusion_page.fusion_map(rows, side)
    table = fusion_page.map_table(held, rows, side)
    sources = {place: line.text for row in rows for place, line in row.source_lines.items()}
    lines = [
        MapLine(label, sources.get(place, ""), cells)
        for place, (label, *cells) in zip(held, table.rows, strict=True)
    ]
    positions = {id(k): index for row in rows for index, k in enumerate(row.kernels or ())}
    with_code = [
        sum(any(k.kind == "generated" and k.files for k in kernels) for kernels in paths.values())
        for paths in held.values()
    ]
    data = {
        "paths": [_path(row) for row in rows],
        "lines": [
            [[positions[id(kernel)] for kernel in paths.get(row.path, ())] for row in rows]
            for paths in held.values()
        ],
        "first": with_code.index(max(with_code)) if with_code else None,
    }
    return FusionMap(table.header, lines, fusion_page.legend(side), data)


def _path(row: RunResult) -> dict[str, Any]:
    used = {name for kernel in row.kernels or () for name in kernel.files.values()}
    return {
        "name": printable(row.path),
        "kernels": [_kernel(kernel, row) for kernel in row.kernels or ()],
        "files": {
            name: Code(text, "").printable for name, text in row.files.items() if name in used
        },
    }


def _kernel(kernel: Kernel, row: RunResult) -> dict[str, Any]:
    files = [[stage, name] for stage, name in kernel.files.items() if name in row.files]
    facts = code_page.facts(kernel)
    facts += [f"lines {words.places(kernel.lines)}"] if kernel.lines[1:] else []
    maker = kernel.library or ("a copy" if kernel.kind == "copy" else "its code was not stored")
    return {
        "name": printable(f"#{kernel.number} {kernel.name}"),
        "facts": printable("; ".join([*facts, *([] if files else [maker])])),
        "files": files,
    }
