"""The arguments of one of Inductor's kernels, under the names that the model's author knows."""

import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._inductor.virtualized import V

from crosspath.capture.flop_counts import UnknownSize
from crosspath.capture.internals import aten_cost
from crosspath.capture.internals.inductor_schedule import owner_of, size_hint
from crosspath.records.kernels import Argument

# Dynamo writes self.gate.weight as l_self_modules_gate_parameters_weight_.
_DYNAMOS_WORDS = re.compile(r"^[lg]_(self_)?|(?<![a-z])(modules|parameters|buffers)_|_$", re.I)
_AOT_INPUT = re.compile(r"arg(\d+)_1|primals_(\d+)")
# The name and the shape of each input of a graph that Dynamo made.
GraphInputs = list[tuple[str, list[str]]]


def inputs_of(graph: fx.GraphModule) -> GraphInputs:
    return [
        (_DYNAMOS_WORDS.sub("", node.name), _shape(node.meta.get("example_value")))
        for node in graph.graph.find_nodes(op="placeholder")
    ]


def described(arguments: Sequence[Any], inputs: GraphInputs) -> list[Argument] | None:
    """None if one is neither a buffer nor a size, as a workspace is."""
    try:
        return [_described(each, inputs) for each in arguments]
    except (UnknownSize, LookupError, NotImplementedError):
        return None


def _described(given: Any, inputs: GraphInputs) -> Argument:
    graph, name = V.graph, str(given)
    size = getattr(given, "inner_expr", graph.graph_inputs.get(name, given))
    if name.isdecimal() or isinstance(size, int | sympy.Expr):
        return Argument("size", value=int(name) if name.isdecimal() else size_hint(size))
    buffer = graph.try_get_buffer(name)
    if buffer is None:
        symbols = {str(symbol): symbol for symbol in graph.sizevars.shape_env.var_to_range}
        return Argument("size", value=size_hint(symbols[name]))
    layout = buffer.get_layout()
    if name not in graph.graph_inputs:
        owner = owner_of(buffer)
        name = aten_cost.op_name(owner.target).strip("_") if owner else "constant"
    elif found := _AOT_INPUT.fullmatch(name):
        index = int(found[1]) if found[1] else int(found[2]) - 1
        # AOTAutograd drops an input that is given twice, which moves those after it.
        if index < len(inputs) and inputs[index][1] == list(map(str, layout.size)):
            name = inputs[index][0]
    dtype = str(layout.dtype).removeprefix("torch.")
    return Argument(name, dtype, [*map(size_hint, layout.size)], [*map(size_hint, layout.stride)])


def _shape(value: Any) -> list[str]:
    return list(map(str, value.shape)) if isinstance(value, torch.Tensor) else []
