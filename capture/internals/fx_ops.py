"""The nodes of an FX graph as ops of the model."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from crosspath.base.frames import is_model_code
from crosspath.capture.internals import aten_cost
from crosspath.capture.kernel_builder import KernelTrace, SourceOp

# Under `meta["custom"]`, where export's own stack traces would leave out helper functions.
SITE = "crosspath_site"
_LONGEST_REWRITE = 6


def site_of(node: fx.Node) -> tuple[str, int] | None:
    """The model's innermost line behind a node."""
    if marked := node.meta.get("custom", {}).get(SITE):
        file, _, line = marked.rpartition(":")
        return file, int(line)
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return next(((file, int(line)) for file, line in reversed(frames) if is_model_code(file)), None)


def module_of(node: fx.Node) -> str:
    """The innermost module, named from the one that was traced."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next((path for path, _ in reversed(stack.values())), "")
    # Dynamo writes L['self']._modules['mlp'].up, and export writes model.mlp.up.
    parts = re.findall(r"\w+", re.sub(r"^(getattr\()*[LG]\[", "", path))
    return ".".join(part for part in parts[1:] if part != "_modules")


def origin_of(node: fx.Node) -> SourceOp:
    """A node that a compiler's rewrite made has no line, and takes that of one that it feeds."""
    source = node
    for _ in range(_LONGEST_REWRITE):
        if not {"stack_trace", "custom"} & source.meta.keys():
            source = next(iter(source.users), source)
    return SourceOp(aten_cost.op_name(node.target), site_of(source), module_of(source))


def origin_with_whole(node: fx.Node) -> SourceOp:
    """Inductor has `silu` as four ops, each of which still knows where it came from."""
    origin, whole = origin_of(node), node.meta.get("original_aten")
    name = aten_cost.op_name(whole).removeprefix("native_") if whole else origin.op
    if name == origin.op or aten_cost.only_copies(name) or not aten_cost.does_work(whole):
        return origin
    call = f"{node.meta.get('seq_nr')} {origin.line} {origin.module}"
    return replace(origin, part_of=(name, call))


def does_work(node: fx.Node) -> bool:
    target = node.target
    is_op = isinstance(target, torch._ops.OperatorBase) or hasattr(
        target, "_inductor_lowering_function"
    )
    value = node.meta.get("val")
    has_tensors = isinstance(value, torch.Tensor | tuple | list) or (
        value is None and getattr(getattr(target, "_schema", None), "is_mutable", False)
    )
    return node.op == "call_function" and is_op and has_tensors and aten_cost.does_work(target)


def computes(node: fx.Node) -> bool:
    """Copies, casts and fills are work that a compiler may rightly do away with."""
    name = aten_cost.op_name(node.target)
    # Its arguments are the input, the rate, and whether it is training.
    drops_nothing = name.rstrip("_").endswith("dropout") and not all(node.args[1:3])
    return does_work(node) and not (aten_cost.only_copies(name) or drops_nothing)


def is_matmul(node: fx.Node) -> bool:
    return aten_cost.is_matmul(aten_cost.op_name(node.target))


def flops_of(node: fx.Node) -> int | None:
    return aten_cost.flops(node.target, *operands_of(node), node.meta.get("val"))


def operands_of(node: fx.Node) -> tuple[Any, Any]:
    """Its arguments and keyword arguments, as fake tensors."""
    return fx.node.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))


def behind_moves(node: fx.Node) -> fx.Node:
    """The node whose values this one only views, copies or casts."""
    while node.op == "call_function" and not computes(node) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return node


def all_nodes(graph: fx.GraphModule) -> list[fx.Node]:
    """Those in branches and loops too."""
    modules = (module for module in graph.modules() if isinstance(module, fx.GraphModule))
    return [node for module in modules for node in module.graph.nodes]


def account_for(
    findings: KernelTrace,
    nodes: Iterable[fx.Node],
    placed: Collection[fx.Node],
    inputs: Collection[fx.Node],
) -> None:
    """Counts each computing op as placed, folded or unplaced. `inputs` are not constants."""
    varies = set(inputs)
    for node in nodes:
        if varies.intersection(node.all_input_nodes):
            varies.add(node)
        if computes(node) and node in placed:
            findings.placed += 1
        elif computes(node) and (node.users or node.is_impure()):
            (findings.unplaced if node in varies else findings.folded).append(origin_of(node))
