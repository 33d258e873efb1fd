"""The part of a page on consecutive steps."""

from collections.abc import Sequence
from dataclasses import replace

from crosspath.records.measurements import RunResult
from crosspath.reports import charts, formatting
from crosspath.reports.document import Block, ByFormat, Table
from crosspath.reports.formatting import MISSING

_HEADER = ("path", "steps", "first bad step", "drift from eager", "control's drift")
_CONTROL = "control"


def section(rows: Sequence[RunResult]) -> list[Block]:
    """Only with --steps. The verdict says how many the default covered."""
    measured = [row for row in rows if row.consecutive.drift_by_step]
    if not measured:
        return []
    lines = [_cells(row) for row in rows if row.consecutive.steps_compared]
    return [Table(_HEADER, lines, "lrrrr"), ByFormat([_plot(measured)])]


def _cells(row: RunResult) -> list[str]:
    steps = row.consecutive
    counts = [str(steps.steps_compared), str(steps.first_bad_step or MISSING)]
    return [row.path, *counts, *map(formatting.error, (steps.drift, steps.control_drift))]


def _plot(rows: Sequence[RunResult]) -> charts.Chart | None:
    longest = max((row.consecutive.drift_by_step for row in rows), key=len)
    curves = {row.path: [point[:2] for point in row.consecutive.drift_by_step] for row in rows}
    curves[_CONTROL] = [(step, control) for step, _, control in longest]
    if not (drifts := [drift for curve in curves.values() for _, drift in curve if drift]):
        return None
    up, end = charts.LogScale(drifts), longest[-1][0]
    bad_steps = {row.path: row.consecutive.first_bad_step for row in rows}
    series = []
    for name, curve in curves.items():
        points = [
            charts.Point(step / end, up(drift), f"{name}, step {step}: {formatting.error(drift)}")
            for step, drift in curve
            if drift
        ]
        bad = bad_steps.get(name)
        if ringed := bad and next((p for p in points if p.x >= bad / end), None):
            points[points.index(ringed)] = replace(ringed, is_ringed=True)
        if points:
            series.append(charts.Series(name, points, is_joined=True))
    caption = (
        "How far each run moves from eager's, left to itself. The control is eager, with each "
        "weight off by one rounding. A ring marks the first bad step."
    )
    across = charts.linear_ticks(end, "{:g}".format)
    return charts.Chart(caption, "step", "drift", across, up.ticks(formatting.error), series)
