"""What a command declares to the command line."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from crosspath.engine.flags import Flag, parse_sweep
from crosspath.engine.model_specs import FORMS
from crosspath.engine.options import OptionGroup, refuse_all_but
from crosspath.records.run import Run

ModelName = str | os.PathLike[str]
ModelNames = ModelName | Sequence[ModelName]
Models = Annotated[ModelNames, Flag(FORMS, "MODEL", list[str], name="")]
_SWEEP = "The sizes to call with. Keys with equally many values move together."
Sweep = Annotated[
    Mapping[str, Sequence[Any]] | None, Flag(_SWEEP, "KEY=A,B,C", list[str], parse=parse_sweep)
]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Interface:
    """Its name and help are its function's, and its own flags are that function's arguments."""

    # The shared options that it has a use for. It refuses the rest.
    takes: Sequence[OptionGroup] = ()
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


def command(*takes: OptionGroup, **traits: Any) -> Callable[[Function], Function]:
    """Gives a function its `interface`."""

    def declare(function: Any) -> Any:
        @functools.wraps(function)
        def checked(*args: Any, **options: Any) -> Any:
            refuse_all_but(options, takes, function.__name__)
            return function(*args, **options)

        vars(checked)["interface"] = Interface(takes, **traits)
        return checked

    return declare
