"""The report of `reduce`."""

import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from crosspath.base.text import plural
from crosspath.commands.reduce.records import ReduceResult
from crosspath.records.run import Run
from crosspath.reports import formatting
from crosspath.reports.document import Block, Code, Folded, Table, Verdict
from crosspath.reports.verdict import correctness

_LONGEST_LINE = 160


def page(run: Run) -> list[Block]:
    workload = partial(_workload, folder=run.environment.get("folder"))
    return [*formatting.panels(run, "reduce", workload), formatting.footer(run)]


def _workload(rows: Sequence[ReduceResult], folder: str | None) -> Iterator[Block]:
    faulty = [row for row in rows if row.reduced_input]
    nothing = "" if faulty else "No compiled path has a fault to reduce. --stress tries harder."
    yield Verdict(correctness(rows), all(row.is_correct for row in rows), nothing)
    for row in faulty:
        yield from _fault(row, folder)
    yield formatting.remarks(rows, _remarks)


def _remarks(row: ReduceResult) -> Iterator[str]:
    if row.status != "ok" and not row.reduced_input:
        yield formatting.problem(row)
    yield from row.warnings


def _fault(row: ReduceResult, folder: str | None) -> list[Block]:
    def or_why(figure: str, text: object) -> list[str]:
        return [figure, str(text or f"none: {row.missing.get(figure, 'it was stopped')}")]

    found = row.location
    place = found and (f"{found.file}:{found.line}" if found.file else "no line of the model's")
    ops = (
        row.ops
        and f"{' '.join(row.ops[:12])} ({len(row.ops)} of {plural(row.ops_in_model or 0, 'op')})"
    )
    file = row.script_file and folder and shlex.join(["python", str(Path(folder, row.script_file))])
    lines = [
        ["input", row.reduced_input or ""],
        or_why("culprit", row.culprit),
        or_why("ops", ops),
        or_why("location", found and f"{place}, in {found.module or 'the model itself'}"),
        *([["source", found.source or ""], ["fault", found.detail]] if found else []),
        or_why("script", file or (row.script and "below")),
    ]
    table = Table(["path", row.path], lines, "lw")
    if file or not row.script:
        return [table]
    shown = (formatting.truncated(line, _LONGEST_LINE) for line in row.script.split("\n"))
    return [table, Folded("The script:", [Code("\n".join(shown), "python")])]
