"""The table of `run`."""

from collections.abc import Iterator, Sequence

from crosspath.base.records import RAN, Run, RunResult
from crosspath.base.text import assignments, plural
from crosspath.reports import collectives_page, figures, quantised_page
from crosspath.reports.document import Block, Bullets, Heading, Paragraph, Table
from crosspath.reports.figures import MISSING
from crosspath.reports.kernel_words import above_latency, bytes_moved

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
    blocks: list[Block] = []
    advice = {each.workload: each.text for each in run.verdicts}
    for title, rows in figures.by_workload(run.results).items():
        blocks += [Heading(title), *tables(rows), Paragraph(advice.get(title, "")), remarks(rows)]
    if figures.any_compile_overlapped(run.results):
        blocks.append(Paragraph(figures.OVERLAPPED))
    return blocks + figures.footer(run, ("torch", "onnxruntime", "jax"))


def tables(rows: Sequence[RunResult]) -> list[Block]:
    return [
        Table(_HEADER, [_cells(row) for row in rows], "wlrrrrrrr"),
        *_throughput(rows),
        *quantised_page.beside_unquantised(rows),
        *collectives_page.exchanges(rows),
    ]


def remarks(rows: Sequence[RunResult]) -> Bullets:
    return figures.remarks(rows, {row.path: _remarks(row) for row in rows})


def _cells(row: RunResult) -> list[str]:
    verdict = f"{row.status}, {plural(len(row.breaks), 'break')}" if row.breaks else row.status
    if row.status == "ok" and row.findings:
        verdict = f"ok, {plural(len(row.findings), 'finding')}"
    overlapped = "*" if row.compile_overlapped else ""
    return [
        row.path,
        verdict,
        figures.error_of(row),
        figures.latency(row.latency_ms),
        figures.speed_of(row),
        figures.seconds(row.compile_s) + overlapped if row.compile_s else MISSING,
        _break_even(row),
        figures.size(row.peak_memory_bytes),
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
    least_ms = moved and row.roofline and 1000 * moved / row.roofline.bytes_per_s
    times = (row.latency_ms and row.latency_ms.median, row.kernel_ms)
    whole, busy = (f"{least_ms / ms:.0%}" if least_ms and ms else MISSING for ms in times)
    return [
        figures.size(moved),
        whole,
        figures.significant(row.kernel_ms) if row.kernel_ms else MISSING,
        busy,
    ]


def _kernels(row: RunResult) -> str:
    if row.kernel_count is None:
        return MISSING
    unit = row.kernel_unit or ""
    if row.kernel_count == 1:
        unit = unit.replace("launches", "launch").removesuffix("s")
    return f"{row.kernel_count} {unit}"


def _break_even(row: RunResult) -> str:
    if not figures.is_comparable(row):
        return MISSING
    calls = row.payback_calls
    if calls is None:
        return "never" if row.compile_s and row.versus_eager else MISSING
    if calls >= 999_500:
        return f"{calls / 1e6:.1f}M"
    return f"{calls / 1e3:.0f}k" if calls >= 10_000 else str(calls)


def _remarks(row: RunResult) -> Iterator[str]:
    if row.status != "ok":
        yield figures.problem(row)
    for trial in row.findings[:_MOST_NAMED] if row.status == "ok" else ():
        yield f"on {trial.name}, {trial.status}: {trial.reason}"
    if found := row.location:
        line = f", at {found.file}:{found.line} ({found.source})" if found.file else ""
        whose = f"; the culprit is {row.culprit}" if row.culprit else ""
        module = found.module or "the model itself"
        yield f"first goes wrong in {module}{line}: {found.detail}{whose}"
    elif "location" in row.missing:
        yield row.missing["location"]
    elif (
        row.compiler != "eager"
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
        yield f"compiles in {figures.seconds(row.warm_compile_s)} in a new process, caches warm"
    if row.notice("memory-estimated"):
        yield f"memory is an {row.memory_basis}"
    for key, name in _FIGURE_NAMES.items():
        if row.status in RAN and key in row.missing:
            yield f"no {name}: {row.missing[key]}"
