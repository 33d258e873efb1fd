"""The table of `run`."""

from collections.abc import Iterator, Sequence

from crosspath.analysis.comparability import is_comparable
from crosspath.base.text import assignments, plural
from crosspath.records.checks import RAN
from crosspath.records.measurements import RunResult
from crosspath.records.run import Run
from crosspath.reports import plots
from crosspath.reports.document import Block, ByFormat, Panel, Paragraph, Table
from crosspath.reports.formatting import (
    BASELINE,
    MISSING,
    NOT_DERIVED,
    advice,
    by_workload,
    compile_time,
    error_of,
    footer,
    is_noisy,
    latency,
    overlap_footnote,
    percent,
    problem,
    remarks,
    seconds,
    significant,
    size,
    speed_of,
)
from crosspath.reports.kernel_format import above_latency, bytes_moved
from crosspath.reports.pages import breaks as breaks_page
from crosspath.reports.pages import collectives, quantized

_HEADER = (
    "path",
    "verdict",
    "error",
    "latency ms",
    "vs eager",
    "compile",
    "break-even",
    "memory",
    "kernels",
)
_FIGURE_NAMES = {
    "latency_ms": "latency",
    "peak_memory_bytes": "memory",
    "kernel_count": "kernel count",
    "warm_compile_s": "warm compile time",
    "trials": "trials",
}
_MOST_NAMED = 3


def page(run: Run) -> list[Block]:
    ran = [row for row in run.results if not row.generated_only]
    panels, compile_times, breaks = list[Block](), list[Block](), list[Block]()
    for title, rows in by_workload(ran).items():
        verdict, _ = advice(run, rows)
        own = [ByFormat([plots.latency(rows)]), *tables(rows), verdict]
        panels.append(Panel("latency", title, [*own, remarks(rows, _remarks)], rows[0]))
        compile_times += _compile_times(title, rows)
        breaks += _breaks(title, rows)
    footnote = overlap_footnote(ran)
    return [*panels, footnote, ByFormat([*compile_times, footnote, *breaks]), footer(run)]


def _compile_times(title: str, rows: Sequence[RunResult]) -> Iterator[Panel]:
    compiled = [row for row in rows if row.compiler != BASELINE and row.compile_s != 0]
    if compiled:
        chart = ByFormat([plots.compile_time(compiled)])
        yield Panel("compile", title, [chart, remarks(compiled, _no_break_even)], rows[0])


def _no_break_even(row: RunResult) -> Iterator[str]:
    if is_noisy(row):
        yield NOT_DERIVED
    elif row.compile_s and not row.payback_calls:
        why = (
            "not faster than eager" if row.versus_eager else plots.why_missing(row, "versus_eager")
        )
        yield f"no break-even: {why}"


def _breaks(title: str, rows: Sequence[RunResult]) -> Iterator[Panel]:
    if row := next((row for row in rows if row.breaks is not None), None):
        counts = f"{plural(len(row.breaks or ()), 'break')} and {plural(row.graphs or 0, 'graph')}"
        blocks = [Paragraph(f"{counts}, on {row.path}."), breaks_page.sites(row.breaks or ())]
        yield Panel("breaks", title, blocks, row, is_fallback=True)


def tables(rows: Sequence[RunResult]) -> list[Block]:
    return [
        Table(_HEADER, [_cells(row) for row in rows], "wlrrrrrrr"),
        *_throughput(rows),
        *quantized.beside_unquantised(rows),
        *collectives.exchanges(rows),
    ]


def _cells(row: RunResult) -> list[str]:
    verdict = f"{row.status}, {plural(len(row.breaks), 'break')}" if row.breaks else row.status
    if row.status == "ok" and row.findings:
        verdict = f"ok, {plural(len(row.findings), 'finding')}"
    return [
        row.path,
        verdict,
        error_of(row),
        latency(row.latency_ms),
        speed_of(row),
        compile_time(row),
        _break_even(row),
        size(row.peak_memory_bytes),
        _kernels(row),
    ]


def _throughput(rows: Sequence[RunResult]) -> list[Block]:
    served = [row for row in rows if row.tokens_per_s and row.status != "wrong"]
    lines = [[row.path, f"{row.tokens_per_s:,.0f}", *_bandwidth(row)] for row in served]
    header = ("path", "tokens/s", "moved", "of bandwidth", "kernel ms", "while in kernels")
    shown = len(header) if any(row.kernel_ms for row in served) else 4
    table = Table(header[:shown], [line[:shown] for line in lines], "lrrrrr"[:shown])
    return [table] if lines else []


def _bandwidth(row: RunResult) -> list[str]:
    moved = bytes_moved(row.kernels) if row.kernels else None
    whole = in_kernels = None
    if moved and row.roofline and row.latency_ms and is_comparable(row):
        least_ms = 1000 * moved / row.roofline.bytes_per_s
        whole = least_ms / row.latency_ms.median
        in_kernels = least_ms / row.kernel_ms if row.kernel_ms else None
    kernel_ms = significant(row.kernel_ms or None)
    return [size(moved), percent(whole), kernel_ms, percent(in_kernels)]


def _kernels(row: RunResult) -> str:
    if row.kernel_count is None:
        return MISSING
    unit = row.kernel_unit or ""
    if row.kernel_count == 1:
        unit = unit.replace("launches", "launch").removesuffix("s")
    return f"{row.kernel_count} {unit}"


def _break_even(row: RunResult) -> str:
    if not is_comparable(row):
        return MISSING
    calls = row.payback_calls
    if calls is None:
        return "never" if row.compile_s and row.versus_eager else MISSING
    if calls >= 999_500:
        return f"{calls / 1e6:.1f}M"
    return f"{calls / 1e3:.0f}k" if calls >= 10_000 else str(calls)


def _remarks(row: RunResult) -> Iterator[str]:
    if row.status != "ok":
        yield problem(row)
    else:
        for trial in row.findings[:_MOST_NAMED]:
            yield f"on {trial.name}, {trial.status}: {trial.reason}"
    if found := row.location:
        line = f", at {found.file}:{found.line} ({found.source})" if found.file else ""
        whose = f"; the culprit is {row.culprit}" if row.culprit else ""
        module = found.module or "the model itself"
        yield f"first goes wrong in {module}{line}: {found.detail}{whose}"
    elif "location" in row.missing:
        yield row.missing["location"]
    elif (
        row.compiler != BASELINE
        and not row.notice("eager-overflows")
        and "wrong" in (row.status, *(t.status for t in row.trials))
    ):
        yield "`crosspath reduce` finds the op and whose fault it is"
    yield from above_latency(row, row.kernel_ms)
    yield from row.warnings
    if row.graphs is not None and row.breaks is not None:
        sites = [f"{b.file}:{b.line} ({b.kind})" for b in row.breaks[:_MOST_NAMED]]
        where = f": {', '.join(sites)}; `crosspath breaks` says more" if sites else ""
        yield f"{plural(row.graphs, 'graph')}, {plural(len(row.breaks), 'break')}{where}"
    yield from row.notes
    if row.options:
        yield f"compiled with {assignments(row.options)}"
    if row.warm_compile_s is not None:
        yield f"compiles in {seconds(row.warm_compile_s)} in a new process, caches warm"
    if row.notice("memory-estimated"):
        yield f"memory is an {row.memory_basis}"
    for key, name in _FIGURE_NAMES.items():
        if row.status in RAN and key in row.missing:
            yield f"no {name}: {row.missing[key]}"
