"""XLA's kernels: the instructions of its optimised program, tied to the ops that were lowered."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import fx

from crosspath.capture.internals import aten_cost, fx_ops
from crosspath.capture.kernel_builder import KernelBuilder, KernelTrace, SourceOp
from crosspath.capture.kernels import hlo_cost, hlo_text, matching
from crosspath.capture.kernels.hlo_text import NO_WORK, Instruction
from crosspath.capture.kernels.launches import Launch
from crosspath.records.kernels import Kernel

_LIBRARIES = {"cublas": "cuBLAS", "cudnn": "cuDNN", "onednn": "oneDNN", "ynn": "YNNPACK"}
_EPILOGUE = re.compile(r'"epilogue":"(?!DEFAULT)|"beta":[1-9]|convBiasActivation')

_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_LIBRARIES |= {"xnn": "XNNPACK", "cub": "CUB", "lapack": "LAPACK"}


class HloKernels:
    """The lowering ran each of the graph's nodes in a scope of its name, which XLA keeps."""

    def __init__(self, text: str, graph: fx.GraphModule) -> None:
        self._text, self._nodes = text, fx_ops.all_nodes(graph)
        self._by_name = {node.name: node for node in reversed(self._nodes)}
        self._home: dict[fx.Node, KernelBuilder] = {}
        entry = hlo_text.parse(text)
        self._builders = {
            i: self._builder(i) for i in entry.instructions if i.opcode not in NO_WORK
        }
        self._place_unnamed_products()
        self._place_merged_products()
        self._place_epilogues()
        for instruction, builder in reversed(self._builders.items()):
            builder.serves = builder.serves or next(self._users_ops(instruction), [])

    def on_gpu(self, launches: Sequence[Launch]) -> KernelTrace:
        symbols = list(map(_symbol, self._builders))
        return self._completed(matching.by_names(list(self._builders.values()), symbols, launches))

    def on_cpu(self, milliseconds: dict[str, float]) -> KernelTrace:
        for instruction, builder in self._builders.items():
            builder.kernel.time_ms = milliseconds.get(instruction.name)
        return self.untimed()

    def untimed(self) -> KernelTrace:
        return self._completed(KernelTrace(list(self._builders.values())))

    def _completed(self, findings: KernelTrace) -> KernelTrace:
        listed = set(findings.builders)
        placed = {node for node, builder in self._home.items() if builder in listed}
        inputs = {node for node in self._nodes if node.op == "placeholder"}
        fx_ops.account_for(findings, self._nodes, placed, inputs)
        findings.files["module.hlo"] = hlo_text.stable(self._text)
        return findings

    def _builder(self, instruction: Instruction) -> KernelBuilder:
        read, written = hlo_cost.traffic(instruction)
        kernel = Kernel(name=instruction.name, kind="generated", language="hlo")
        kernel.bytes_read, kernel.bytes_written = read, written
        kernel.flops, kernel.library = hlo_cost.flops(instruction), _library(instruction)
        if exchanges := exchanges_in(instruction):
            kernel.library, kernel.flops = "XLA collectives", None
        if kernel.library:
            kernel.kind = "library"
        elif instruction.opcode in ("copy", "copy-start", "copy-done"):
            kernel.kind = "copy"
        builder = KernelBuilder(kernel, code={"source": _source(instruction)}, exchanges=exchanges)
        members = list(_members(instruction))
        if any(map(_multiplies, members)):
            kernel.low_precision = hlo_cost.reads_low_precision(instruction)
        kernel.backward = any("transpose(jvp(" in _scope(member) for member in members)
        held: dict[tuple[fx.Node, str], None] = {}
        for member in members:
            node = self._node_of(member)
            if node is None and hlo_cost.is_matmul(member):
                node = self._matmul_finished_after(instruction)
            if node and member.opcode not in NO_WORK:
                builder.serves.append(fx_ops.origin_of(node))
                if op := self._op_computed(member, node, builder):
                    held[node, op] = None
        builder.computes = [replace(fx_ops.origin_of(node), op=op) for node, op in held]
        return builder

    def _op_computed(
        self, member: Instruction, node: fx.Node, builder: KernelBuilder
    ) -> str | None:
        """The node's op, or XLA's own name for a step around a matmul, such as adding a bias."""
        name = aten_cost.op_name(node.target)
        if not fx_ops.does_work(node):
            return None
        if aten_cost.is_matmul(name):
            if not _multiplies(member):
                return None if member.opcode in hlo_cost.MOVES else member.opcode
        elif member.opcode in ("broadcast", "convert") and fx_ops.computes(node):
            return None
        self._home.setdefault(node, builder)
        return name

    def _node_of(self, member: Instruction) -> fx.Node | None:
        scopes = (re.sub(r"^(transpose\(|jvp\()+|\)+$", "", s) for s in _scope(member).split("/"))
        return next(
            (self._by_name[s] for s in reversed(list(scopes)[:-1]) if s in self._by_name), None
        )

    def _matmul_finished_after(self, instruction: Instruction) -> fx.Node | None:
        """A matmul that XLA rewrote has no scope, but a scaling or a bias after it still has."""
        nodes = (self._node_of(step) for step in _first_steps(instruction) if not _multiplies(step))
        return next((node for node in nodes if node and fx_ops.is_matmul(node)), None)

    def _place_unnamed_products(self) -> None:
        """With no scope even after it, a matmul is known by FLOPs that no other stray has."""
        builders, nodes = defaultdict(list), defaultdict(list)
        for builder in self._builders.values():
            multiplies = builder.kernel.low_precision is not None
            if multiplies and not any(aten_cost.is_matmul(o.op) for o in builder.computes):
                builders[builder.kernel.flops].append(builder)
        for node in filter(fx_ops.is_matmul, self._nodes):
            if node not in self._home:
                nodes[fx_ops.flops_of(node)].append(node)
        for flops, alike in builders.items():
            if flops and len(alike) == len(nodes[flops]) == 1:
                self._place(nodes[flops][0], alike[0])

    def _place_merged_products(self) -> None:
        """XLA joins matmuls that share an operand, and keeps only one's name."""
        matmuls = list(filter(fx_ops.is_matmul, self._nodes))
        for node in (node for node in matmuls if node not in self._home):
            for sibling in matmuls:
                builder = self._home.get(sibling)
                if builder and _shares_an_operand(node, sibling):
                    held = [node, *(n for n in matmuls if self._home.get(n) is builder)]
                    if sum(fx_ops.flops_of(n) or 0 for n in held) <= (builder.kernel.flops or 0):
                        self._place(node, builder)
                        break

    def _place_epilogues(self) -> None:
        """A library call says that it adds or activates, but not which op that was."""
        finishing = {d for i, d in self._builders.items() if _EPILOGUE.search(i.attributes)}
        for node in self._nodes:
            if fx_ops.computes(node) and node not in self._home:
                homes = (self._home.get(fx_ops.behind_moves(n)) for n in node.all_input_nodes)
                builder = next((home for home in homes if home in finishing), None)
                if builder and aten_cost.op_name(node.target) in ("add", "relu", "gelu", "silu"):
                    self._place(node, builder)

    def _place(self, node: fx.Node, builder: KernelBuilder) -> None:
        self._home[node] = builder
        builder.computes.append(fx_ops.origin_of(node))

    def _users_ops(self, instruction: Instruction) -> Iterator[list[SourceOp]]:
        for user in instruction.users:
            if builder := self._builders.get(user):
                yield builder.computes or builder.serves
            else:
                yield from self._users_ops(user)


