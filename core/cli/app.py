"""Builds the command line from the table of commands and the options' own definitions."""

from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import version
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from crosspath.cli import output
from crosspath.cli.output import answer
from crosspath.commands import COMMANDS, SET_UP, STORED, function_of
from crosspath.commands.doctor.command import doctor
from crosspath.engine.catalog import list_models
from crosspath.engine.command import Interface
from crosspath.engine.flags import Flag
from crosspath.engine.options import OPTIONS, SAVING
from crosspath.records.kernels import STAGES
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
_AFTER_DASHES = "--word-of-command"
_DEFAULTS = {"by": "line", "format": "table"}
_OWN_HEADING, _PRINTING_HEADING = "Options", "Printing"
# By heading, and then by name.
Flags = dict[str, dict[str, Flag]]


def _write_sections(formatter: Any, lines: Iterable[tuple[Any, tuple[str, str]]]) -> None:
    """Typer shows its help panels only in rich's boxes, which are slow to load and to read."""
    sections = defaultdict(list)
    for owner, line in lines:
        sections[getattr(owner, "rich_help_panel", None) or _OWN_HEADING].append(line)
    for heading, listed in sections.items():
        with formatter.section(heading):
            formatter.write_dl(listed)


class _OptionsByGroup(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser drops `--`, so for a command that also takes models, it becomes a flag."""
        if "--" in args and any(_AFTER_DASHES in each.opts for each in self.params):
            at = args.index("--")
            args = [*args[:at], *(f"{_AFTER_DASHES}={word}" for word in args[at + 1 :])]
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = ((each, each.get_help_record(ctx)) for each in self.get_params(ctx))
        _write_sections(formatter, ((each, line) for each, line in records if line))


class _CommandsByTask(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        listed = self.commands.items()
        _write_sections(formatter, ((each, (name, each.help or "")) for name, each in listed))


def make_app() -> typer.Typer:
    app = typer.Typer(
        cls=_CommandsByTask,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_crosspath)
    for name in COMMANDS:
        _add_command(app, name)
    runs = Flag("A run's folder or file. Default: the latest.", "RUN", list[Path], "")
    flags = {_OWN_HEADING: {"runs": runs}} | _printing("by", "format", "traceback")
    _add(app, "report", STORED, _report, flags)
    _add(app, "models", SET_UP, _models, _printing("format"))
    quiet = {SAVING.title: {"progress": OPTIONS["progress"]}}
    _add(app, "doctor", SET_UP, _doctor, quiet | _printing("format", "traceback"))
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
    print(output.render_models(list_models(), format), end="")


def _doctor(progress: bool, format: str, traceback: bool) -> None:
    """What works on this machine, and how do I get the rest?"""
    check_format(format)
    print(output.render_findings(doctor(progress), format), end="")


def _printing(*names: str) -> Flags:
    return {_PRINTING_HEADING: {name: _PRINTING[name] for name in names}}


def _add_command(app: typer.Typer, name: str) -> None:
    function = function_of(name)
    interface: Interface = function.interface
    own = [p for p in signature(function).parameters.values() if p.kind != p.VAR_KEYWORD]
    flags = {_OWN_HEADING: {p.name: p.annotation.__metadata__[0] for p in own}}
    for group in interface.takes:
        flags[group.title] = {option: OPTIONS[option] for option in group.names}
    strict = [] if interface.is_gate or interface.program_status else ["strict"]
    flags |= _printing(*interface.views, "format", *strict, "traceback")

    def call(**given: Any) -> None:
        printing = {key: given.pop(key) for key in flags[_PRINTING_HEADING]}
        answer(function, given, printing)

    call.__doc__ = function.__doc__.partition("\n")[0]
    required = [p.name for p in own if p.default is p.empty]
    # What follows a program's name is the program's, even with no `--`.
    interspersed = not interface.program_status
    _add(app, name, COMMANDS[name].task, call, flags, required, interspersed)


def _add(
    app: typer.Typer,
    name: str,
    task: str,
    function: Any,
    grouped: Flags,
    required: Any = (),
    interspersed: bool = True,
) -> None:
    flags = {key: flag for group in grouped.values() for key, flag in group.items()}

    def call(**given: Any) -> None:
        function(**{k: flags[k].parse(value, flags[k].spelled(k)) for k, value in given.items()})

    def parameter(heading: str, key: str) -> Parameter:
        flag = flags[key]
        about: dict[str, Any] = {"metavar": flag.metavar or None, "help": flag.help}
        if flag.name == "--":
            marker = typer.Option(_AFTER_DASHES, hidden=True, **about)
        elif spelled := flag.spelled(key).split():
            marker = typer.Option(*spelled, rich_help_panel=heading, **about)
        else:
            marker = typer.Argument(rich_help_panel="Arguments", **about)
        kind, default = (flag.kind | None, _DEFAULTS.get(key)) if flag.metavar else (bool, False)
        made = Parameter(key, Parameter.KEYWORD_ONLY, annotation=Annotated[kind, marker])
        return made if key in required else made.replace(default=default)

    parameters = [parameter(heading, key) for heading, group in grouped.items() for key in group]
    call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {p.name: p.annotation for p in parameters}
    app.command(
        name,
        cls=_OptionsByGroup,
        help=function.__doc__,
        rich_help_panel=task,
        context_settings={"allow_interspersed_args": interspersed},
    )(call)
