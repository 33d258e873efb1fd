"""The one place where a command is registered, for the command line, storage and reports."""

import functools
import importlib
import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from crosspath.base.records import Result, Run
from crosspath.engine.flags import Flag, parse_sweep
from crosspath.engine.recipes import FORMS
from crosspath.engine.settings import refuse
from crosspath.reports.pages import PAGES, Page
from crosspath.storage.runs import ROW_TYPES

ModelName = str | os.PathLike[str]
ModelNames = ModelName | Sequence[ModelName]
Models = Annotated[ModelNames, Flag(FORMS, "MODEL", list[str], name="")]
_SWEEP = "The sizes to call with. Keys with equally many values move together."
Sweep = Annotated[
    Mapping[str, Sequence[Any]] | None, Flag(_SWEEP, "KEY=A,B,C", list[str], parse=parse_sweep)
]
# What only a command that judges and times paths has a use for.
FOR_COMPARING = (
    "paths",
    "tolerance",
    "memory",
    "resume",
    "ranks",
    "warm_cache",
    "locate",
    "stress",
    "all_trials",
    "seconds",
)
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Command:
    """Its name and help are its function's, and its own flags are that function's arguments."""

    function: Callable[..., Any]
    # The shared options that it refuses.
    without: Sequence[str] = ()
    # Which of --show, --stage and --by it has.
    views: Sequence[str] = ()
    # Given its own arguments, whether the command line saves a run with no --out.
    stores: Callable[[Mapping[str, Any]], bool] = lambda arguments: True
    # It exits with 1 unless the run passed, and so has no --strict.
    is_gate: bool = False
    # For GitHub Actions.
    annotations: Callable[[Run], str] | None = None
    # For a command that runs the user's program, which then has stdout and the exit status.
    program_status: Callable[[Run], int] | None = None


_COMMANDS: dict[str, Command] = {}


def command(
    row: type[Result] | None, page: Page | None, **traits: Any
) -> Callable[[Function], Function]:
    """A command that only gathers other commands' runs has no row or page of its own."""

    def register(function: Any) -> Any:
        name = function.__name__

        @functools.wraps(function)
        def checked(*args: Any, **options: Any) -> Any:
            refuse(options, _COMMANDS[name].without, name)
            return function(*args, **options)

        _COMMANDS[name] = Command(checked, **traits)
        if row and page:
            ROW_TYPES[name], PAGES[name] = row, page
        return checked

    return register


@functools.cache
def all_commands() -> dict[str, Command]:
    package = importlib.import_module(str(__package__))
    for module in pkgutil.walk_packages(package.__path__, f"{__package__}."):
        importlib.import_module(module.name)
    return _COMMANDS
