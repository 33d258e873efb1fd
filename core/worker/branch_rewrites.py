"""Other ways to write a branch on a tensor's value, and putting one into the running code."""

import ast
import contextlib
import copy
import gc
import linecache
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import CodeType, FunctionType

import torch

Site = tuple[str, int]
# The kind of obstacle, its condition, the new statement, and how many statements that replaces.
Rewrite = tuple[str, ast.expr, str, int]
_CHECK = "torch._assert_async({})"
# Each file as it has been rewritten so far. Its lines keep their numbers.
_TREES: dict[str, ast.Module] = {}


def rewrites_of(site: Site) -> Iterator[tuple[str, str, str, AbstractContextManager[None]]]:
    """The kind of obstacle, its condition, the lines to write instead, and a way to try those."""
    file, line = site
    with contextlib.suppress(SyntaxError):
        _TREES.setdefault(file, ast.parse("".join(linecache.getlines(file))))
    for attempt in (_as_a_selection, _as_a_check):
        tree = copy.deepcopy(_TREES.get(file, ast.Module([], [])))
        for block, at in _statements_at(tree, line):
            if made := attempt(block[at], block[at + 1 :]):
                kind, test, text, count = made
                old = block[at]
                new = ast.parse(text).body
                for node in (node for statement in new for node in ast.walk(statement)):
                    ast.copy_location(node, old)
                block[at : at + count] = new
                yield kind, ast.unparse(test), text, _running(file, tree)


def _statements_at(tree: ast.Module, line: int) -> Iterator[tuple[list[ast.stmt], int]]:
    for node in ast.walk(tree):
        for block in (getattr(node, name, None) for name in ("body", "orelse")):
            for at, statement in enumerate(block if isinstance(block, list) else ()):
                head = statement.test if isinstance(statement, ast.If) else statement
                is_simple = head is not statement or not hasattr(statement, "body")
                if is_simple and statement.lineno <= line <= (head.end_lineno or 0):
                    yield block, at  # type: ignore[misc]
                    return


def _as_a_selection(statement: ast.stmt, rest: list[ast.stmt]) -> Rewrite | None:
    """Both sides are computed."""
    if not isinstance(statement, ast.If):
        choice = next((n for n in ast.walk(statement) if isinstance(n, ast.IfExp)), None)
        if choice is None:
            return None
        old, new = ast.unparse(choice), _where(choice.test, choice.body, choice.orelse)
        return "branch", choice.test, ast.unparse(statement).replace(old, new), 1
    (first, *more), others = statement.body, statement.orelse
    if more or others[1:]:
        return None
    if isinstance(first, ast.Return) and first.value:
        other = next(iter(others or rest), None)
        if isinstance(other, ast.Return) and other.value:
            chosen = _where(statement.test, first.value, other.value)
            return "branch", statement.test, f"return {chosen}", 1 if others else 2
    if one := _assignment(first):
        other_side = _assignment(others[0]) if others else (one[0], one[0])
        if other_side and ast.unparse(other_side[0]) == ast.unparse(one[0]):
            chosen = _where(statement.test, one[1], other_side[1])
            return "branch", statement.test, f"{ast.unparse(one[0])} = {chosen}", 1
    return None


def _as_a_check(statement: ast.stmt, rest: list[ast.stmt]) -> Rewrite | None:
    """For a condition that only ever raises."""
    if isinstance(statement, ast.Assert):
        return "check", statement.test, _CHECK.format(_tensor(statement.test)), 1
    if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Raise):
        holds = _tensor(ast.UnaryOp(ast.Not(), statement.test))
        return None if statement.orelse else ("check", statement.test, _CHECK.format(holds), 1)
    return None


def _assignment(statement: ast.stmt) -> tuple[ast.expr, ast.expr] | None:
    if isinstance(statement, ast.AugAssign):
        return statement.target, ast.BinOp(statement.target, statement.op, statement.value)
    if isinstance(statement, ast.Assign) and not statement.targets[1:]:
        return statement.targets[0], statement.value
    return None


def _where(test: ast.expr, first: ast.expr, second: ast.expr) -> str:
    return f"torch.where({_tensor(test)}, {ast.unparse(first)}, {ast.unparse(second)})"


def _tensor(test: ast.expr) -> str:
    """The condition without what would make a Python value of it."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        inner = test.operand
        if isinstance(inner, ast.UnaryOp) and isinstance(inner.op, ast.Not):
            return _tensor(inner.operand)
        return f"torch.logical_not({_tensor(inner)})"
    if isinstance(test, ast.BoolOp):
        sign = " & " if isinstance(test.op, ast.And) else " | "
        return sign.join(f"({_tensor(value)})" for value in test.values)
    return ast.unparse(test).replace(".item()", "")


@contextlib.contextmanager
def _running(file: str, tree: ast.Module) -> Iterator[None]:
    """The file's functions get their code from `tree`."""
    codes = {_key(code): code for code in _codes_in(compile(tree, file, "exec"))}
    functions = (each for each in gc.get_objects() if type(each) is FunctionType)
    before = {f: f.__code__ for f in functions if f.__code__.co_filename == file}
    earlier, _TREES[file] = _TREES[file], tree
    for function, code in before.items():
        new = codes.get(_key(code), code)
        function.__code__ = new if new.co_freevars == code.co_freevars else code
        function.__globals__.setdefault("torch", torch)
    try:
        yield
    finally:
        _TREES[file] = earlier
        for function, code in before.items():
            function.__code__ = code


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_qualname, code.co_firstlineno


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield inner
        yield from _codes_in(inner)
