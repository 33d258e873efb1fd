"""From a command's parsed flags to its printed answer and exit status."""

import dataclasses
import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from crosspath.base.errors import CrosspathError
from crosspath.base.text import assignments, printable
from crosspath.commands.doctor.records import Finding
from crosspath.engine.catalog import ReferenceBlock
from crosspath.engine.command import Interface
from crosspath.engine.model_specs import FORMS
from crosspath.engine.session import Interrupted
from crosspath.records.checks import RAN
from crosspath.records.run import FORMAT, Run
from crosspath.reports import View, check_format, csv_lines, render, render_blocks
from crosspath.reports.document import Block, Paragraph, Table
from crosspath.storage.runs import RUN_FILE, new_run_folder

ANSWERED = 0
"""The question was answered, even if a row is not `ok`."""
NOT_OK = 1
"""A gate found a regression, a path was not exported, or `--strict` met a row that is not right."""
NO_ANSWER = 2
"""Bad input, a model that could not be built, or no row has an answer."""
INTERRUPTED = 130
"""Ctrl-C. Finished rows are saved, or printed if there is no `--out`."""


def answer(function: Any, arguments: dict[str, Any], printing: dict[str, Any]) -> None:
    command: Interface = function.interface
    format = check_format(printing["format"])
    colour = (sys.stderr if command.program_status else sys.stdout).isatty() and not os.environ.get(
        "NO_COLOR"
    )
    view = View(**{name: printing[name] for name in command.views}, colour=colour)
    if printing.get("strict") and "all_trials" in arguments:
        arguments["all_trials"] = True
    # With --resume, a missing --out has to be reported.
    if "out" in arguments and command.stores(arguments) and not arguments.get("resume"):
        arguments["out"] = arguments["out"] or new_run_folder()
    folder: Path | None = arguments.get("out")
    reader = "kernels" if "show" in printing else "report"
    again = f"crosspath {reader} {printable(shlex.quote(str(folder)))}"
    try:
        made = function(**arguments)
    except KeyboardInterrupt as stop:
        if isinstance(stop, Interrupted) and not folder:  # printing is what keeps its rows
            finished = [row for row in stop.run.results if row.status != "not_run"]
            print(
                render([replace(stop.run, results=finished)], format, view) if finished else "",
                end="",
            )
        is_saved = folder and any([*folder.glob(RUN_FILE), *folder.glob(f"*/{RUN_FILE}")])
        print(
            "\nstopped" + (f"; finished rows are kept: {again}" if is_saved else ""),
            file=sys.stderr,
        )
        raise typer.Exit(INTERRUPTED) from None
    runs = made if isinstance(made, list) else [made]
    try:
        is_aside = command.program_status and format == "table"
        stream = sys.stderr if is_aside else sys.stdout
        print(render(runs, format, view), end="", file=stream, flush=True)
    except CrosspathError as error:  # what was asked for is not there, but the work is not lost
        kept = f" The run is kept: {again}" if folder else ""
        raise CrosspathError(error.cause, error.fix + kept) from error
    for row in runs[0].results:
        if printing["traceback"] and row.traceback:
            lines = [f"{row.model} on {row.device}, {row.path}:", *row.traceback.splitlines()]
            print(*map(printable, lines), sep="\n", file=sys.stderr)
    if command.annotations and os.environ.get("GITHUB_ACTIONS") == "true":
        # The runner reads both streams, and a format for programs has to stay parseable.
        print(
            command.annotations(runs[0]),
            end="",
            file=stream if format == "table" else sys.stderr,
        )
    if folder and arguments["progress"]:
        print(f"saved; to see it again: {again}", file=sys.stderr)
    if command.program_status:
        raise typer.Exit(command.program_status(runs[0]))
    is_gate = command.is_gate or runs[0].command == "diff"
    raise typer.Exit(_exit_status(runs[0], is_gate, printing.get("strict", False)))


def _exit_status(run: Run, is_gate: bool, strict: bool) -> int:
    if unbuilt := dict.fromkeys(row.model for row in run.results if row.notice("not-built")):
        print(
            f"error: {printable(', '.join(unbuilt))} could not be built; the reason is above.",
            file=sys.stderr,
        )
        return NO_ANSWER
    if unfit := dict.fromkeys(row.path for row in run.results if row.notice("file-refused")):
        names = printable(", ".join(unfit))
        print(f"error: {names} does not fit the model; the reason is above.", file=sys.stderr)
        return NO_ANSWER
    answered = (r.status in (*RAN, "unsupported") or getattr(r, "culprit", 0) for r in run.results)
    if not (is_gate or "program" in run.environment or any(answered)):
        print("error: no row has an answer; the reasons are above.", file=sys.stderr)
        return NO_ANSWER
    return NOT_OK if (is_gate or strict) and not run.passed else ANSWERED


def render_models(blocks: Sequence[ReferenceBlock], format: str) -> str:
    rows = []
    for block in blocks:
        sizes = assignments({key: "auto" if v is None else v for key, v in block.sizes.items()})
        rows += (
            [[block.name, sizes]] if block.preset_of else [[block.name, block.summary], ["", sizes]]
        )
    page: list[Block] = [
        Table(("model", "what it is, and its sizes for --set"), rows, "lw"),
        Paragraph(FORMS),
    ]
    return _render(blocks, page, format)


def render_findings(findings: Sequence[Finding], format: str) -> str:
    rows = [
        [f.subject, "yes" if f.works else "no", f"{f.detail} {f.fix}".strip()] for f in findings
    ]
    return _render(findings, [Table(("what", "works", "detail"), rows, "llw")], format)


def _render(records: Sequence[Any], page: list[Block], format: str) -> str:
    results = [dataclasses.asdict(record) for record in records]
    if check_format(format) == "json":
        return json.dumps({"format": FORMAT, "results": results}, indent=1) + "\n"
    if format == "csv":
        return csv_lines.table_to_csv([csv_lines.flatten(result) for result in results])
    return render_blocks(page, format)
