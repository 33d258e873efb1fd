"""The commands and their flags. Each hands over to the Python function of the same name."""

import os
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

import crosspath
from crosspath.capture.kernels.chips import CHIPS
from crosspath.cli import flags
from crosspath.cli.answering import NOT_OK, answer, exit_by_status
from crosspath.kernel_records import STAGES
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


# For the commands that only trace, and so neither judge nor time.
_NOT_FOR_TRACING = ("paths", "tolerance", "memory", "resume", "ranks")


@app.command()
@flags.shared()
def run(
    models: flags.Models,
    warm_cache: Annotated[
        bool, typer.Option("--warm-cache", help="Also time each compile again, on warm caches.")
    ] = False,
    locate: Annotated[
        bool, typer.Option("--locate", help="For a wrong row, find where it first goes wrong.")
    ] = False,
    **shared: Any,
) -> None:
    """Which path is right, and which is fastest?"""
    given = shared | {"warm_cache": warm_cache, "locate": locate}
    exit_by_status(answer(partial(crosspath.run, models), given), shared["strict"])


@app.command()
@flags.shared(without=(*_NOT_FOR_TRACING, "cache"))
def breaks(models: flags.Models, **shared: Any) -> None:
    """Where does torch.compile break the graph, and why?"""
    exit_by_status(answer(partial(crosspath.breaks, models), shared, store=False), shared["strict"])


@app.command()
@flags.shared(without=("quantize", "inputs", "ranks"))
def shapes(
    models: flags.Models,
    sweep: flags.Sweep = None,
    **shared: Any,
) -> None:
    """What does each path do when shapes change?"""
    command = partial(crosspath.shapes, models, sweep=flags.parse_sweep(sweep))
    exit_by_status(answer(command, shared), shared["strict"])


@app.command()
@flags.shared(without=(*_NOT_FOR_TRACING, "strict"))
def check(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help="Default: those in [tool.crosspath]."),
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
    **shared: Any,
) -> None:
    """Did this commit add a graph break or a recompile?"""
    command = partial(crosspath.check, models, update=update, baseline=baseline, gates=gates)
    run = answer(command, shared | {"device": device}, store=False)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        # The runner reads both streams, and a format for programs has to stay parseable.
        stream = sys.stdout if shared["format"] == "table" else sys.stderr
        print(github.annotations(run), end="", file=stream)
    raise typer.Exit(0 if run.passed else NOT_OK)


@app.command()
@flags.shared()
def kernels(
    models: flags.ModelsOrRun,
    show: Annotated[
        str | None,
        typer.Option(
            metavar="WHICH", help="A kernel's number or name, FILE:LINE, wrapper, graph or all."
        ),
    ] = None,
    stage: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"For Triton: {', '.join(STAGES)}.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="A,B", help=f"Generate with no GPU, for: {', '.join(CHIPS)}."),
    ] = None,
    **shared: Any,
) -> None:
    """What code did each compiler generate?

    Inductor's, unless --paths says otherwise.
    """
    command = partial(crosspath.kernels, models, target=target)
    run = answer(command, shared | {"show": show, "stage": stage}, store=not stored_run(models))
    exit_by_status(run, shared["strict"])


@app.command()
@flags.shared()
def fusion(
    models: flags.ModelsOrRun,
    by: flags.By = "line",
    **shared: Any,
) -> None:
    """Which of my lines did each compiler put in which kernel?"""
    run = answer(partial(crosspath.fusion, models), shared | {"by": by}, not stored_run(models))
    exit_by_status(run, shared["strict"])


@app.command()
@flags.shared(without=("strict", "resume"))
def portability(models: flags.Models, **shared: Any) -> None:
    """How tied is this model to one vendor?"""
    exit_by_status(answer(partial(crosspath.portability, models), shared))


@app.command()
@flags.shared(without=("shard", "resume"))
def survey(
    model: Annotated[str, typer.Argument(help="As for `run`.")],
    sweep: flags.Sweep = None,
    by: flags.By = "line",
    **shared: Any,
) -> None:
    """Gather everything about one model, for --format html."""
    command = partial(crosspath.survey, model, sweep=flags.parse_sweep(sweep))
    exit_by_status(answer(command, shared | {"by": by}), shared["strict"])


@app.command()
@flags.shared("format", "traceback")
def report(
    runs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="RUN", help="A run's folder or file. Default: the latest."),
    ] = None,
    by: flags.By = "line",
    **shared: Any,
) -> None:
    """Show stored runs again."""
    print(crosspath.report(*runs or [latest_run()], format=shared["format"], by=by), end="")


@app.command()
@flags.shared("format", "traceback")
def diff(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="A run's folder or file.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="The run to judge against it.")],
    **shared: Any,
) -> None:
    """What changed between two stored runs?"""
    found = crosspath.diff(before, after)
    print(crosspath.report(found, format=shared["format"]), end="", flush=True)
    raise typer.Exit(0 if found.passed else NOT_OK)


@app.command()
@flags.shared("format")
def models(**shared: Any) -> None:
    """What can I run?"""
    print(listings.render_models(crosspath.list_models(), shared["format"]), end="")


@app.command()
@flags.shared("format", "quiet", "traceback")
def doctor(**shared: Any) -> None:
    """What works on this machine, and how do I get the rest?"""
    format = check_format(shared["format"])
    print(listings.render_findings(crosspath.doctor(not shared["quiet"]), format), end="")
