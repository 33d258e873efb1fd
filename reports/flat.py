"""Records as CSV: one line a row, a step of `shapes` or a kernel, with its numbers unrounded."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from crosspath.base.records import Result, Run
from crosspath.base.text import assignments, printable
from crosspath.reports.figures import by_workload
from crosspath.reports.pages import PAGES

_INTERVALS = (
    "latency_ms",
    "back_to_back_ms",
    "speedup",
    "speedup_over_default",
    "search_ms",
    "drift",
    "slowdown",
    "latency_ms_before",
    "latency_ms_after",
)
_BEFORE_AND_AFTER = {
    "statuses": "status",
    "latencies_ms": "latency_ms",
    "kernel_counts": "kernels",
    "break_counts": "breaks",
    "compile_counts": "compiles",
}
_TOO_DEEP = (
    "notices",
    "outputs",
    "script",
    "samples_ms",
    "calibration_ms",
    "traceback",
    "steps",
    "kernels",
    "files",
    "source_lines",
    "rows",
    "timeline",
    "answers",
)


def to_csv(runs: Sequence[Run], marks: Mapping[int, dict[str, str]] | None = None) -> str:
    """`marks` has further columns for a row, by its `id`."""
    advised = {
        id(row): {"recommended": row.path == advice.use, "verdict": advice.text}
        for run in runs
        for workloads in [by_workload(run.results)]
        for advice in run.verdicts
        for row in workloads.get(advice.workload, ())
    }
    return table_to_csv(
        [
            line | advised.get(id(row), {}) | (marks or {}).get(id(row), {})
            for run in runs
            for row in run.results
            for line in _lines(row, run.command)
        ]
    )


def _lines(result: Result, command: str) -> list[dict[str, Any]]:
    row = msgspec.to_builtins(result, enc_hook=repr)
    key, prefix = PAGES[command].csv_lines
    parts = [{prefix + k: v for k, v in flatten(part).items()} for part in row.get(key) or ()]
    for name, pair in _BEFORE_AND_AFTER.items() if command == "diff" else ():
        before, after = row.pop(name)
        row |= {f"{pair}_before": before, f"{pair}_after": after}
    own = flatten({name: value for name, value in row.items() if name != key})
    return [own | part for part in parts or [{}]]


def table_to_csv(rows: Sequence[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    stream = io.StringIO()
    writer = csv.DictWriter(stream, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _inert(value) for column, value in row.items()} for row in rows)
    return stream.getvalue()


def flatten(row: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in row.items():
        if key in _INTERVALS:
            flat |= {f"{key}_{end}": (value or {}).get(end) for end in ("median", "low", "high")}
        elif key not in _TOO_DEEP:
            flat[key] = _summary(value)
    return flat


def _summary(value: Any) -> Any:
    if isinstance(value, dict):
        if {"name", "status"} <= value.keys():
            return "{name}: {status}".format(**value)
        return "{file}:{line} {kind}".format(**value) if "fix" in value else assignments(value)
    return "; ".join(str(_summary(item)) for item in value) if isinstance(value, list) else value


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
