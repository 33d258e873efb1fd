"""Records as CSV: one line a row, a step of `shapes` or a kernel, with its numbers unrounded."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args, get_origin

import msgspec

from crosspath.base.notices import Notice
from crosspath.base.stats import Interval
from crosspath.base.text import assignments, printable
from crosspath.commands import COMMANDS
from crosspath.commands.portability.records import Answer
from crosspath.commands.watch.records import CompileEvent
from crosspath.records.checks import OutputCheck, Step
from crosspath.records.kernels import Kernel, SourceLine
from crosspath.records.measurements import RunResult
from crosspath.records.row import Result, key_types
from crosspath.records.run import Run
from crosspath.reports.formatting import by_workload

# What only JSON can hold: a field with one of these in its type, and code.
_TOO_DEEP = {
    Answer,
    CompileEvent,
    Kernel,
    Notice,
    OutputCheck,
    RunResult,
    SourceLine,
    Step,
    list[float],
}
_CODE = ("script", "traceback", "files")
# A pair's columns end in _before and _after, and were released under these names.
_PAIRS = {
    "statuses": "status",
    "latencies_ms": "latency_ms",
    "kernel_counts": "kernels",
    "break_counts": "breaks",
    "compile_counts": "compiles",
}


def to_csv(runs: Sequence[Run], marks: Mapping[int, dict[str, str]] | None = None) -> str:
    """`marks` has further columns for a row, by its `id`."""
    advised = {}
    for run in runs:
        workloads = by_workload(run.results)
        for advice in run.verdicts:
            for row in workloads.get(advice.workload, ()):
                advised[id(row)] = {"recommended": row.path == advice.use, "verdict": advice.text}
    return table_to_csv(
        [
            line | advised.get(id(row), {}) | (marks or {}).get(id(row), {})
            for run in runs
            for row in run.results
            for line in _lines(row, run.command)
        ]
    )


def _lines(result: Result, command: str) -> list[dict[str, Any]]:
    row = msgspec.to_builtins(result.flat(), enc_hook=repr)
    key, prefix = COMMANDS[command].csv_lines
    parts = [
        {prefix + name: value for name, value in flatten(values, type(part)).items()}
        for values, part in zip(
            row.pop(key, None) or (), getattr(result, key, None) or (), strict=True
        )
    ]
    own = flatten(row, type(result))
    return [own | part for part in parts or [{}]]


def table_to_csv(rows: Sequence[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    stream = io.StringIO()
    writer = csv.DictWriter(stream, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _inert(value) for column, value in row.items()} for row in rows)
    return stream.getvalue()


def flatten(values: Mapping[str, Any], record: type | None = None) -> dict[str, Any]:
    """The types of the record's fields say which columns each gets."""
    flat: dict[str, Any] = {}
    hints = key_types(record) if record else {}
    for name, value in values.items():
        hint = hints.get(name)
        inside = set(_types_in(hint))
        if inside & _TOO_DEEP or name in _CODE:
            continue
        cells = {name: value}
        if get_origin(hint) is tuple and ... not in inside:
            stem = _PAIRS.get(name, name)
            cells = dict(zip((f"{stem}_before", f"{stem}_after"), value, strict=True))
        for column, cell in cells.items():
            if Interval in inside:
                flat |= {f"{column}_{e}": (cell or {}).get(e) for e in ("median", "low", "high")}
            else:
                flat[column] = _summary(cell)
    return flat


def _types_in(hint: Any) -> Iterator[Any]:
    yield hint
    for argument in get_args(hint):
        yield from _types_in(argument)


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
