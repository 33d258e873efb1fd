"""What one of Inductor's kernels computes and moves, read from its private scheduler nodes."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._inductor import dependencies, ir
from torch._inductor.virtualized import V

from crosspath.capture.flop_counts import UnknownSize, total
from crosspath.capture.internals import aten_cost, collective_ops, fx_ops
from crosspath.capture.kernel_builder import KernelBuilder
from crosspath.records.kernels import Kernel


@dataclass
class Scheduled:
    builder: KernelBuilder
    nodes: list[fx.Node]
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)


def library_call(step: Any) -> Scheduled | None:
    """None for a step that only unpacks or views an earlier result."""
    owner = owner_of(step.node)
    if isinstance(step.node, ir.MultiOutput) or owner is None or not fx_ops.does_work(owner):
        return None
    try:
        kernel = aten_cost.kernel_for(
            owner.target, *fx_ops.operands_of(owner), owner.meta.get("val")
        )
    except UnknownSize:
        kernel = Kernel(name=aten_cost.op_name(owner.target), kind="library")
    unpacked = [u.node for out in step.get_outputs() for u in out.users]
    results = [step, *(u for u in unpacked if isinstance(getattr(u, "node", 0), ir.MultiOutput))]
    builder = KernelBuilder(kernel, [fx_ops.origin_of(owner)])
    return Scheduled(builder, [owner], _reads([step]), _writes(results))


def generated_kernel(
    name: str, steps: Sequence[Any], language: str, arguments: Sequence[Any] = ()
) -> Scheduled:
    computed = {step: _computed_by(step) for step in steps}
    nodes = sorted(set().union(*computed.values()))
    kernel = Kernel(name=name, kind="generated", language=language)
    for matmul in filter(fx_ops.is_matmul, nodes):  # a template
        operands = fx_ops.operands_of(matmul)
        whole = aten_cost.kernel_for(matmul.target, *operands, matmul.meta.get("val"))
        kernel.low_precision = whole.low_precision
    # A C++ kernel holds several loop nests, which pass their results through memory.
    nests: dict[int, list[Any]] = {}
    for step in steps:
        fused = V.graph.scheduler.name_to_fused_node.get(step.get_name())
        nests.setdefault(id(fused) if language == "cpp" else 0, []).append(step)
    try:
        kernel.bytes_read = sum(map(_bytes_read, nests.values()))
        kernel.bytes_written = sum(map(_bytes_written, nests.values()))
        # An op in several stages, such as a split sum, has its FLOPs in the first.
        begun = {node for step in steps if not _is_later_stage(step) for node in computed[step]}
        kernel.flops = total([fx_ops.flops_of(node) for node in begun])
    except UnknownSize:
        kernel.bytes_read = kernel.bytes_written = None
    served = [owner for step in steps if (owner := owner_of(step.node))]
    named = [node for node in nodes if "convert_element_type" not in str(node.target)] or nodes
    builder = KernelBuilder(
        kernel, list(map(fx_ops.origin_with_whole, named)), list(map(fx_ops.origin_of, served))
    )
    owners = {name: owner_of(step.node) for step in steps for name in step.get_buffer_names()}
    for position, argument in enumerate(map(str, arguments)):
        if owner := owners.get(argument):
            builder.writes[position] = fx_ops.origin_of(owner)
    return Scheduled(builder, nodes, _reads(steps), _writes(steps))


def _computed_by(step: Any) -> set[fx.Node]:
    """A step's origins also list ops whose results it only loads, so the walk stops at those."""
    owner = owner_of(step.node)
    if owner is None:
        return set()
    reads, origins, loaded = _reads([step]), set(step.node.origins), _loaded_by(step)

    def is_inlined(node: fx.Node) -> bool:
        return node not in loaded and (node in origins or not fx_ops.does_work(node))

    @functools.cache
    def has_all_operands(node: fx.Node) -> bool:
        if node.op == "placeholder":
            return node.name in reads or not isinstance(node.meta.get("val"), torch.Tensor)
        operands = map(has_all_operands, node.all_input_nodes)
        return node in loaded or (is_inlined(node) and all(operands))

    # An op may have a buffer made for each operand, and each then lists the others' origins.
    is_pointwise = torch.Tag.pointwise in getattr(owner.target, "tags", ())
    pending = [n for n in owner.all_input_nodes if is_pointwise or has_all_operands(n)]
    if _scatters(step):
        pending = [node for node in pending if node is not owner.args[0]]  # an earlier step made it
    elif _is_later_stage(step):
        pending = []
    seen = {owner}
    while pending:
        if is_inlined(node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return {
        node
        for node in seen
        if fx_ops.does_work(node) and (step.is_template() or not fx_ops.is_matmul(node))
        if not collective_ops.kind_of(node.target)
    }


def _loaded_by(step: Any) -> set[fx.Node | None]:
    return {owner_of(V.graph.try_get_buffer(name)) for name in _reads([step])}


def _scatters(step: Any) -> bool:
    return isinstance(getattr(step.node, "data", None), ir.Scatter)


def _is_later_stage(step: Any) -> bool:
    return owner_of(step.node) in _loaded_by(step) and not _scatters(step)


def owner_of(buffer: Any) -> fx.Node | None:
    """The op that was being lowered when the buffer was made."""
    origins = [o for o in getattr(buffer, "origins", ()) if o.op == "call_function"]
    return max(origins, default=None)


def _reads(steps: Iterable[Any]) -> set[str]:
    return {access.name for step in steps for access in _accesses(step.read_writes.reads)}


def _writes(steps: Iterable[Any]) -> set[str]:
    return {name for step in steps for name in step.get_buffer_names()}


def _accesses(found: Iterable[Any]) -> list[Any]:
    """Without those that only keep two steps in order."""
    return [access for access in found if not isinstance(access, dependencies.WeakDep)]


def _bytes_read(steps: list[Any]) -> int:
    own = _writes(steps)
    changed = {name for step in steps for out in step.get_outputs() for name in out.get_mutations()}
    return _bytes_touched(
        (step, access)
        for step in steps
        for access in _accesses(step.read_writes.reads)
        if access.name not in own
        and not (isinstance(access, dependencies.StarDep) and access.name in changed)
    )


def _bytes_written(steps: list[Any]) -> int:
    """A result that only this kernel uses never leaves the registers."""
    names = {step.get_name() for step in steps}
    kept = {
        out.get_name()
        for step in steps
        for out in step.get_outputs()
        if out.get_mutations()
        or any(u.get_name() not in names and not u.is_weak for u in out.users)
    }
    return _bytes_touched((s, a) for s in steps for a in s.read_writes.writes if a.name in kept)


def _bytes_touched(accesses: Iterable[tuple[Any, Any]]) -> int:
    """Each buffer at most once, and a slice or a gather of it for no more than it takes."""
    touched: dict[str, int] = {}
    for access, step in {access: step for step, access in accesses}.items():
        # A buffer that was changed in place goes by a new name, which has no size of its own.
        name = V.graph.scheduler.mutation_real_name.get(access.name, access.name)
        if not isinstance(access, dependencies.MemoryDep):
            sizes = [_elements(name)]
        elif access.is_indirect():
            sizes = [size for loop in step.get_ranges() for size in loop]
        else:
            used = access.index.free_symbols
            sizes = [size for variable, size in access.ranges.items() if variable in used]
        touched[name] = touched.get(name, 0) + math.prod(map(size_hint, sizes))
    return sum(
        min(count, _elements(name)) * V.graph.get_dtype(name).itemsize
        for name, count in touched.items()
        if count
    )


def _elements(name: str) -> int:
    buffer = V.graph.try_get_buffer(name)
    if buffer and not buffer.has_tensor_output():
        return 0
    return size_hint(buffer.get_numel() if buffer else V.graph.get_numel(name))


def size_hint(size: Any) -> int:
    if not isinstance(size, int):
        env = V.graph.sizevars.shape_env
        size = size.xreplace(getattr(env, "backed_var_to_val", None) or {})
        if getattr(size, "free_symbols", None):
            raise UnknownSize
    return int(size)
