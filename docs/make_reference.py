"""Writes reference.md from the installed crosspath: `python docs/make_reference.py`."""

import ast
import dataclasses
import inspect
import re
import textwrap
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import typer.main

import crosspath
from crosspath.cli import output
from crosspath.cli.app import make_app
from crosspath.commands import COMMANDS
from crosspath.engine.model_specs import FORMS
from crosspath.records import checks
from crosspath.records.row import key_types, record_of_key, records_of

PAGE = Path(__file__).with_name("reference.md")
_OWN_PANELS = ("Arguments", "Options", None)
_EXIT_CODES = ("ANSWERED", "NOT_OK", "NO_ANSWER", "INTERRUPTED")
_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    types.NoneType: "null",
    Any: "any",
}

_TEMPLATE = """\
<!-- Generated from the code by docs/make_reference.py. Edit the code, and run that again. -->

# Reference

[Commands](#commands) · [Shared flags](#shared-flags) · [Statuses](#statuses) ·
[Exit codes](#exit-codes) · [Python](#python) · [JSON](#json)

## Commands

Results go to stdout, and progress to stderr. Each command also takes some of the
[shared flags](#shared-flags), and refuses the rest.

{commands}

## Shared flags

{shared}

## Statuses

{statuses}

## Exit codes

{exit_codes}

The gates are `check`, `diff` and `run --against`. `watch` exits with its program's code, or with 1
if that is 0 and its gate found a regression.

## Python

{functions}

Options have the flags' names, with `params` for `--set`, `compile_options` for `--compile-option`
and `progress=False` for `--quiet`. Nothing is saved without `out`. Bad input raises
`CrosspathError`. A `Run` prints as its table, and its `passed` is a gate's verdict. A row has its
JSON keys as attributes, and `is_correct`, which counts the trials too.

The public interface is `crosspath.__all__`, `crosspath.paths.contract.__all__`,
`crosspath.paths.xla.__all__` and the keys below.

## JSON

`--format json` prints what [`run.json`](compare.md#stored-runs) holds. A NaN is written as null.
A key that ends in `_ms` is in milliseconds, and one that ends in `_s` is in seconds.

{run}

{rows}

## Records inside rows

{records}
"""


class Key(NamedTuple):
    name: str
    hint: Any
    meaning: str


def keys_of(record: type) -> list[Key]:
    """The keys of a row's or a record's JSON, in order."""
    records, holders = records_of(record), record_of_key(record)
    return [
        Key(name, kind, _meaning(records[holders[name]] if name in holders else record, name))
        for name, kind in key_types(record).items()
    ]


def _meaning(record: type, name: str) -> str:
    """From the nearest class that says what the field means."""
    owners = filter(dataclasses.is_dataclass, record.__mro__)
    return next(filter(None, (_meanings_in(owner).get(name) for owner in owners)), "")


@cache
def _meanings_in(owner: Any) -> dict[str, str]:
    """For each name that a class or module assigns: the docstring below, or the comment above."""
    source = textwrap.dedent(inspect.getsource(owner))
    tree: Any = ast.parse(source)
    body = tree.body[0].body if inspect.isclass(owner) else tree.body
    meanings = {}
    for node, following in pairwise([*body, None]):
        match node:
            case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
                above = source.splitlines()[: node.lineno - 1]
                meanings[name] = _docstring(following) or _last_comment(above)
    return meanings


def _docstring(node: ast.AST | None) -> str:
    match node:
        case ast.Expr(value=ast.Constant(str(text))):
            return text
    return ""


def _last_comment(lines: list[str]) -> str:
    comment: list[str] = []
    while lines and lines[-1].lstrip().startswith("#"):
        comment.insert(0, lines.pop().lstrip("# "))
    return " ".join(comment)


def _summary(thing: Any) -> str:
    """The first paragraph of a docstring, unless `dataclass` made it up from the signature."""
    text = inspect.getdoc(thing) or ""
    return "" if text.startswith(f"{thing.__name__}(") else text.partition("\n\n")[0]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _section(title: str, *paragraphs: str) -> str:
    return "\n\n".join(filter(None, [f"### {title}", *paragraphs]))


def _flag(parameter: Any) -> tuple[str, str]:
    is_argument = parameter.param_type_name == "argument"
    words = [] if is_argument else ["--" if parameter.hidden else ", ".join(parameter.opts)]
    if parameter.metavar:
        words.append(parameter.metavar + ("…" if parameter.nargs == -1 else ""))
    default = f" Default: {parameter.default}." if parameter.default else ""
    meaning = parameter.help.replace(FORMS, "See [Models](models.md).")
    return f"`{' '.join(words)}`", meaning + default


def _commands(commands: dict[str, Any]) -> Iterator[str]:
    for name, command in commands.items():
        own = [_flag(each) for each in command.params if each.rich_help_panel in _OWN_PANELS]
        table = _table(("flag", "meaning"), own) if own else ""
        yield _section(f"crosspath {name}", command.help, table)


