"""The table of `run`."""

from collections.abc import Iterator, Sequence

from crosspath.analysis.comparability import is_comparable
from crosspath.base import stats
from crosspath.base.stats import Interval
from crosspath.base.text import assignments, listing, plural
from crosspath.records.checks import RAN
from crosspath.records.kernels import Collective
from crosspath.records.measurements import RunResult
from crosspath.records.path_info import EAGER
from crosspath.records.run import Run
from crosspath.reports import charts, formatting
from crosspath.reports.document import Block, ByFormat, Panel, Paragraph, Table
from crosspath.reports.formatting import MISSING
from crosspath.reports.kernel_format import above_latency, bytes_moved, host_parts
from crosspath.reports.pages import breaks as breaks_page
from crosspath.reports.pages import memory, steps

_HEADER = (
    *("path", "verdict", "error", "latency ms", "vs eager"),
    *("compile", "break-even", "memory", "kernels"),
)
_QUANTIZED = ("path", "weights", "quantizing error", "compiler error", "vs unquantized", "matmuls")
_COLLECTIVES = ("path", "collective", "count", "each", "total ms", "line")
_FIGURE_NAMES = {
    "latency_ms": "latency",
    "peak_memory_bytes": "memory",
    "kernel_count": "kernel count",
    "warm_compile_s": "warm compile time",
    "trials": "trials",
    "steps_compared": "steps",
    "collectives": "list of collectives",
}
_MOST_NAMED = 3


def page(run: Run) -> list[Block]:
    ran = [row for row in run.results if not row.generated_only]
    panels, compile_times, others = list[Block](), list[Block](), list[Block]()
    for title, rows in formatting.by_workload(ran).items():
        verdict, _ = formatting.advice(run, rows)
        own = [ByFormat([charts.latency(rows)]), *tables(rows), *steps.section(rows), verdict]
        own.append(ByFormat(text=[*memory.above_eager(rows), *memory.between_calls(rows)]))
        panels.append(Panel("latency", title, [*own, formatting.remarks(rows, _remarks)], rows[0]))
        compile_times += _compile_times(title, rows)
        others += [Panel("memory", title, [*memory.details(rows)], rows[0]), *_breaks(title, rows)]
    footnote = formatting.overlap_footnote(ran)
    in_html = ByFormat([*compile_times, footnote, *others])
    return [*panels, footnote, in_html, formatting.footer(run)]


def _compile_times(title: str, rows: Sequence[RunResult]) -> Iterator[Panel]:
    compiled = [row for row in rows if row.compiler != EAGER and row.compilation.compile_s != 0]
    if compiled:
        chart = ByFormat([charts.compile_time(compiled)])
        remarks = formatting.remarks(compiled, _no_break_even)
        yield Panel("compile", title, [chart, remarks], rows[0])


def _no_break_even(row: RunResult) -> Iterator[str]:
    if formatting.is_noisy(row):
        yield formatting.NOT_DERIVED
    elif row.compilation.compile_s and not row.speedups.versus_eager:
        yield f"no break-even: {charts.why_missing(row, 'versus_eager')}"
    elif row.compilation.compile_s and not row.speedups.payback_calls:
        yield "no break-even: not faster than eager"


def _breaks(title: str, rows: Sequence[RunResult]) -> Iterator[Panel]:
    if row := next((row for row in rows if row.compilation.breaks is not None), None):
        breaks = plural(len(row.compilation.breaks or ()), "break")
        counts = f"{breaks} and {plural(row.compilation.graphs or 0, 'graph')}"
        blocks = [
            Paragraph(f"{counts}, on {row.path}."),
            breaks_page.sites(row.compilation.breaks or ()),
        ]
        yield Panel("breaks", title, blocks, row, is_fallback=True)


def tables(rows: Sequence[RunResult]) -> list[Block]:
    return [
        Table(_HEADER, [_cells(row) for row in rows], "wlrrrrrrr"),
        *_throughput(rows),
        *_quantized(rows),
        *_collectives(rows),
    ]


def _cells(row: RunResult) -> list[str]:
    verdict = (
        f"{row.status}, {plural(len(row.compilation.breaks), 'break')}"
        if row.compilation.breaks
        else row.status
    )
    if row.status == "ok" and row.findings:
        verdict = f"ok, {plural(len(row.findings), 'finding')}"
    return [
        row.path,
        verdict,
        formatting.error_of(row),
        formatting.latency(row.timing.latency_ms),
        formatting.speed_of(row),
        formatting.compile_time(row),
        _break_even(row),
        formatting.size(row.profile.peak_memory_bytes),
        _kernels(row),
    ]


def _throughput(rows: Sequence[RunResult]) -> list[Block]:
    served = [row for row in rows if row.timing.tokens_per_s and row.status != "wrong"]
    lines = [[row.path, f"{row.timing.tokens_per_s:,.0f}", *_bandwidth(row)] for row in served]
    header = ("path", "tokens/s", "moved", "of bandwidth", "kernel ms", "while in kernels")
    shown = len(header) if any(row.profile.kernel_ms for row in served) else 4
    table = Table(header[:shown], [line[:shown] for line in lines], "lrrrrr"[:shown])
    return [table] if lines else []


def _bandwidth(row: RunResult) -> list[str]:
    moved = bytes_moved(row.listing.kernels) if row.listing.kernels else None
    whole = in_kernels = None
    if moved and row.bottleneck.roofline and row.timing.latency_ms and is_comparable(row):
        least_ms = 1000 * moved / row.bottleneck.roofline.bytes_per_s
        whole = least_ms / row.timing.latency_ms.median
        in_kernels = least_ms / row.profile.kernel_ms if row.profile.kernel_ms else None
    kernel_ms = formatting.significant(row.profile.kernel_ms or None)
    return [
        formatting.size(moved),
        formatting.percent(whole),
        kernel_ms,
        formatting.percent(in_kernels),
    ]


