"""The commands and their flags. Each hands over to the Python function of the same name."""

from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

import crosspath
from crosspath.cli import flags
from crosspath.cli.answering import answer, exit_by_status
from crosspath.reports import check_format, listings
from crosspath.store import latest_run

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"crosspath {version('crosspath')}")
        raise typer.Exit


@app.callback()
def crosspath_command(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run one PyTorch model through eager, Inductor, ONNX Runtime and XLA."""


@app.command()
def run(
    models: flags.Models,
    paths: flags.Paths = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    autocast: flags.Autocast = False,
    params: flags.Params = None,
    compile_options: flags.CompileOptions = None,
    threads: flags.Threads = None,
    jobs: flags.Jobs = None,
    timeout: flags.Timeout = None,
    tolerance: flags.Tolerance = None,
    memory: flags.Memory = None,
    seed: flags.Seed = 0,
    cache: flags.Cache = None,
    warm_cache: Annotated[
        bool, typer.Option("--warm-cache", help="Also time each compile again, on warm caches.")
    ] = False,
    out: flags.Out = None,
    format: flags.Format = "table",
    strict: flags.Strict = False,
    quiet: flags.Quiet = False,
    traceback: flags.Traceback = False,
) -> None:
    """Which path is right, and which is fastest?"""
    exit_by_status(answer(partial(crosspath.run, models), locals()), strict)


@app.command()
def report(
    runs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUN]...", help="A run's folder or file. Default: the latest."),
    ] = None,
    format: flags.Format = "table",
    traceback: flags.Traceback = False,
) -> None:
    """Show stored runs again."""
    print(crosspath.report(*runs or [latest_run()], format=format), end="")


@app.command()
def models(format: flags.Format = "table") -> None:
    """What can I run?"""
    print(listings.render_models(crosspath.list_models(), format), end="")


@app.command()
def doctor(format: flags.Format = "table", traceback: flags.Traceback = False) -> None:
    """What works on this machine, and how do I get the rest?"""
    check_format(format)
    print(listings.render_findings(crosspath.doctor(), format), end="")
