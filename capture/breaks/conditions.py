"""What decides whether a line inside a library is reached, read from the library's source."""

import ast
import functools
import linecache
import re
from collections.abc import Iterator, Sequence
from traceback import FrameSummary

from crosspath.base.frames import is_model_code, library_of, short_path
from crosspath.capture.sites import function_around, nodes_around, site_at
from crosspath.records.breaks import Condition

_DRAW = re.compile(r"\b(torch\.(rand\w*|bernoulli|multinomial)|(np\.|numpy\.)?random\.\w+)(?=\()")
# A test, and the outcome of it that would lead away from the line.
_Test = tuple[ast.expr, bool]


def conditions_of(frames: Sequence[FrameSummary]) -> tuple[Condition, ...]:
    """The nearest first, out to the user's own code."""
    found: dict[str, Condition] = {}
    inner = None
    for frame in reversed(frames):
        file, line = frame.filename, frame.lineno or 0
        if is_model_code(file) and not library_of(file):
            break
        is_layer = "/torch/nn/modules/" in file and not file.endswith("/module.py")
        # A function that has resumed leaves a frame behind, at the line of an earlier break.
        if (is_layer or is_model_code(file)) and function_around(file, line) is not inner:
            inner = function_around(file, line)
            for condition in _conditions_at(file, line):
                is_draw = condition.kind == "random-draw"
                found.setdefault(condition.kind if is_draw else condition.name, condition)
    return tuple(found.values())


@functools.lru_cache(maxsize=1024)
def _conditions_at(file: str, line: int) -> list[Condition]:
    around, function = nodes_around(file, line), function_around(file, line)
    if function is None:
        return []
    tests, lines = list(_tests_before(around, line)), [line]
    if isinstance(branch := around[-1], ast.If):
        # The line is a test: its earlier operands and its variables decide if it meets a tensor.
        if isinstance(branch.test, ast.BoolOp):
            ends_it = isinstance(branch.test.op, ast.Or)
            tests[:0] = [(operand, ends_it) for operand in branch.test.values[:-1]]
        for assignment in _assignments(function, branch.test, line):
            tests += _tests_before(nodes_around(file, assignment.lineno), assignment.lineno)
            feeding = _assignments(function, assignment.value, assignment.lineno)
            lines += [each.lineno for each in (assignment, *feeding)]
    where, found = (short_path(file), site_at(file, line, "").function), []
    for number in lines:
        if draw := _DRAW.search(linecache.getline(file, number)):
            found.append(Condition("random-draw", draw[0], *where))
    parameters = [each.arg for each in (*function.args.args, *function.args.kwonlyargs)]
    for name, off in (switch for test in tests for switch in _switches(*test)):
        if name == "self.training":
            found.append(Condition("training-mode", name, *where, off))
        elif name.startswith("self.config."):
            found.append(Condition("config-field", name, *where, off))
        elif name.startswith("self."):
            found.append(Condition("attribute", name, *where, off))
        elif name in parameters:
            found.append(Condition("argument", name, *where, off))
    return found


def _tests_before(around: Sequence[ast.AST], line: int) -> Iterator[_Test]:
    """Those of the branches that hold the line, and of the early returns above it."""
    for node in reversed(around):
        if isinstance(node, ast.If) and line >= node.body[0].lineno > node.lineno:
            yield node.test, line > (node.body[-1].end_lineno or 0)
        if isinstance(node, ast.FunctionDef):
            for above in (each for each in node.body if (each.end_lineno or 0) < line):
                if isinstance(above, ast.If) and isinstance(above.body[-1], ast.Return):
                    yield above.test, True
            return


def _assignments(function: ast.AST, value: ast.expr, line: int) -> list[ast.Assign]:
    """Those above `line` to a variable that `value` reads."""
    read = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
    return [
        node
        for node in ast.walk(function)
        if isinstance(node, ast.Assign)
        and node.lineno < line
        and any(getattr(target, "id", None) in read for target in node.targets)
    ]


def _switches(test: ast.expr, wanted: bool) -> Iterator[tuple[str, str | None]]:
    """What a test reads, each with a value that pushes it to `wanted`, if the source shows one."""
    match test:
        case ast.BoolOp(values=operands):
            for operand in operands:
                yield from _switches(operand, wanted)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            yield from _switches(operand, not wanted)
        case ast.Compare(left=left, ops=[op], comparators=[ast.Constant(value=value)]):
            # What the comparison gives once its two sides are equal.
            if_equal = isinstance(op, ast.Is | ast.Eq | ast.LtE | ast.GtE)
            if name := _dotted(left):
                yield name, repr(value) if if_equal == wanted and not value else None
        case _ if name := _dotted(test):
            yield name, repr(wanted)


def _dotted(node: ast.expr) -> str | None:
    match node:
        case ast.Name(id=name):
            return name
        case (
            ast.Attribute(value=owner, attr=name)
            | ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(str() as name), *_])
        ):
            return (start := _dotted(owner)) and f"{start}.{name}"
    return None
