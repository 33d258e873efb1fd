"""The report of `shapes`: a summary of each strategy, then each of its steps."""

from collections.abc import Iterator, Sequence

from crosspath.base.stats import MARGIN
from crosspath.base.text import listing
from crosspath.commands.shapes.records import ShapesResult
from crosspath.records.checks import Step
from crosspath.records.run import Run
from crosspath.reports import charts, formatting, notices
from crosspath.reports.document import Block, ByFormat, Paragraph, Table, Verdict
from crosspath.reports.formatting import MISSING

_SUMMARY = (
    *("path", "strategy", "verdict", "right", "refused"),
    *("compiles", "total stall", "speed vs static"),
)
_STEPS = ("path", "call", "verdict", "stall", "steady ms", "why it compiled, or what went wrong")
_DITTO = "as above"


def page(run: Run) -> list[Block]:
    panels = formatting.panels(run, "shapes", _workload)
    return [*panels, formatting.overlap_footnote(run.results), formatting.footer(run)]


def _workload(rows: Sequence[ShapesResult]) -> list[Block]:
    steps = [cells for row in rows if row.sweep.compiles is not None for cells in _steps(row)]
    return [
        _verdict(rows),
        Paragraph(f"Dynamic dimensions: {notices.axes_in_words(rows[0].dynamic_axes) or 'none'}."),
        Table(_SUMMARY, [*map(_summary, rows)], "wllrrrrr"),
        ByFormat([charts.sweep(rows) or Paragraph("Latency is missing: none was timed.")]),
        Table(_STEPS, steps, "lllrrw"),
        formatting.remarks(rows, _remarks),
    ]


def _verdict(rows: Sequence[ShapesResult]) -> Verdict:
    paths_by_outcome: dict[str, list[str]] = {}
    for row in sorted(rows, key=lambda row: row.status != "ok"):
        outcome = formatting.on_calls(row.sweep.steps)
        if row.status == "ok":
            outcome = "is right on every call"
        elif row.sweep.compiles is None:
            outcome = f"has no result ({row.status.replace('_', ' ')})"
        paths_by_outcome.setdefault(outcome, []).append(row.path)
    said = [
        f"each of {listing(paths)} {outcome}" if len(paths) > 1 else f"{paths[0]} {outcome}"
        for outcome, paths in paths_by_outcome.items()
    ]
    all_right = all(row.status == "ok" for row in rows)
    warnings = formatting.remarks(rows).items
    return Verdict(f"As shapes change, {'; '.join(said)}.", all_right, warnings=warnings)


def _summary(row: ShapesResult) -> list[str]:
    key = [row.path, row.strategy, row.status]
    if row.sweep.compiles is None:
        return key + [MISSING] * (len(_SUMMARY) - len(key))
    refused = sum(step.status == "unsupported" for step in row.sweep.steps)
    passed = sum(step.status == "ok" for step in row.sweep.steps)
    right = f"{passed} of {len(row.sweep.steps) - refused}"
    price = MISSING
    if row.price and not row.disturbed:
        price = "tie" if 1 / MARGIN <= row.price <= MARGIN else f"{1 / row.price:.2f}×"
    return [*key, right, str(refused), str(row.sweep.compiles), formatting.compile_time(row), price]


def _steps(row: ShapesResult) -> Iterator[list[str]]:
    path, above = row.path, ""
    for step in row.sweep.steps:
        stall = formatting.seconds(step.stall_s) if step.stall_s else MISSING
        why = _DITTO if above and _why(step) == above else _why(step)
        yield [path, step.label, step.status, stall, formatting.latency(step.latency_ms), why]
        path, above = "", _why(step)


def _why(step: Step) -> str:
    compiled = (step.cause or step.guard or "compiled") if step.compiled else None
    return "; ".join(
        filter(None, [compiled, "ran uncompiled" if step.fell_back else None, step.reason])
    )


def _remarks(row: ShapesResult) -> Iterator[str]:
    if row.stage or row.sweep.compiles is None:  # otherwise the steps say it
        yield formatting.problem(row)
    yield from row.warnings
    yield from row.notes
    if "latency_ms" in row.missing:
        yield f"no steady latency: {row.missing['latency_ms']}"
