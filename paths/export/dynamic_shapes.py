"""How a sequence of calls varies, for the paths that compile for given shapes."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor
from torch.export import ExportedProgram

from crosspath.base.files import build_once
from crosspath.capture.internals.shape_guards import Guard, guards_on
from crosspath.models.workload.module_state import SCALARS
from crosspath.models.workload.tree import form
from crosspath.paths.contract import Inputs, Target, Unsupported, Workload
from crosspath.paths.export.flatten import Signature

Axes = list[list[int]]
Shapes = Sequence[Sequence[int]]


def require_dynamic_axes(workload: Workload) -> Axes:
    axes = workload.dynamic_axes()
    if axes is None:
        raise Unsupported("the calls differ in their number of tensors or of dimensions")
    if not any(axes):
        raise Unsupported("no axis of any input changes over the calls")
    return axes


def best_example(workload: Workload, axes: Axes) -> Inputs:
    """The first call with the fewest open axes of size 0 or 1, which export would fix for good."""

    def too_small(call: Inputs) -> int:
        sizes = (t.shape[axis] for t, own in zip(call.tensors(), axes, strict=True) for axis in own)
        return sum(size < 2 for size in sizes)

    return min(workload.calls, key=too_small)


def input_signature(workload: Workload, inputs: Inputs) -> dict[str, str]:
    """All that a static graph depends on: each tensor's dtype and shape, each other value."""
    named = workload.named_inputs(inputs)
    return {name: form(leaf) for name, leaf in named if isinstance(leaf, (Tensor, *SCALARS))}


def first_difference(before: dict[str, str], now: dict[str, str]) -> str | None:
    changed = (f"{name} is now {new}" for name, new in now.items() if before.get(name) != new)
    return next(changed, None) if before else None


def shapes_of(inputs: Inputs) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in inputs.tensors())


def evaluate(text: str, shapes: Shapes) -> Any:
    """The value of a guard's text, or of a part of it."""
    return eval(_code(text), {"math": math, "shapes": shapes})


def holds(guard: Guard, shapes: Shapes) -> bool:
    try:
        return bool(evaluate(guard.text, shapes))
    except ZeroDivisionError:
        return False


@functools.cache
def _code(text: str) -> Any:
    return compile(re.sub(r"\{(\d+)}\.shape", r"shapes[\1]", text), "<guard>", "eval")


class AcceptedShapes:
    """The inputs that an exported graph takes. `check` refuses others, saying why."""

    def __init__(
        self,
        workload: Workload,
        target: Target,
        example: Inputs,
        program: ExportedProgram,
        signature: Signature,
        axes: Axes | None,
    ) -> None:
        self._workload, self._example = workload, example
        self._names, self._fixed_by = workload.input_names(example), signature.fixed_by
        self._axes = axes or [[] for _ in self._names]
        # Other commands show what the bare graph does past a branch.
        self._refused = ("fixed", "equal", "branch") if target.for_export else ("fixed",)
        placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        user_inputs = program.graph_signature.user_inputs[: len(self._names)]
        self._traced = [placeholders[str(name)].meta["val"] for name in user_inputs]
        self.read_guards()

    def read_guards(self) -> None:
        """Again after decomposing or compiling the program, which assumes more."""
        self.guards = guards_on(self._traced, self._axes)

    def build_once(self, file: Path, make: Callable[[Path], object]) -> Path:
        """The guards are kept with the file, for a worker that finds it made."""

        def make_with_guards(new: Path) -> None:
            make(new)
            self.read_guards()
            new.with_name("guards.json").write_bytes(msgspec.json.encode(self.guards))

        kept = build_once(file, make_with_guards).with_name("guards.json")
        self.guards = msgspec.json.decode(kept.read_bytes(), type=list[Guard])
        return file

    def check(self, inputs: Inputs) -> None:
        if self._workload.input_names(inputs) != self._names:
            raise Unsupported(f"the graph takes exactly these tensors: {', '.join(self._names)}")
        pairs = zip(inputs.tensors(), self._example.tensors(), strict=True)
        for name, axes, (given, like) in zip(self._names, self._axes, pairs, strict=True):
            if (given.dtype, given.ndim) != (like.dtype, like.ndim):
                raise Unsupported(f"refused: the graph takes {name} as {form(like)}")
            for axis, size in enumerate(like.shape):
                if axis not in axes and given.shape[axis] != size:
                    raise Unsupported(f"refused: it needs {name}.shape[{axis}] = {size}")
        for guard in self.guards:
            if guard.kind in self._refused and not holds(guard, shapes_of(inputs)):
                raise Unsupported(self._why(guard))

    def _why(self, guard: Guard) -> str:
        text = guard.text.format(*self._names)
        if guard.kind != "fixed":
            return f"the graph holds only if {text}"
        baked = f"export baked in {text.replace('==', '=')}"
        for (position, axis), op in self._fixed_by.items():
            if guard.text.startswith(f"{{{position}}}.shape[{axis}] "):
                return f"{baked}, while it traced {op}"
        return f"{baked}, at {guard.site}" if guard.site else baked
