"""Where in the model something happens: its line, function, statement and module."""

import ast
import linecache
import sys
import traceback
from dataclasses import dataclass
from functools import lru_cache

from torch import nn

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Site:
    function: str
    source: str
    # Rebuilt from the syntax tree, so spacing, quotes, comments and line breaks do not count.
    statement: str
    statement_line: int


def site_at(file: str, line: int, function: str) -> Site:
    """`function` is the name to fall back on when the source cannot be read."""
    linecache.checkcache(file)
    source = linecache.getline(file, line).strip()
    around = nodes_around(file, line)
    scopes = [node.name for node in around if isinstance(node, _SCOPES)]
    statement = next((node for node in reversed(around) if isinstance(node, ast.stmt)), None)
    if statement is None:
        return Site(function, source, source, line)
    return Site(".".join(scopes) or function, source, _heading(statement), statement.lineno)


def nodes_around(file: str, line: int) -> list[ast.AST]:
    """The statements that hold a line, outermost first."""
    node: ast.AST | None = _parse("".join(linecache.getlines(file)))
    around = []
    while node := node and _child_at(node, line):
        around.append(node)
    return around


def function_around(file: str, line: int) -> ast.FunctionDef | None:
    around = reversed(nodes_around(file, line))
    return next((node for node in around if isinstance(node, ast.FunctionDef)), None)


@lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module | None:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return None


def _child_at(node: ast.AST, line: int) -> ast.AST | None:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.match_case):
            if found := _child_at(child, line):
                return found
        elif isinstance(child, ast.stmt | ast.ExceptHandler):
            first = min(part.lineno for part in (child, *getattr(child, "decorator_list", ())))
            # In `if x: y` the body starts on the heading's line, and the line is the heading's.
            on_heading = getattr(node, "lineno", None) == line
            if first <= line <= (child.end_lineno or first) and not on_heading:
                return child
    return None


def _heading(statement: ast.stmt) -> str:
    """A simple statement whole, and a compound one without its body."""
    lines = ast.unparse(statement).splitlines()
    return next(line for line in lines if not line.startswith("@"))


class RunningModule:
    def __init__(self, root: nn.Module) -> None:
        self._names = {id(module): name for name, module in root.named_modules()}

    def __call__(self) -> str:
        """The innermost one's name. The model itself is ""."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        running = (f.f_locals.get("self") for f in frames if f.f_code.co_name == "_call_impl")
        return next((self._names[id(m)] for m in running if id(m) in self._names), "")
