"""How an option is written on the command line, and read from Python or from there."""

import ast
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from crosspath.base.errors import CrosspathError

_WORDS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class Flag:
    """Goes in an `Annotated`. With no metavar, it is a switch."""

    help: str
    metavar: str = ""
    # What the command line gives.
    kind: Any = str
    # If it is not the option's name. A positional argument has the empty name, and "--" is
    # for the words that follow those dashes.
    name: str | None = None
    # From the command line's value to Python's, given the value and the flag.
    parse: Callable[[Any, str], Any] = lambda value, flag: value
    # From Python's value to the setting's, with every check. None is never passed.
    read: Callable[[Any, str], Any] = lambda value, flag: value

    def spelled(self, option: str) -> str:
        return f"--{option.replace('_', '-')}" if self.name is None else self.name


def split_names(given: Any, flag: str) -> tuple[str, ...]:
    if given is None:
        return ()
    listed = given if isinstance(given, list | tuple) else [given]
    names = tuple(name.strip() for item in listed for name in str(item).split(",") if name.strip())
    if not names:
        raise CrosspathError(
            f"{flag} is empty.", "Give names with commas between, or leave it out."
        )
    return names


def positive(value: Any, flag: str) -> Any:
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise CrosspathError(f"{flag} is {value!r}.", "Give a number above 0.")
    return value


def count(value: Any, flag: str) -> int:
    if type(value) is not int or value < 1:
        raise CrosspathError(f"{flag} is {value!r}.", "Give a whole number above 0.")
    return value


def literal(text: str) -> Any:
    """A Python literal if it is one, and otherwise the text itself."""
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def parse_assignments(given: list[str] | None, flag: str) -> dict[str, Any]:
    return {key: literal(value) for key, value in _assignments(given, flag).items()}


def parse_sweep(given: list[str] | None, flag: str) -> dict[str, list[Any]]:
    return {
        key: [literal(value.strip()) for value in values.split(",") if value.strip()]
        for key, values in _assignments(given, flag).items()
    }


def _assignments(given: list[str] | None, flag: str) -> dict[str, str]:
    values = {}
    for item in given or ():
        key, equals, value = item.partition("=")
        if not (key.strip() and equals):
            raise CrosspathError(
                f"{flag} {item} is not KEY=VALUE.", f"Write it as {flag} KEY=VALUE."
            )
        values[key.strip()] = value
    return values


def sweep_steps(sweep: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Keys with equally many values move together; otherwise every combination is a step."""
    for key, values in sweep.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise CrosspathError(f"--sweep {key} has no values.", f"Write it as {key}=16,32,64.")
    in_step = len({len(values) for values in sweep.values()}) <= 1
    rows = zip(*sweep.values(), strict=True) if in_step else itertools.product(*sweep.values())
    return [dict(zip(sweep, row, strict=True)) for row in rows]
