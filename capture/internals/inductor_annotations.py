"""Writes what each kernel computes into Inductor's wrapper, as comments, through private hooks.

The wrapper is what Inductor caches, so the notes are there on a warm cache too.
"""

import contextlib
import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import fx
from torch._guards import CompileContext
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.codegen.wrapper import MemoryPlanningLine, PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from crosspath.base.errors import describe
from crosspath.capture.inductor_wrapper import BEGIN, END, GraphAnnotations
from crosspath.capture.internals import fx_ops, inductor_schedule, kernel_arguments
from crosspath.capture.internals.inductor_schedule import Scheduled
from crosspath.capture.internals.patching import all_wrapped
from crosspath.capture.kernel_builder import KernelTrace

# Changes whenever the notes do, so that a kept cache never serves older ones.
_VERSION = "crosspath-notes-7"
Original = Callable[..., Any]


class Annotating(contextlib.ExitStack):
    def __enter__(self) -> Self:
        self._depth = 0
        # By the compile's ID, which its backward graph has too.
        self._inputs: dict[str, kernel_arguments.GraphInputs] = {}
        self._start_graph()
        hooks = (
            (compile_fx, "compile_fx", self._on_graph),
            (GraphLowering, "codegen", self._on_codegen),
            (scheduler.BaseSchedulerNode, "mark_run", self._on_step),
            (scheduler.Scheduler, "codegen_extern_call", self._on_library_call),
            (scheduler.WhyNoFuse, "__call__", self._on_refusal),
            (PythonWrapperCodegen, "generate_kernel_call", self._on_kernel_call),
        )
        self.enter_context(all_wrapped(*hooks))
        tag = torch.compiler.config.cache_key_tag
        self.callback(setattr, torch.compiler.config, "cache_key_tag", tag)
        return self

    def _start_graph(self) -> None:
        self._steps: dict[Any, None] = {}
        self._scheduled: list[Scheduled] = []
        self._kernel_of: dict[str, int] = {}
        self._refusals: list[tuple[str, str, str, Any]] = []
        self._graphs: list[fx.GraphModule] = []
        self._failure: str | None = None
        self._in_library_call = False

    def _on_graph(self, original: Original, graph: Any, *args: Any, **kwargs: Any) -> Any:
        """Inductor's cache key ignores source lines, and would serve notes on an older file."""
        places = [(n.meta.get("stack_trace"), fx_ops.module_of(n)) for n in graph.graph.nodes]
        inputs = self._inputs[_compile_id()] = kernel_arguments.inputs_of(graph)
        seen = f"{_VERSION}{torch.compiler.config.cache_key_tag}{places}{inputs}"
        # Left in force, because a backward graph is compiled later.
        torch.compiler.config.cache_key_tag = hashlib.sha256(ascii(seen).encode()).hexdigest()
        return original(graph, *args, **kwargs)

    def _on_codegen(self, original: Original, graph: Any) -> Any:
        if not self._depth:
            self._start_graph()
        self._graphs.append(graph.module)
        self._depth += 1
        try:
            generated = original(graph)
        finally:
            self._depth -= 1
        if not self._depth and _writes_python():
            generated[0].value += self._notes(graph).as_comment()
        return generated

    def _on_step(self, original: Original, step: Any) -> Any:
        if isinstance(step, scheduler.SchedulerNode):
            self._steps[step] = None
        return original(step)

    def _on_refusal(self, original: Original, why: Any, reason: str, *args: Any) -> Any:
        self._guarded(lambda: self._refusals.append((*_refused_pair(why), reason, args)))
        return original(why, reason, *args)

    def _on_library_call(self, original: Original, owner: Any, step: Any) -> Any:
        found = self._guarded(lambda: inductor_schedule.library_call(step))
        self._in_library_call = True
        try:
            return self._marked(found, [step], V.graph.wrapper_code, lambda: original(owner, step))
        finally:
            self._in_library_call = False

    def _on_kernel_call(
        self, original: Original, wrapper: Any, kernel_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        steps, self._steps = list(self._steps), {}
        language = "triton" if kwargs.get("triton", True) else "cpp"
        found = None
        if steps or not self._in_library_call:  # a user's Triton kernel is marked as their op
            arguments = args[0] if args else kwargs.get("call_args", ())
            found = self._guarded(
                lambda: inductor_schedule.generated_kernel(kernel_name, steps, language, arguments)
            )
            if found:
                inputs = self._inputs.get(_compile_id(), [])
                read = partial(kernel_arguments.described, arguments, inputs)
                found.builder.kernel.arguments = self._guarded(read)
        return self._marked(
            found, steps, wrapper, lambda: original(wrapper, kernel_name, *args, **kwargs)
        )

    def _marked(
        self, found: Scheduled | None, steps: list[Any], wrapper: Any, write: Callable[[], Any]
    ) -> Any:
        if found is None or not _writes_python():
            return write()
        self._kernel_of |= {step.get_name(): len(self._scheduled) for step in steps}
        wrapper.writeline(f"{BEGIN}{len(self._scheduled)}")
        self._scheduled.append(found)
        written = write()
        # Inductor drops frees that end the wrapper, so none may be followed by a comment of ours.
        end = len(wrapper.lines)
        while isinstance(wrapper.lines[end - 1], MemoryPlanningLine):
            end -= 1
        wrapper.lines.insert(end, END)
        return written

    def _guarded(self, read: Callable[[], Any]) -> Any:
        """A fault of ours costs the kernel list, and never the compile."""
        try:
            return read()
        except Exception as error:
            self._failure = describe(error)
            return None

    def _notes(self, graph: Any) -> GraphAnnotations:
        return self._guarded(lambda: self._read_graph(graph)) or GraphAnnotations(
            failure=self._failure
        )

    def _read_graph(self, graph: Any) -> GraphAnnotations:
        tally = KernelTrace()
        placed = {node for found in self._scheduled for node in found.nodes}
        for module in self._graphs:
            inputs = module.graph.find_nodes(op="placeholder")
            fx_ops.account_for(tally, module.graph.nodes, placed, inputs)
        for found in self._scheduled:
            found.builder.kernel.backward = bool(graph.is_backward)
        return GraphAnnotations(
            builders=[found.builder for found in self._scheduled],
            placed=tally.placed,
            unplaced=tally.unplaced,
            folded=tally.folded,
            not_fused=self._not_fused(),
            graph="\n".join(map(_listed, self._graphs)),
            failure=self._failure,
        )

    def _not_fused(self) -> list[tuple[int, int, str]]:
        """The last reason given for each pair in which one kernel reads what the other wrote."""
        reasons = {}
        for *names, reason, args in self._refusals:
            first, second = (self._kernel_of.get(name.partition("_")[0]) for name in names)
            if first is None or second is None or first == second:
                continue
            pair = min(first, second), max(first, second)
            if self._scheduled[pair[0]].writes & self._scheduled[pair[1]].reads:
                reasons[pair] = reason, args, first < second
        return [(*pair, _plain(*said)) for pair, said in sorted(reasons.items())]


def _compile_id() -> str:
    return str(CompileContext.current_compile_id())


def _refused_pair(why: Any) -> tuple[str, str]:
    if hasattr(why, "name1"):
        return why.name1, why.name2
    return why.node1.get_first_name(), why.node2.get_first_name()  # torch 2.16


def _plain(reason: str, args: Any, in_order: bool) -> str:
    one, two = ("the first", "the second") if in_order else ("the second", "the first")
    return (reason % args).replace("node1", one).replace("node2", two)


def _writes_python() -> bool:
    return not (V.graph.cpp_wrapper or getattr(config, "fx_wrapper", False))


def _listed(module: fx.GraphModule) -> str:
    """FX's own printer takes as long as a small graph's lowering."""
    lines = []
    for node in module.graph.nodes:
        value = node.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor)
        form = f": {str(value.dtype)[6:]}{list(value.shape)}" if is_tensor else ""
        operands = [*map(repr, node.args), *(f"{k}={v!r}" for k, v in node.kwargs.items())]
        target = node.target if hasattr(node.target, "_schema") else fx_ops.origin_of(node).op
        call = f" = {target}({', '.join(operands)})" if node.op == "call_function" else ""
        line = fx_ops.origin_of(node).line if call else None
        text = f"return {operands[0]}" if node.op == "output" else f"{node.name}{form}{call}"
        lines.append(f"{text}  # {line}" if line else text)
    return "\n".join(lines) + "\n"
