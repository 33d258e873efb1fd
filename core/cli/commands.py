"""The commands and their flags. Each hands over to the Python function of the same name."""

import os
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

import crosspath
from crosspath.cli import flags
from crosspath.cli.answering import NOT_OK, answer, exit_by_status
from crosspath.listing.runner import stored_run
from crosspath.reports import check_format, github, listings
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
def breaks(
    models: flags.Models,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    autocast: flags.Autocast = False,
    params: flags.Params = None,
    compile_options: flags.CompileOptions = None,
    threads: flags.Threads = None,
    jobs: flags.Jobs = None,
    timeout: flags.Timeout = None,
    seed: flags.Seed = 0,
    out: flags.Out = None,
    format: flags.Format = "table",
    strict: flags.Strict = False,
    quiet: flags.Quiet = False,
    traceback: flags.Traceback = False,
) -> None:
    """Where does torch.compile break the graph, and what do I do about it?"""
    exit_by_status(answer(partial(crosspath.breaks, models), locals(), store=False), strict)


@app.command()
def shapes(
    models: flags.Models,
    sweep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B,C",
            help="The sizes to call with. Keys with equally many values move together.",
        ),
    ] = None,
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
    out: flags.Out = None,
    format: flags.Format = "table",
    strict: flags.Strict = False,
    quiet: flags.Quiet = False,
    traceback: flags.Traceback = False,
) -> None:
    """What does each path do when shapes change?"""
    command = partial(crosspath.shapes, models, sweep=flags.parse_sweep(sweep))
    exit_by_status(answer(command, locals()), strict)


@app.command()
def check(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="Default: those in [tool.crosspath]."),
    ] = None,
    update: Annotated[bool, typer.Option("--update", help="Write the baseline.")] = False,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: crosspath-baseline.json.")
    ] = None,
    gates: Annotated[
        list[str] | None,
        typer.Option("--gate", metavar="A,B", help="Gate these too: export, kernels."),
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="A,B", help="Default: cpu.")] = None,
    dtype: flags.Dtype = None,
    autocast: flags.Autocast = False,
    params: flags.Params = None,
    compile_options: flags.CompileOptions = None,
    threads: flags.Threads = None,
    jobs: flags.Jobs = None,
    timeout: flags.Timeout = None,
    seed: flags.Seed = 0,
    cache: flags.Cache = None,
    out: flags.Out = None,
    format: flags.Format = "table",
    quiet: flags.Quiet = False,
    traceback: flags.Traceback = False,
) -> None:
    """Did this commit add a graph break or a recompile?"""
    command = partial(crosspath.check, models, update=update, baseline=baseline, gates=gates)
    run = answer(command, locals(), store=False)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        # The runner reads both streams, and a format for programs has to stay parseable.
        stream = sys.stdout if format == "table" else sys.stderr
        print(github.annotations(run), end="", file=stream)
    raise typer.Exit(0 if run.passed else NOT_OK)


@app.command()
def kernels(
    models: flags.ModelsOrRun,
    show: Annotated[
        str | None,
        typer.Option(
            metavar="WHICH", help="A kernel's number or name, FILE:LINE, wrapper, graph or all."
        ),
    ] = None,
    stage: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="For Triton: source, ttir, ttgir, llir, ptx, sass or amdgcn."
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="A,B", help="Generate for sm_80, sm_90, sm_100 or gfx942, with no GPU."
        ),
    ] = None,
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
    out: flags.Out = None,
    format: flags.Format = "table",
    strict: flags.Strict = False,
    quiet: flags.Quiet = False,
    traceback: flags.Traceback = False,
) -> None:
    """What code did each compiler generate? Inductor's, unless --paths says otherwise."""
    command = partial(crosspath.kernels, models, target=target)
    exit_by_status(answer(command, locals(), store=not stored_run(models)), strict)


@app.command()
def fusion(
    models: flags.ModelsOrRun,
    by: Annotated[str, typer.Option(metavar="SIDE", help="line or module.")] = "line",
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
    out: flags.Out = None,
    format: flags.Format = "table",
    strict: flags.Strict = False,
    quiet: flags.Quiet = False,
    traceback: flags.Traceback = False,
) -> None:
    """Which of my lines did each compiler put in which kernel?"""
    command = partial(crosspath.fusion, models)
    exit_by_status(answer(command, locals(), store=not stored_run(models)), strict)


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
