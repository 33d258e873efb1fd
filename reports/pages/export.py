"""The page of `export`: what was written, and how to use it."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from crosspath.base.text import listing, plural
from crosspath.commands.export.records import ExportResult
from crosspath.commands.tune.records import TuneResult
from crosspath.records.run import Run
from crosspath.reports import formatting, notices
from crosspath.reports.document import Block, Code, Paragraph, Table, Verdict
from crosspath.reports.formatting import MISSING

_HEADER = ("path", "verdict", "error", "latency ms", "back to back ms", "calls right", "refused")


def page(run: Run) -> list[Block]:
    return [*formatting.panels(run, "export", _workload), formatting.footer(run)]


def _workload(rows: Sequence[ExportResult]) -> Iterator[Block]:
    folders = [row.folder for row in rows if row.folder]
    said = [f"{row.path} to {row.folder}" for row in rows if row.folder]
    verdict = f"Exported {listing(said)}." if said else "Nothing was exported."
    left = [row.path for row in rows if not row.folder]
    rest = f"Not exported: {listing(left)}." if said and left else ""
    yield Verdict(verdict, not left, rest, formatting.remarks(rows).items)
    yield formatting.without_empty_columns(
        Table(_HEADER, [*map(_cells, rows)], "wlrrrrr"), always=4
    )
    yield from checks(folders)
    yield formatting.remarks(rows, _remarks)


def checks(folders: Sequence[str]) -> Iterator[Block]:
    commands = [shlex.join(["python", str(PurePath(folder, "check.py"))]) for folder in folders]
    if commands:
        yield Paragraph(f"{'These' if len(commands) > 1 else 'This'} passed in a fresh process:")
        yield Code("\n".join(commands), "sh")


def contents(files: Sequence[str], axes: Mapping[str, Sequence[int]]) -> Iterator[str]:
    yield f"wrote {listing(files)}"
    if "generate.py" in files:
        yield "`python generate.py PROMPT` writes a text, and needs only `tokenizers` besides"
    if "example.pkl" in files:
        yield "its loader needs the model's code"
    else:
        yield (
            f"dynamic dimensions: {notices.axes_in_words(axes)}" if axes else "every shape is fixed"
        )


def notes(row: ExportResult | TuneResult) -> list[str]:
    """An earlier release said of the calls in `steps` that they were not tried."""
    return formatting.without(row, row.notes, "other-calls") if row.calls.steps else row.notes


def _cells(row: ExportResult) -> list[str]:
    counts = Counter(step.status for step in row.calls.steps)
    answered = len(row.calls.steps) - counts["unsupported"] - counts["not_run"]
    return [
        row.path,
        row.status,
        formatting.error(row.correctness.error),
        *map(formatting.latency, (row.timing.latency_ms, row.timing.back_to_back_ms)),
        f"{counts['ok']} of {answered}" if answered else MISSING,
        str(counts["unsupported"] or MISSING),
    ]


def _remarks(row: ExportResult) -> Iterator[str]:
    if row.is_correct and (count := row.consecutive.steps_compared):
        yield f"follows eager for {plural(count, 'step')}"
    if row.status != "ok":
        yield formatting.problem(row)
    if row.folder:
        yield from contents(row.files, row.calls.dynamic_axes)
    else:
        yield f"not exported: {row.missing.get('files', 'the run was stopped')}"
    yield from row.warnings
    yield from notes(row)
