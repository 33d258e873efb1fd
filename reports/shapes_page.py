"""The report of `shapes`: a summary of each strategy, then each of its steps."""

from collections.abc import Iterator, Sequence

from crosspath.base.records import Run, ShapesResult, Step
from crosspath.base.stats import MARGIN
from crosspath.reports import figures
from crosspath.reports.document import Block, Heading, Paragraph, Table
from crosspath.reports.figures import MISSING

_SUMMARY = ("path", "strategy", "verdict", "right", "compiles", "total stall", "speed vs static")
_STEPS = ("path", "call", "verdict", "stall", "steady ms", "why it compiled, or what went wrong")


def page(run: Run) -> list[Block]:
    blocks: list[Block] = []
    for title, rows in figures.by_workload(run.results).items():
        blocks += [Heading(title), *workload(rows)]
    if any(row.stall_s and row.compile_overlapped for row in run.results):
        blocks.append(Paragraph(figures.OVERLAPPED))
    return blocks + figures.footer(run, ("torch", "onnxruntime", "jax"))


def workload(rows: Sequence[ShapesResult]) -> list[Block]:
    axes = ", ".join(f"{name} {axes}" for name, axes in rows[0].dynamic_axes.items())
    steps = [cells for row in rows if row.compiles is not None for cells in _steps(row)]
    return [
        Paragraph(f"Axes that change: {axes or 'none'}."),
        Table(_SUMMARY, [_summary(row) for row in rows], "wllrrrr"),
        Table(_STEPS, steps, "lllrrw"),
        figures.remarks(rows, {row.path: _remarks(row) for row in rows}),
    ]


def _summary(row: ShapesResult) -> list[str]:
    if row.compiles is None:
        return [row.path, row.strategy, row.status, *[MISSING] * 4]
    right = f"{sum(step.status == 'ok' for step in row.steps)} of {len(row.steps)}"
    stall = figures.seconds(row.stall_s) if row.stall_s else MISSING
    stall += "*" if row.stall_s and row.compile_overlapped else ""
    price = f"{1 / row.price:.2f}×" if row.price and not row.disturbed else MISSING
    if row.price and not row.disturbed and 1 / MARGIN <= row.price <= MARGIN:
        price = "tie"
    return [row.path, row.strategy, row.status, right, str(row.compiles), stall, price]


def _steps(row: ShapesResult) -> Iterator[list[str]]:
    for index, step in enumerate(row.steps):
        stall = figures.seconds(step.stall_s) if step.stall_s else MISSING
        path = "" if index else row.path
        yield [path, step.label, step.status, stall, figures.latency(step.latency_ms), _why(step)]


def _why(step: Step) -> str:
    compiled = (step.cause or step.guard or "compiled") if step.compiled else None
    return "; ".join(
        filter(None, [compiled, "ran uncompiled" if step.fell_back else None, step.reason])
    )


def _remarks(row: ShapesResult) -> Iterator[str]:
    if row.stage or row.compiles is None:  # otherwise the steps say it
        yield figures.problem(row)
    yield from row.warnings
    yield from row.notes
    if "latency_ms" in row.missing:
        yield f"no steady latency: {row.missing['latency_ms']}"