def _symbol(instruction: Instruction) -> str:
    """The name under which it is launched. A fused sort goes by that of the sort itself."""
    sorts = (member for member in instruction.within() if member.opcode == "sort")
    return re.sub(r"\W", "_", next(sorts, instruction).name)


def _multiplies(member: Instruction) -> bool:
    """XLA writes a matmul with a vector as a multiply and a sum."""
    by_hand = member.opcode == "multiply" and _scope(member).endswith("dot_general")
    return by_hand or hlo_cost.is_matmul(member)


def _first_steps(value: Instruction) -> Iterator[Instruction]:
    """The first arithmetic that is done with a value, past any moves and inside any fusion."""
    for user in value.users:
        if user.opcode in hlo_cost.MOVES:
            yield from _first_steps(user)
        elif user.opcode != "fusion":
            yield user
        else:
            inside = [step for given in user.parameters_for(value) for step in _first_steps(given)]
            yield from inside or _first_steps(user)


def _shares_an_operand(node: fx.Node, other: fx.Node) -> bool:
    ours, theirs = ({fx_ops.behind_moves(n) for n in x.all_input_nodes} for x in (node, other))
    return bool(ours & theirs)


def _scope(instruction: Instruction) -> str:
    return instruction.attribute(r'op_name="([^"]*)"')


def _members(instruction: Instruction) -> Iterator[Instruction]:
    """A loop or a branch counts as one kernel, with all that it holds."""
    for member in instruction.within():
        if member.opcode in hlo_cost.CONTROL:
            inner = (i for body in member.bodies for i in body.instructions)
            yield from (nested for each in inner for nested in _members(each))
        else:
            yield member


def _library(instruction: Instruction) -> str | None:
    if instruction.opcode in ("dot", "convolution"):
        return "Eigen"  # on a GPU, neither is left outside a fusion or a call
    target = hlo_cost.target_of(instruction)
    marks = (target or instruction.attribute(r'"kind":"(__[^"]*)"')).lower()
    return next((name for mark, name in _LIBRARIES.items() if mark in marks), target or None)


def _source(instruction: Instruction) -> str:
    def bodies(of: Instruction) -> Iterator[str]:
        for body in of.bodies:
            yield from (text for member in body.instructions for text in bodies(member))
            yield body.text()

    return "\n".join([*dict.fromkeys(bodies(instruction)), instruction.text.strip() + "\n"])


def exchanges_in(instruction: Instruction) -> list[tuple[str, int]]:
    """The kind and the whole message's bytes, for each collective that it starts."""
    if instruction.opcode == "async-start":
        wrapped = (member for body in instruction.bodies for member in body.instructions)
        return [exchange for member in wrapped for exchange in exchanges_in(member)]
    return [
        (kind, _message_bytes(member))
        for member in instruction.within()
        if (kind := member.opcode.removesuffix("-start")) in _KINDS
    ]


def _message_bytes(member: Instruction) -> int:
    sent = sum(operand.size for operand in member.operands)
    if member.opcode == "all-gather-start":  # its result lists its operands too
        return member.size - sent
    return member.size if member.opcode == "all-gather" else sent
