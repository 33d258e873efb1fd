"""Makes a model return its intermediate values too, in plain Python that any compiler can trace."""

import ast
import inspect
import textwrap
import types
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.base.frames import calling_site, is_model_code

_TAP, _RESULT = "_crosspath_tap", "_crosspath_result"
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr)


@dataclass(frozen=True)
class Place:
    module: str
    # What is watched: "its input", "its output", or a variable.
    value: str
    site: tuple[str, int] | None = None


class Taps:
    """The model then returns {"taps": {name: tensor}, "result": what it returned before}."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._values: dict[str, Tensor] = {}
        self._counts: dict[str, int] = {}
        self._places: dict[str, Place] = {}
        # Filled in by eager calls alone: the module and the line that called each module.
        self._callers: dict[str, Place] = {}
        self._running: list[str] = []
        self.notes_callers = True

    def place_of(self, tap: str) -> Place:
        return self._places[tap.partition("#")[0]]

    def caller_of(self, tap: str) -> Place | None:
        return self._callers.get(tap.rpartition(".")[0])

    def watch_modules(self) -> None:
        for name, module in self._root.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                keys = [self._key(Place(name, f"its {side}")) for side in ("input", "output")]
                module.register_forward_pre_hook(partial(self._enter, keys[0]), with_kwargs=True)
                module.register_forward_hook(partial(self._leave, keys[1]))
        self._wrap_root()

    def watch_lines(self, name: str) -> bool:
        """Rewrites the module's `forward`. False if that is not source of the model's own."""
        module = self._root.get_submodule(name)
        function = inspect.unwrap(type(module).forward)
        code = getattr(function, "__code__", None)
        if code is None or not is_model_code(code.co_filename) or not code.co_argcount:
            return False
        try:
            source = inspect.getsource(code)
        except OSError:
            return False

        def key(line: int, variable: str) -> str:
            return self._key(Place(name, variable, (code.co_filename, line)))

        def tap(owner: nn.Module, key: str, value: Any) -> None:
            if owner is module:
                self._record(key, value)

        function.__code__ = _rewritten(code, source, key)
        function.__globals__[_TAP] = tap
        self._wrap_root()
        return True

    def _key(self, place: Place) -> str:
        key = str(len(self._places))
        self._places[key] = place
        return key

    def _wrap_root(self) -> None:
        def start(*_: Any) -> None:
            self._values, self._counts = {}, {}

        def finish(module: nn.Module, args: Any, output: Any) -> dict[str, Any]:
            return {"taps": self._values, "result": output}

        self._root.register_forward_pre_hook(start)
        self._root.register_forward_hook(finish)

    def _enter(self, key: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._note_caller(key)
        if self.notes_callers:
            self._running.append(self._places[key].module)
        self._record(key, (args, kwargs))

    def _leave(self, key: str, module: nn.Module, args: Any, output: Any) -> None:
        if self.notes_callers:
            self._running.pop()
        self._note_caller(key)
        self._record(key, output)

    def _note_caller(self, key: str) -> None:
        if self.notes_callers:
            caller = Place(self._running[-1] if self._running else "", "", calling_site())
            self._callers[f"{key}#{self._counts.get(key, 0)}"] = caller

    def _record(self, key: str, value: Any) -> None:
        turn = self._counts.get(key, 0)
        self._counts[key] = turn + 1
        for index, tensor in enumerate(_tensors(value)):
            self._values[f"{key}#{turn}.{index}"] = tensor.detach().clone()


def _tensors(value: Any) -> list[Tensor]:
    """Simple enough for Dynamo to trace."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


class _Tapping(ast.NodeTransformer):
    """Follows each statement with a tap on the variables that it wrote."""

    def __init__(self, code: types.CodeType, key: Any) -> None:
        self._owner, self._locals = code.co_varnames[0], {*code.co_varnames, *code.co_cellvars}
        self._key = key

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef):
            return node
        if isinstance(node, ast.Return) and node.value:
            kept = ast.Assign([ast.Name(_RESULT, ast.Store())], node.value)
            returned = ast.Return(ast.Name(_RESULT, ast.Load()))
            made = [kept, self._tap(node, _RESULT, "the value returned"), returned]
            return [ast.copy_location(statement, node) for statement in made]
        if isinstance(node, _SIMPLE) and node.value:
            targets = getattr(node, "targets", None) or [getattr(node, "target", node.value)]
            names = {name: None for target in targets for name in _written(target)}
            return [node, *(self._tap(node, n, f"`{n}`") for n in names if n in self._locals)]
        return self.generic_visit(node)

    def _tap(self, at: ast.stmt, variable: str, label: str) -> ast.stmt:
        made = ast.parse(f"{_TAP}({self._owner}, {self._key(at.lineno, label)!r}, {variable})")
        for node in ast.walk(made.body[0]):
            ast.copy_location(node, at)
        return made.body[0]


def _written(target: ast.AST) -> list[str]:
    """`x` for `x = …`, and also for `x[0] = …` and `x.mul_(2)`."""
    match target:
        case ast.Name(name):
            return [name]
        case ast.Tuple(items) | ast.List(items):
            return [name for item in items for name in _written(item)]
        case ast.Subscript(inner) | ast.Starred(inner) | ast.Call(ast.Attribute(inner)):
            return _written(inner)
    return []


def _rewritten(code: types.CodeType, source: str, key: Any) -> types.CodeType:
    """Compiled inside a function and a class, to keep its closure and private names."""
    is_indented = source[:1].isspace()
    tree = ast.parse(f"if 1:\n{source}" if is_indented else textwrap.dedent(source))
    function = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    ast.increment_lineno(function, code.co_firstlineno - 1 - is_indented)
    function.decorator_list = []
    _Tapping(code, key).generic_visit(function)
    owner = ["_", *code.co_qualname.split(".")][-2]
    free = ", ".join(name for name in code.co_freevars if name != "__class__")
    shell = ast.parse(f"def shell({free}):\n class {owner if owner.isidentifier() else '_'}: pass")
    next(node for node in ast.walk(shell) if isinstance(node, ast.ClassDef)).body = [function]
    made = compile(ast.fix_missing_locations(shell), code.co_filename, "exec")
    for _ in range(3):  # the shell, the class and the function
        made = [c for c in made.co_consts if isinstance(c, types.CodeType)][-1]
    return made