def _shared_flags(commands: dict[str, Any]) -> Iterator[str]:
    panels: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, command in commands.items():
        for each in command.params:
            if each.rich_help_panel not in _OWN_PANELS:
                panels[each.rich_help_panel][_flag(each)].append(name)
    for title, flags in panels.items():
        takers = [name for name in commands if any(name in names for names in flags.values())]
        rows = [(*flag, _which_of(takers, names)) for flag, names in flags.items()]
        yield _section(title, f"For {_listed(takers)}.", _table(("flag", "meaning", "in"), rows))


def _which_of(everyone: list[str], names: list[str]) -> str:
    others = [name for name in everyone if name not in names]
    if not others:
        return "all of these"
    return f"all but {_listed(others)}" if len(others) < len(names) else _listed(names)


def _statuses() -> str:
    commented = dict(re.findall(r'^ +"(\w+)", +# (.+)', inspect.getsource(checks), re.MULTILINE))
    rows = [(f"`{status}`", commented[status]) for status in get_args(checks.Status)]
    return _table(("status", "meaning"), rows)


def _exit_codes() -> str:
    rows = [(str(getattr(output, name)), _meanings_in(output)[name]) for name in _EXIT_CODES]
    return _table(("code", "when"), rows)


def _functions() -> str:
    rows = []
    for name in crosspath.__all__:
        if inspect.isfunction(function := getattr(crosspath, name)):
            bare = [
                each.replace(annotation=each.empty)
                for each in inspect.signature(function).parameters.values()
            ]
            rows.append((f"`{name}{inspect.Signature(bare)}`", _summary(function)))
    return _table(("function of `crosspath`", "purpose"), rows)


class _Json:
    """Writes tables of keys, and notes each record that their types mention."""

    def __init__(self, rows: dict[type, list[str]]) -> None:
        # For each type of row, the commands that have it.
        self._rows = rows
        self._records: list[type] = []

    def keys(self, keys: Iterable[Key]) -> str:
        rows = [(f"`{k.name}`", self._type(k.hint), _in_json_terms(k.meaning)) for k in keys]
        return _table(("key", "type", "meaning"), rows)

    def rows(self) -> Iterator[str]:
        """A row lists only what it adds to the largest earlier one whose keys it all has."""
        each = [keys_of(row) for row in self._rows]
        common = [key for key in each[0] if all(key in keys for keys in each)]
        yield _section("Every row", self.keys(common))
        earlier = {"Every row": common}
        for row, keys in sorted(zip(self._rows, each, strict=True), key=lambda pair: len(pair[1])):
            bases = [title for title in earlier if _is_within(earlier[title], keys)]
            base = max(bases, key=lambda title: len(earlier[title]))
            added = self.keys(key for key in keys if key not in earlier[base])
            start = f"The keys of {_link(base[0].lower() + base[1:])}, and these:"
            yield _section(self._title(row), start, added)
            earlier[self._title(row)] = keys

    def records(self) -> Iterator[str]:
        for record in self._records:  # it grows as their own keys are written
            about = " ".join(_summary(record).split())
            yield _section(record.__name__, about, self.keys(keys_of(record)))

    def _title(self, row: type) -> str:
        return f"A row of {', '.join(self._rows[row])}"

    def _type(self, hint: Any) -> str:
        origin, parts = get_origin(hint), get_args(hint)
        if hint is checks.Status:
            return "[status](#statuses)"
        if origin is Literal:
            return _listed(parts)
        if origin in (Union, types.UnionType):
            return ", or ".join(map(self._type, parts))
        if origin is tuple and ... not in parts:
            return f"list of {len(parts)}, each {self._type(parts[0])}"
        if origin in (list, tuple):
            return f"list of {self._type(parts[0])}"
        if origin is dict:
            return "object" if parts[1] is Any else f"object of {self._type(parts[1])}"
        if hint in self._rows:
            return _link(self._title(hint), "row")
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            if hint not in self._records:
                self._records.append(hint)
            return _link(hint.__name__)
        return _JSON_TYPES[hint]


def _is_within(some: list[Key], keys: list[Key]) -> bool:
    return {key.name for key in some} <= {key.name for key in keys}


def _in_json_terms(meaning: str) -> str:
    meaning = re.sub(r"(^|\. )None\b", r"\1Null", meaning)
    return re.sub(r"\bNone\b", "null", meaning)


def _link(title: str, text: str = "") -> str:
    anchor = re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
    return f"[{text or title}](#{anchor})"


def render() -> str:
    app: Any = typer.main.get_command(make_app())
    rows = defaultdict(list)
    for name, command in COMMANDS.items():
        if command.row:
            rows[command.row_type].append(name)
    json = _Json(rows)
    return _TEMPLATE.format(
        commands="\n\n".join(_commands(app.commands)),
        shared="\n\n".join(_shared_flags(app.commands)),
        statuses=_statuses(),
        exit_codes=_exit_codes(),
        functions=_functions(),
        run=json.keys(keys_of(crosspath.Run)),
        rows="\n\n".join(json.rows()),
        records="\n\n".join(json.records()),
    )


if __name__ == "__main__":
    PAGE.write_text(render())
