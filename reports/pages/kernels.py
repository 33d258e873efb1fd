"""The list of `kernels`."""

from collections.abc import Iterator, Sequence

from crosspath.base.text import assignments, plural
from crosspath.records.kernels import Kernel
from crosspath.records.measurements import RunResult
from crosspath.records.run import Run
from crosspath.reports import charts, formatting, kernel_format
from crosspath.reports.document import (
    Block,
    ByFormat,
    Folded,
    Heading,
    Panel,
    Paragraph,
    Table,
    Verdict,
)
from crosspath.reports.formatting import MISSING
from crosspath.reports.pages.code import first_kernel

_HEADER = ("#", "kernel", "by", "ops", "lines", "moved", "FLOPs", "µs", "of limit")
_RESOURCES = ("#", "Triton kernel", "blocks", "warps", "registers", "spills", "shared", "occupancy")
_LANGUAGES = {"triton": "Triton", "cpp": "C++", "hlo": "XLA"}
_LIMITS = {"compute": "FLOP", "memory": "mem", "launches": "launch", "overhead": "call"}
_NAME_WIDTH, _LINES_WIDTH = 20, 16
_READ_AT_A_GLANCE, _MOST_SUMMED = 40, 8


def page(run: Run) -> list[Block]:
    blocks: list[Block] = []
    for title, rows in formatting.by_workload(run.results).items():
        if not rows[0].generated_only:
            blocks.append(ByFormat([Panel("roofline", title, _roofline(rows), rows[0])]))
        blocks.append(Panel("fusion", title, [*_workload(rows)], rows[0]))
    if any(row.kernels for row in run.results):
        blocks.append(ByFormat(text=[Paragraph(_what_next(run))]))
    return [*blocks, formatting.footer(run)]


def _workload(rows: Sequence[RunResult]) -> Iterator[Block]:
    if rows[0].generated_only:
        count = sum(len(row.listing.kernels or ()) for row in rows)
        is_good = all(row.status == "ok" for row in rows)
        said = f"{plural(count, 'kernel')} generated, none run."
        yield Verdict(said, is_good, warnings=formatting.remarks(rows).items)
    for row in rows:
        if row.listing.kernels is not None:
            own = _listing(row, row.listing.kernels)
            if row.generated_only:
                own += first_kernel(row)
            yield ByFormat([Folded(f"Every kernel of {row.path}", own)], [Heading(row.path), *own])
    yield formatting.remarks(rows, kernel_format.remarks)
    yield ByFormat(text=[Paragraph(kernel_format.roofline(rows))])


def _roofline(rows: Sequence[RunResult]) -> list[Block]:
    def bound(row: RunResult) -> list[str]:
        if formatting.is_noisy(row):
            return [formatting.NOT_DERIVED]
        why = charts.why_missing(row, "kernels" if row.listing.kernels is None else "bound_by")
        return [kernel_format.bound(row) or f"what bounds it is missing: {why}"]

    chart = charts.roofline([row for row in rows if not row.disturbed])
    return [
        ByFormat([chart]),
        Paragraph(kernel_format.roofline(rows)),
        formatting.remarks(rows, bound),
    ]


def _listing(row: RunResult, kernels: Sequence[Kernel]) -> list[Block]:
    shown = len(_HEADER) - (2 if row.generated_only else 0)
    cells = [_cells(kernel, row)[:shown] for kernel in kernels]
    blocks: list[Block] = [Table(_HEADER[:shown], cells, "rllwsrrrr"[:shown])]
    if triton := {kernel.name: kernel for kernel in reversed(kernels) if kernel.resources}:
        firsts = sorted(triton.values(), key=lambda kernel: kernel.number)
        blocks.append(Table(_RESOURCES, [*map(_resources, firsts)], "rlwrrrrr"))
    moved, bound = kernel_format.bytes_moved(kernels), kernel_format.bound(row)
    total = plural(len(kernels), "kernel")
    total += "." if moved is None else f", moving {formatting.size(moved)}."
    total += f" It is {bound}." if bound else ""
    return [*blocks, *_where_time_goes(kernels), Paragraph(total)]


def _cells(kernel: Kernel, row: RunResult) -> list[str]:
    ops = (
        f"(part of {kernel.part_of})"
        if kernel.part_of
        else kernel_format.computes(kernel) or MISSING
    )
    share = MISSING
    if kernel.share_of_limit and kernel.limit and not row.disturbed:
        share = (
            f"{kernel.share_of_limit:.0%} {_LIMITS[kernel_format.limit_name(row, kernel.limit)]}"
        )
    return [
        str(kernel.number),
        formatting.truncated(kernel_format.short_name(kernel.name), _NAME_WIDTH),
        _maker(kernel),
        ops + (" (backward)" if kernel.backward else ""),
        _first_lines(kernel.lines),
        formatting.size(kernel.bytes_moved),
        kernel_format.flops(kernel.flops),
        kernel_format.microseconds(kernel.time_ms),
        share,
    ]


def _maker(kernel: Kernel) -> str:
    maker = kernel.library or _LANGUAGES.get(kernel.language or "", "?")
    brief = maker.replace("ONNX Runtime", "ORT").replace(" or ", "/")
    return "copy" if kernel.kind == "copy" else brief


def _where_time_goes(kernels: Sequence[Kernel]) -> list[Block]:
    """A whole model's list is too long to read, and repeats itself layer by layer."""
    total = sum(kernel.time_ms or 0 for kernel in kernels)
    if len(kernels) <= _READ_AT_A_GLANCE or not total:
        return []
    alike: dict[tuple[str, str, str], list[Kernel]] = {}
    for kernel in kernels:
        key = _maker(kernel), kernel_format.computes(kernel) or MISSING, _first_lines(kernel.lines)
        alike.setdefault(key, []).append(kernel)
    spent = {key: sum(k.time_ms or 0 for k in group) for key, group in alike.items()}
    lines = [
        [
            str(max(alike[key], key=lambda kernel: kernel.time_ms or 0).number),
            *key,
            str(len(alike[key])),
            kernel_format.microseconds(spent[key]),
            f"{spent[key] / total:.0%}",
        ]
        for key in sorted(spent, key=spent.__getitem__, reverse=True)[:_MOST_SUMMED]
    ]
    header = ("slowest #", "by", "ops", "lines", "kernels", "µs", "of time")
    return [Paragraph("Where most of the time goes:"), Table(header, lines, "rlwsrrr")]


def _first_lines(lines: list[str]) -> str:
    shown = max(len(lines), 1)
    while shown > 1 and len(kernel_format.places(lines[:shown])) > _LINES_WIDTH:
        shown -= 1
    more = f" +{len(lines) - shown}" if lines[shown:] else ""
    return (kernel_format.places(lines[:shown]) or MISSING) + more


def _resources(kernel: Kernel) -> list[str]:
    used = kernel.resources
    assert used
    return [
        str(kernel.number),
        kernel_format.short_name(kernel.name),
        assignments(used.block_sizes),
        str(used.warps),
        str(used.registers),
        formatting.size(used.spill_bytes),
        formatting.size(used.shared_bytes),
        formatting.percent(used.occupancy),
    ]


def _what_next(run: Run) -> str:
    show = "--show takes a kernel's number, its name or FILE:LINE"
    if any(row.device != "cpu" for row in run.results):
        return f"{show}; --stage goes down to assembly."
    return (
        f"{show}. These are CPU kernels: --target sm_90 gives the Triton that Inductor makes for a "
        "GPU, and needs none."
    )
