"""Builds the command line from the registered commands and the options' own definitions."""

from importlib.metadata import version
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from crosspath.base.kernel_records import STAGES
from crosspath.cli import listings
from crosspath.cli.answering import answer
from crosspath.commands.doctor import doctor
from crosspath.commands.registry import Command, all_commands
from crosspath.engine.catalog import list_models
from crosspath.engine.flags import Flag
from crosspath.engine.settings import OPTIONS
from crosspath.reports import FORMATS, check_format, report
from crosspath.storage.runs import latest_run

# These are about printing, so the Python functions do not have them.
_PRINTING = {
    "show": Flag("A kernel's number or name, FILE:LINE, wrapper, graph or all.", "WHICH"),
    "stage": Flag(f"For Triton: {', '.join(STAGES)}.", "NAME"),
    "by": Flag("The fusion map's rows: line or module.", "SIDE"),
    "format": Flag(f"{', '.join(FORMATS[:-1])} or {FORMATS[-1]}.", "NAME"),
    "strict": Flag("Exit with 1 unless every row is ok, trials included."),
    "traceback": Flag("Show the stack behind each failure."),
}
_DEFAULTS = {"by": "line", "format": "table"}


def make_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_crosspath)
    for name, command in sorted(all_commands().items(), key=lambda item: item[0] != "run"):
        _add_command(app, name, command)
    runs = Flag("A run's folder or file. Default: the latest.", "RUN", list[Path], "")
    _add(app, "report", _report, {"runs": runs, **_printing("by", "format", "traceback")})
    _add(app, "models", _models, _printing("format"))
    _add(
        app,
        "doctor",
        _doctor,
        {"progress": OPTIONS["progress"], **_printing("format", "traceback")},
    )
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"crosspath {version('crosspath')}")
        raise typer.Exit


def _crosspath(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run one PyTorch model through eager, Inductor, ONNX Runtime and XLA."""


def _report(runs: list[Path] | None, by: str, format: str, traceback: bool) -> None:
    """Show stored runs again."""
    print(report(*runs or [latest_run()], format=format, by=by), end="")


def _models(format: str) -> None:
    """What can I run?"""
    print(listings.render_models(list_models(), format), end="")


def _doctor(progress: bool, format: str, traceback: bool) -> None:
    """What works on this machine, and how do I get the rest?"""
    check_format(format)
    print(listings.render_findings(doctor(progress), format), end="")


def _printing(*names: str) -> dict[str, Flag]:
    return {name: _PRINTING[name] for name in names}


def _add_command(app: typer.Typer, name: str, command: Command) -> None:
    parameters = signature(command.function).parameters.values()
    own = [p for p in parameters if p.kind != p.VAR_KEYWORD]
    flags = {p.name: p.annotation.__metadata__[0] for p in own}
    flags |= {option: flag for option, flag in OPTIONS.items() if option not in command.without}
    strict = [] if command.is_gate or command.program_status else ["strict"]
    printing = _printing(*command.views, "format", *strict, "traceback")

    def call(**given: Any) -> None:
        answer(command, {key: given[key] for key in flags}, {key: given[key] for key in printing})

    call.__doc__ = (command.function.__doc__ or "").partition("\n")[0]
    required = [p.name for p in own if p.default is p.empty]
    # What follows a program's name is the program's, even with no `--`.
    _add(app, name, call, flags | printing, required, interspersed=not command.program_status)


def _add(
    app: typer.Typer,
    name: str,
    function: Any,
    flags: dict[str, Flag],
    required: Any = (),
    interspersed: bool = True,
) -> None:
    def call(**given: Any) -> None:
        function(**{k: flags[k].parse(value, flags[k].spelled(k)) for k, value in given.items()})

    def parameter(key: str, flag: Flag) -> Parameter:
        about: dict[str, Any] = {"metavar": flag.metavar or None, "help": flag.help}
        spelled = flag.spelled(key).split()
        marker = typer.Option(*spelled, **about) if spelled else typer.Argument(**about)
        kind, default = (flag.kind | None, _DEFAULTS.get(key)) if flag.metavar else (bool, False)
        if key in required:
            return Parameter(key, Parameter.KEYWORD_ONLY, annotation=Annotated[kind, marker])
        return Parameter(
            key, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, marker]
        )

    parameters = [parameter(*item) for item in flags.items()]
    call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {p.name: p.annotation for p in parameters}
    settings = {"allow_interspersed_args": interspersed}
    app.command(name, help=function.__doc__, context_settings=settings)(call)
