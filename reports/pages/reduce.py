"""The report of `reduce`."""

import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from crosspath.base.text import plural, some_of
from crosspath.commands.reduce.records import ReduceResult
from crosspath.records.run import Run
from crosspath.reports import formatting
from crosspath.reports.document import Block, Code, Folded, Table, Verdict
from crosspath.reports.verdict import correctness

_LONGEST_LINE, _MOST_OPS = 160, 12


def page(run: Run) -> list[Block]:
    workload = partial(_workload, folder=run.environment.get("folder"))
    return [*formatting.panels(run, "reduce", workload), formatting.footer(run)]


def _workload(rows: Sequence[ReduceResult], folder: str | None) -> Iterator[Block]:
    faulty = [row for row in rows if row.reduced_input]
    nothing = "No compiled path has a fault to reduce. --stress tries harder."
    nothing = "" if faulty else nothing
    yield Verdict(correctness(rows), all(row.is_correct for row in rows), nothing)
    for row in faulty:
        yield from _fault(row, folder)
    yield formatting.remarks(rows, _remarks)


def _remarks(row: ReduceResult) -> Iterator[str]:
    if row.status != "ok" and not row.reduced_input:
        yield formatting.problem(row)
        if row.blame.location:
            yield formatting.location(row)
    yield from row.warnings


def _fault(row: ReduceResult, folder: str | None) -> list[Block]:
    def or_why(figure: str, text: object) -> list[str]:
        return [figure, str(text or f"none: {row.missing.get(figure, 'it was stopped')}")]

    lines = [["input", row.reduced_input or ""], or_why("culprit", row.blame.culprit)]
    ops = row.reduced.ops or []
    share = f"{len(ops)} of {plural(row.reduced.ops_in_model or 0, 'op')}"
    lines.append(or_why("ops", ops and f"{' '.join(ops[:_MOST_OPS])} ({share})"))
    if found := row.blame.location:
        place = f"{found.file}:{found.line}" if found.file else "no line of the model's"
        lines.append(["location", f"{place}, in {found.module or 'the model itself'}"])
        lines.append(["source", found.source or ""])
        if row.blame.other_lines:
            lines.append(["needs too", some_of(row.blame.other_lines)])
        lines.append(["fault", found.detail])
    else:
        lines.append(or_why("location", None))
    if row.blame.cure:
        lines.append(["cure", f"--compile-option {row.blame.cure}"])
        lines.append(["in code", row.blame.cure_code or ""])
    elif "cure" in row.missing:
        lines.append(or_why("cure", None))
    file = row.script_file and folder and shlex.join(["python", str(Path(folder, row.script_file))])
    lines.append(or_why("script", file or (row.reduced.script and "below")))
    table = Table(["path", row.path], lines, "lw")
    if file or not row.reduced.script:
        return [table]
    shown = (formatting.truncated(line, _LONGEST_LINE) for line in row.reduced.script.split("\n"))
    return [table, Folded("The script:", [Code("\n".join(shown), "python")])]
