"""From a command's parsed flags to its printed answer and exit status."""

import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

import typer

from crosspath.cli.flags import parse_assignments
from crosspath.errors import CrosspathError
from crosspath.records import RAN, Run
from crosspath.reports import View, check_format, render
from crosspath.reports.document import printable
from crosspath.settings import Options
from crosspath.store import RUN_FILE, new_run_folder

NOT_OK, NO_ANSWER, INTERRUPTED = 1, 2, 130


def answer(
    command: Callable[..., Run | list[Run]], flags: dict[str, Any], store: bool = True
) -> Run:
    """Calls `command` with the shared options among `flags`, and prints what it returns.

    Of several runs, the first is returned.
    """
    check_format(flags["format"])
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    view = View(flags.get("show"), flags.get("stage"), flags.get("by", "line"), colour)
    options = {key: value for key, value in flags.items() if key in Options.__annotations__}
    options["params"] = parse_assignments(flags["params"], "--set")
    options["compile_options"] = parse_assignments(flags["compile_options"], "--compile-option")
    options["progress"] = not flags["quiet"]
    if options.get("resume") and not flags["out"]:
        store = False  # so that the missing --out is reported
    folder = options["out"] = flags["out"] or (new_run_folder() if store else None)
    reader = "kernels" if "show" in flags else "report"
    again = f"crosspath {reader} {printable(shlex.quote(str(folder)))}"
    try:
        made = command(**options)
    except KeyboardInterrupt:
        is_saved = folder and any([*folder.glob(RUN_FILE), *folder.glob(f"*/{RUN_FILE}")])
        print(
            "\nstopped" + (f"; finished rows are kept: {again}" if is_saved else ""),
            file=sys.stderr,
        )
        raise typer.Exit(INTERRUPTED) from None
    runs = made if isinstance(made, list) else [made]
    run = runs[0]
    try:
        print(render(runs, flags["format"], view), end="", flush=True)
    except CrosspathError as error:  # what was asked for is not there, but the work is not lost
        kept = f" The run is kept: {again}" if folder else ""
        raise CrosspathError(error.cause, error.fix + kept) from error
    for row in run.results if flags["traceback"] else ():
        if row.traceback:
            lines = [f"{row.model} on {row.device}, {row.path}:", *row.traceback.splitlines()]
            print(*map(printable, lines), sep="\n", file=sys.stderr)
    if folder and not flags["quiet"]:
        print(f"saved; to see it again: {again}", file=sys.stderr)
    return run


def exit_by_status(run: Run, strict: bool = False) -> None:
    if not any(row.status in RAN or row.status == "unsupported" for row in run.results):
        print("error: no row has an answer; the reasons are above.", file=sys.stderr)
        raise typer.Exit(NO_ANSWER)
    if strict and any(row.status != "ok" for row in run.results):
        raise typer.Exit(NOT_OK)
