"""The page of `export`: what was written, and how to use it."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from crosspath.base.records import Run
from crosspath.base.text import listing
from crosspath.base.tuning import ExportResult
from crosspath.reports import figures, notices
from crosspath.reports.document import Block, Heading, Paragraph, Table
from crosspath.reports.figures import MISSING

_HEADER = ("path", "verdict", "error", "latency ms", "back to back ms", "calls checked", "folder")


def axes_in_words(axes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {list(own)}" for name, own in axes.items())


notices.NOTES.update(
    {
        "export-limits": lambda limits: f"its loader raises unless: {'; '.join(limits)}",
        "inferred-axes": lambda axes: (
            f"the inputs look like tokens, so these axes are left open: {axes_in_words(axes)}; "
            "calls() or --sweep would name the sizes instead"
        ),
    }
)
notices.WARNINGS.update(
    {
        "exported-without-cudnn": "jax.export cannot keep a call to cuDNN, so this row and its "
        "files have attention in plain ops",
    }
)


def page(run: Run) -> list[Block]:
    blocks: list[Block] = []
    for title, rows in figures.by_workload(run.results).items():
        table = Table(_HEADER, [_cells(row) for row in rows], "llrrrrw")
        blocks += [Heading(title), figures.without_empty_columns(table, always=4)]
        blocks += [Paragraph(_outcome(row)) for row in rows]
        blocks.append(figures.remarks(rows, {row.path: _remarks(row) for row in rows}))
    return blocks + figures.footer(run, ("torch", "onnxruntime", "jax"))


def written(folder: str, files: Sequence[str], axes: Mapping[str, Sequence[int]]) -> str:
    check = shlex.join(["python", str(PurePath(folder, "check.py"))])
    if "example.pkl" in files:
        needs = "Its loader needs the model's code."
    else:
        needs = f"Open axes: {axes_in_words(axes)}." if axes else "Every shape is fixed."
    return f"Wrote {listing(files)} to {folder}. `{check}` passed in a fresh process. {needs}"


def _cells(row: ExportResult) -> list[str]:
    latencies = map(figures.latency, (row.latency_ms, row.back_to_back_ms))
    calls = (
        f"{sum(s.status == 'ok' for s in row.steps)} of {len(row.steps)}" if row.steps else MISSING
    )
    return [
        row.path,
        row.status,
        figures.error(row.error),
        *latencies,
        calls,
        row.folder or MISSING,
    ]


def _outcome(row: ExportResult) -> str:
    if row.folder:
        return written(row.folder, row.files, row.dynamic_axes)
    return f"{row.path} was not exported: {row.missing.get('files', 'the run was stopped')}."


def _remarks(row: ExportResult) -> Iterator[str]:
    if row.status != "ok":
        yield figures.problem(row)
    yield from row.warnings
    yield from row.notes
