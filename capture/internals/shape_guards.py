"""What `torch.export` assumed of its inputs' sizes. Only its private ShapeEnv holds all of it."""

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import sympy
import torch
from torch import Tensor
from torch.utils._sympy.printers import PythonPrinter

from crosspath.base.frames import is_model_code, short_path

# The printer names these, and a loader may have no torch.
_WITHOUT_TORCH = {"torch.sym_float": "float", "torch._sym_sqrt": "math.sqrt"}
_UNBOUNDED = 2**62


@dataclass(frozen=True)
class Guard:
    # Python, in which `{1}` stands for the second input: "{1}.shape[0] <= 32".
    text: str
    # "fixed"     an axis that was to stay open has one size
    # "equal"     an axis follows from others
    # "branch"    the model's own code tested it
    # "op"        an op or a compiler needs it
    # "excluded"  an op or a compiler left out single sizes, mostly to know a tensor's strides
    kind: Literal["fixed", "equal", "branch", "op", "excluded"]
    # For a fixed axis, the model's line, if that took its size for a plain number.
    site: str | None = None


class _Printer(PythonPrinter):
    def __init__(self, names: dict[sympy.Symbol, str]) -> None:
        super().__init__()
        self._names = names

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self._names[symbol]

    def _print_Not(self, negation: sympy.Not) -> str:
        return f"not ({self._print(negation.args[0])})"

    def text_of(self, expression: sympy.Basic) -> str:
        text = self.doprint(expression)
        for name, plain in _WITHOUT_TORCH.items():
            text = text.replace(name, plain)
        return text


def guards_on(traced: Sequence[Tensor], dynamic_dims: Sequence[Sequence[int]]) -> list[Guard]:
    """`traced` are a program's fake inputs. Decomposing and compiling it add further guards.

    Export also takes every open size to be at least 2, and keeps no guard for that.
    """
    sizes: dict[str, Any] = {
        f"{{{position}}}.shape[{axis}]": tensor.shape[axis]
        for position, (tensor, axes) in enumerate(zip(traced, dynamic_dims, strict=True))
        for axis in axes
    }
    nodes = {name: size.node for name, size in sizes.items() if isinstance(size, torch.SymInt)}
    names = {node._expr: name for name, node in reversed(nodes.items())}
    printer, guards = _Printer(names), []
    for name, size in sizes.items():
        value = nodes[name].expr if name in nodes else sympy.Integer(size)
        if value.is_number:
            guards.append(Guard(f"{name} == {value}", "fixed", _fixed_at(nodes.get(name))))
        elif (text := printer.text_of(value)) != name:
            guards.append(Guard(f"{name} == {text}", "equal"))
    if not nodes:
        return guards
    shape_env: Any = next(iter(nodes.values())).shape_env
    found: dict[str, Guard] = {}
    for condition, site in _conditions(shape_env):
        condition = shape_env.replace(condition)
        if not condition.free_symbols or not condition.free_symbols <= names.keys():
            continue
        text = printer.text_of(condition.canonical if condition.is_Relational else condition)
        if isinstance(site, traceback.FrameSummary) and is_model_code(site.filename):
            found[text] = Guard(text, "branch")
        elif text not in found:
            found[text] = Guard(text, "excluded" if isinstance(condition, sympy.Ne) else "op")
    return guards + list(found.values())


def _fixed_at(node: Any) -> str | None:
    place = node and node.shape_env.replacements_slocs.get(node._expr)
    frame = place and place.framework_loc
    if not isinstance(frame, traceback.FrameSummary) or not is_model_code(frame.filename):
        return None
    return f"{short_path(frame.filename)}:{frame.lineno}"


def _conditions(shape_env: Any) -> Iterator[tuple[Any, Any]]:
    """Each with the frame that asked for it, if that is known."""
    for guard in shape_env.guards:
        yield guard.expr, guard.sloc.framework_loc
    for checks in shape_env.deferred_runtime_asserts.values():
        yield from ((check.expr, None) for check in checks)
    for symbol, bounds in shape_env.var_to_range.items():
        if symbol.is_integer and bounds.lower > 2:
            yield sympy.Ge(symbol, bounds.lower), None
        if symbol.is_integer and bounds.upper < _UNBOUNDED:
            yield sympy.Le(symbol, bounds.upper), None
