"""ONNX Runtime's kernels: its optimised nodes, tied back to the ops that were exported.

The runtime drops a node's metadata, but keeps most names. So what a fused node absorbed is found
by walking the exported graph back from its outputs, as far as values that still exist.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx
from torch import fx
from torch.export import ExportedProgram

from crosspath.capture.internals import aten_cost, fx_ops
from crosspath.capture.kernel_builder import KernelBuilder, KernelTrace, SourceOp
from crosspath.capture.kernels.onnx_cost import MATMUL, MOVES, kernel_for
from crosspath.capture.kernels.onnx_profile import Ran

_MARK = '  File "<crosspath>", line {}, in op\n'
_PATTERNS = re.compile(r"\w*(Normalization|Gelu|RotaryEmbedding|HardSwish) ")


def mark_nodes(program: ExportedProgram) -> None:
    """Names do not survive translation, but a made-up frame in the stack trace does."""
    for index, node in enumerate(fx_ops.all_nodes(program.graph_module)):
        trace = node.meta.get("stack_trace") or ""
        if node.op == "call_function" and "<crosspath>" not in trace:
            node.meta["stack_trace"] = f"{trace}\n{_MARK.format(index)}"


class OnnxKernels:
    def __init__(
        self, program: ExportedProgram, exported: onnx.GraphProto, optimised: onnx.GraphProto
    ) -> None:
        self._program, self._nodes = program, fx_ops.all_nodes(program.graph_module)
        self._exported, self._optimised = exported.node, optimised.node
        self._loader = {value: i for i, node in enumerate(exported.node) for value in node.output}
        self._weights = {weight.name: weight for weight in optimised.initializer}
        self._by_name = {node.name: node for node in exported.node}
        # For each optimised node, by position, the exported nodes that it computes.
        self._absorbed: dict[int, list[int]] = defaultdict(list)
        self._absorb()

    def findings(self, ran: Sequence[Ran], in_place: Collection[str]) -> KernelTrace:
        """`in_place` names the scatters whose output is their input's own buffer."""
        positions = {node.name: i for i, node in enumerate(self._optimised)}
        findings, placed = KernelTrace(), dict[fx.Node, KernelBuilder]()
        builders: dict[int, KernelBuilder] = {}
        for step in (step for step in ran if step.name in positions):
            position = positions[step.name]
            builder = KernelBuilder(kernel_for(step, self._optimised[position], self._weights))
            if step.name in in_place:
                builder.kernel.bytes_read = sum(form.size for form in step.inputs[1:])
                builder.kernel.bytes_written = step.inputs[-1].size
            builder.code["source"] = onnx.printer.to_text(self._optimised[position]).strip() + "\n"
            held: dict[tuple[fx.Node, str], None] = {}
            for source in (self._exported[i] for i in sorted(self._absorbed[position])):
                for node in self._marked(source):
                    builder.serves.append(fx_ops.origin_of(node))
                    name = aten_cost.op_name(node.target)
                    if aten_cost.is_matmul(name) and not MATMUL.search(source.op_type):
                        if source.op_type not in MOVES:  # a step around it, such as a bias
                            held[node, source.op_type.lower()] = None
                    elif fx_ops.does_work(node):
                        held[node, name] = None
                        placed.setdefault(node, builder)
            builder.computes = [replace(fx_ops.origin_of(node), op=op) for node, op in held]
            builders[position] = builder
        findings.builders = list(builders.values())
        self._place_rewritten(placed)
        self._lend_lines(builders)
        inputs = set(self._program.graph_signature.user_inputs)
        varying = {n for n in self._nodes if n.op == "placeholder" and n.name in inputs}
        fx_ops.account_for(findings, self._nodes, placed, varying)
        findings.files["optimised.txt"] = "".join(
            onnx.printer.to_text(node).strip() + "\n" for node in self._optimised
        )
        return findings

    def _place_rewritten(self, placed: dict[fx.Node, KernelBuilder]) -> None:
        """The exporter itself merges some patterns, and keeps the mark of only one op in each."""

        def readers(node: fx.Node) -> set[KernelBuilder | None]:
            if node in placed:
                return {placed[node]}
            hidden = node.op == "call_function" and not fx_ops.computes(node)
            return set().union(*map(readers, node.users)) if hidden else {None}

        for node in reversed(self._nodes):
            if node in placed or not fx_ops.computes(node):
                continue
            found = set().union(*map(readers, node.users))
            builder = found.pop() if len(found) == 1 else None
            if "batch_norm" in aten_cost.op_name(node.target):  # into the weights before it
                builder = placed.get(fx_ops.behind_moves(node.all_input_nodes[0]))
                builder = builder if builder and MATMUL.search(builder.kernel.name) else None
            elif builder and fx_ops.is_matmul(node):
                is_free = not any(aten_cost.is_matmul(origin.op) for origin in builder.computes)
                builder = builder if is_free and MATMUL.search(builder.kernel.name) else None
            elif builder and not _PATTERNS.match(builder.kernel.name):
                builder = None
            if builder:
                placed[node] = builder
                builder.computes.insert(0, fx_ops.origin_of(node))

    def _lend_lines(self, builders: dict[int, KernelBuilder]) -> None:
        """A change of layout that the runtime added works for the node that it was added to."""
        made_by: dict[str, list[SourceOp]] = {}
        reader: dict[str, list[SourceOp]] = {}
        for position, builder in builders.items():
            if origins := builder.computes or builder.serves:
                made_by |= dict.fromkeys(self._optimised[position].output, origins)
                reader |= dict.fromkeys(self._optimised[position].input, origins)
        for position, builder in builders.items():
            node = self._optimised[position]
            beside = [*map(reader.get, node.output), *map(made_by.get, node.input)]
            if "output" in node.name.lower():
                beside.reverse()
            builder.serves = builder.serves or next(filter(None, beside), [])

    def _marked(self, source: onnx.NodeProto) -> list[fx.Node]:
        traces = "".join(p.value for p in source.metadata_props if p.key.endswith("stack_trace"))
        return [self._nodes[int(i)] for i in re.findall(r'"<crosspath>", line (\d+)', traces)]

    def _anchors(self, node: onnx.NodeProto) -> list[str]:
        """The exported values that an optimised node gives, perhaps under another name."""
        if kept := [value for value in node.output if value in self._loader]:
            return kept
        stem = re.sub(r"/.*|_(bn_)?nchwc$| with .*", "", node.name)
        if stem in self._by_name:
            return list(self._by_name[stem].output)
        return [stem] if stem in self._loader else []

    def _absorb(self) -> None:
        anchors = [self._anchors(node) for node in self._optimised]
        kept = {value for node in self._optimised for value in node.input}
        boundary = kept.union(*anchors)
        home: dict[int, int] = {}
        for position, values in enumerate(anchors):
            behind = self._behind([v for v in values if self._loader[v] not in home], boundary)
            node = self._optimised[position]
            first_matmul = next((i for i in behind if self._is_product(i)), -1)
            for index in behind:
                source = self._exported[index]
                before = index < first_matmul and source.op_type not in ("Mul", "Div")
                if source.op_type not in MOVES and (before or node.op_type in MOVES):
                    # This node cannot have done that, so it was the epilogue of an earlier one.
                    earlier = [home.get(self._loader.get(v, -1), -1) for v in source.input]
                    if max(earlier, default=-1) >= 0:
                        home[index] = max(earlier)
                        self._absorbed[max(earlier)].append(index)
                else:
                    home.setdefault(index, position)
                    self._absorbed[position].append(index)

    def _behind(self, values: list[str], boundary: set[str]) -> list[int]:
        found, pending = set[int](), [self._loader[value] for value in values]
        while pending:
            found.add(index := pending.pop())
            inputs = (v for v in self._exported[index].input if v and v not in boundary)
            pending += {self._loader[v] for v in inputs if v in self._loader} - found
        return sorted(found)

    def _is_product(self, index: int) -> bool:
        return bool(MATMUL.search(self._exported[index].op_type))