def _kernels(row: RunResult) -> str:
    if row.profile.kernel_count is None:
        return MISSING
    unit = row.profile.kernel_unit or ""
    if row.profile.kernel_count == 1:
        unit = unit.replace("launches", "launch").removesuffix("s")
    return f"{row.profile.kernel_count} {unit}"


def _break_even(row: RunResult) -> str:
    if not is_comparable(row):
        return MISSING
    calls = row.speedups.payback_calls
    if calls is None:
        return "never" if row.compilation.compile_s and row.speedups.versus_eager else MISSING
    if calls >= 999_500:
        return f"{calls / 1e6:.1f}M"
    return f"{calls / 1e3:.0f}k" if calls >= 10_000 else str(calls)


def _remarks(row: RunResult) -> Iterator[str]:
    if row.status != "ok":
        yield formatting.problem(row)
    else:
        for trial in row.findings[:_MOST_NAMED]:
            yield f"on {trial.name}, {trial.status}: {trial.reason}"
    if row.blame.location:
        yield formatting.location(row)
    elif "location" in row.missing:
        if row.blame.culprit:
            yield f"the culprit is {row.blame.culprit}"
        yield row.missing["location"]
    elif (
        row.compiler != EAGER
        and not row.notice("eager-overflows", "replaced", "from-a-file")
        and "wrong" in (row.status, *(t.status for t in row.trials))
    ):
        yield "`crosspath reduce` finds the op and whose fault it is"
    if row.blame.cure:
        yield f"`--compile-option {row.blame.cure}` cures it; in code, `{row.blame.cure_code}`"
    elif "cure" in row.missing:
        yield row.missing["cure"]
    if (ratio := row.speedups.speedup_by_replacing) and row.is_correct:
        speed = (
            "a tie with" if stats.verdict(ratio) == "tie" else f"{ratio.median:.2f}× the speed of"
        )
        yield f"{speed} the same path with its own kernels"
    if parts := host_parts(row):
        yield f"the host binds, with {parts}; `crosspath tune` tries the cures"
    yield from above_latency(row, row.profile.kernel_ms)
    yield from row.warnings
    if row.compilation.graphs is not None and row.compilation.breaks is not None:
        sites = [f"{b.file}:{b.line} ({b.kind})" for b in row.compilation.breaks[:_MOST_NAMED]]
        where = f": {', '.join(sites)}; `crosspath breaks` says more" if sites else ""
        graphs = plural(row.compilation.graphs, "graph")
        yield f"{graphs}, {plural(len(row.compilation.breaks), 'break')}{where}"
    yield from row.notes
    if row.options:
        yield f"compiled with {assignments(row.options)}"
    if row.compilation.warm_compile_s is not None:
        took = formatting.seconds(row.compilation.warm_compile_s)
        yield f"compiles in {took} in a new process, caches warm"
    if row.notice("memory-estimated"):
        yield f"memory is an {row.profile.memory_basis}"
    for key, name in _FIGURE_NAMES.items():
        if row.status in RAN and key in row.missing:
            yield f"no {name}: {row.missing[key]}"


def _quantized(rows: Sequence[RunResult]) -> list[Block]:
    quantized = [row for row in rows if row.quantize and row.status in RAN]
    if not quantized:
        return []
    before = next((row.compilation.weight_bytes for row in rows if not row.quantize), None)
    table = Table(_QUANTIZED, [_quantized_cells(row) for row in quantized], "lrrrrw")
    sentences = [f"Unquantized, the weights take {formatting.size(before)}."]
    slower: dict[str, list[str]] = {}
    for row in quantized:
        ratio, share = _gain(row), row.speedups.low_precision_share
        if ratio and stats.verdict(ratio) == "slower" and share is not None:
            why = "its low-precision kernels lose" if share else "its weights are upcast again"
            slower.setdefault(why, []).append(row.path)
    for why, paths in slower.items():
        sentences.append(f"On {listing(paths)} the model is smaller and slower: {why}.")
    return [table, Paragraph(" ".join(sentences))]


def _gain(row: RunResult) -> Interval | None:
    return row.speedups.speedup_by_quantizing if is_comparable(row) else None


def _quantized_cells(row: RunResult) -> list[str]:
    share = row.speedups.low_precision_share
    matmuls = f"{share:.0%} low-precision" if share else "upcast"
    return [
        row.path,
        formatting.size(row.compilation.weight_bytes),
        formatting.error(row.correctness.quantization_error),
        formatting.error(row.correctness.error),
        formatting.speed(_gain(row)),
        MISSING if share is None else matmuls,
    ]


def _collectives(rows: Sequence[RunResult]) -> list[Block]:
    lines = [line for row in rows for line in _collective_lines(row)]
    return [Table(_COLLECTIVES, lines, "llrrrw")] if lines else []


def _collective_lines(row: RunResult) -> list[list[str]]:
    """A stack of layers repeats its collectives, so those that are alike share a line."""
    alike: dict[tuple[str, int, str | None], list[Collective]] = {}
    for found in row.listing.collectives or ():
        alike.setdefault((found.kind, found.bytes, found.line), []).append(found)
    return [
        [row.path, kind, str(len(group)), formatting.size(size), _total_ms(group), line or MISSING]
        for (kind, size, line), group in alike.items()
    ]


def _total_ms(group: Sequence[Collective]) -> str:
    times = [found.time_ms for found in group if found.time_ms is not None]
    return formatting.significant(sum(times)) if len(times) == len(group) else MISSING
