"""The report of `reduce`."""

import shlex
from pathlib import Path

from crosspath.base.records import ReduceResult, Run
from crosspath.base.text import plural
from crosspath.reports import figures
from crosspath.reports.document import Block, Code, Folded, Heading, Paragraph, Table
from crosspath.reports.verdict import correctness

_LONGEST_LINE = 160


def page(run: Run) -> list[Block]:
    blocks: list[Block] = []
    for title, rows in figures.by_workload(run.results).items():
        blocks += [Heading(title), Paragraph(correctness(rows))]
        for row in (row for row in rows if row.reduced_input):
            blocks += _fault(row, run.environment.get("folder"))
        if not any(row.reduced_input for row in rows):
            blocks.append(
                Paragraph("No compiled path has a fault to reduce. --stress tries harder.")
            )
        others = {
            r.path: [figures.problem(r)] * (r.status != "ok" and not r.reduced_input) for r in rows
        }
        blocks.append(figures.remarks(rows, {r.path: others[r.path] + r.warnings for r in rows}))
    return blocks + figures.footer(run, ("torch", "onnxruntime", "jax"))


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
    shown = (
        line[: _LONGEST_LINE - 1] + "…" if len(line) > _LONGEST_LINE else line
        for line in (row.script or "").split("\n")
    )
    script = (
        [Folded("The script:", [Code("\n".join(shown), "python")])]
        if row.script and not file
        else []
    )
    return [Table(["path", row.path], lines, "lw"), *script]
