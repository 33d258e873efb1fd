"""An exported graph in a session of ONNX Runtime's: choosing its opset, calling and profiling."""

import copy
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
import torch
from torch import nn

from crosspath.base.errors import UnsupportedDtype, first_line
from crosspath.base.notices import notice
from crosspath.capture.kernels.onnx_kernels import OnnxKernels, mark_nodes
from crosspath.capture.kernels.onnx_profile import (
    profile_nodes,
    profile_nodes_on_cuda,
    read_profile,
)
from crosspath.paths import snippets, standalone
from crosspath.paths.contract import (
    CallFacts,
    Facts,
    Inputs,
    KernelCount,
    KernelListing,
    NotMeasured,
    Outcome,
    QueuesCalls,
    Target,
    Unsupported,
    Workload,
)
from crosspath.paths.export import flatten
from crosspath.paths.export.graph import ExportedGraph, stand_in
from crosspath.paths.io_spec import IOSpec, Package
from crosspath.paths.onnx.export import write_named_model
from crosspath.paths.onnx.options import NO_TELEMETRY, OnnxOptions
from crosspath.paths.onnx.providers import CPU_PROVIDER, Cuda, Provider, choose_provider
from crosspath.paths.onnx.translation import (
    input_name,
    needs_our_translations,
    on_cpu,
    scatters_in_place,
    write_onnx,
)
from crosspath.paths.standalone.onnx_loader import as_graph
from crosspath.runtime.memory import added_during

_FEW = 1024
_CPP_FUNCTION = re.compile(r"/\S+:\d+ [^()]*\([^()]*\)( const)?( \[with [^]]*])? ")
_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"


@dataclass
class Bound:
    binding: ort.IOBinding
    inputs: list[Any]
    # Each fed-back output is written here, and then trades places with the value it replaces.
    # None for one that is updated in place.
    spares: list[Any] = field(default_factory=list)
    # For a CUDA graph: the options that name it, by whether the run waits.
    runs: dict[bool, ort.RunOptions] | None = None


def run_options(waits: bool, graph: int) -> ort.RunOptions:
    options = as_graph(graph)
    options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not waits)))
    return options


class Onnx(QueuesCalls):
    def __init__(self, workload: Workload, target: Target) -> None:
        if workload.train:
            raise Unsupported("ONNX Runtime only runs inference; it has no backward pass")
        self._workload, self._target = workload, target
        self._provider = choose_provider(target)
        self._notes: list[str] = []
        self._options = OnnxOptions(**target.variant_options)
        self._graph = graph = ExportedGraph(workload, target, dynamic=target.variant == "dynamic")
        self._example = self._latest = graph.example
        self._signature, program = graph.signature, graph.program
        if target.device.type != "cpu":
            program = on_cpu(program, target.autocast)
        mark_nodes(program)
        self._program, self._folder = program, tempfile.TemporaryDirectory()
        # By whether it waits. A graph's ID of -1 keeps a run from being captured.
        self._runs = {waits: run_options(waits, -1) for waits in (True, False)}
        self._choose_opset(self._provider.opsets[-1 if self._options.rewrites else 0 :])

    def _choose_opset(self, opsets: tuple[int, ...]) -> None:
        """The first that works, unless a later one leaves fewer nodes on the CPU."""
        on_cpu: dict[int, int] = {}
        for opset in opsets:
            try:
                self._start(self._program, opset)
            except Exception as error:
                if opset == opsets[-1] and not on_cpu:
                    raise
                self._notes.append(f"opset {opset} was tried, and failed: {_plain(error)}")
                continue
            left = self._left_on_cpu()
            on_cpu[opset] = len(left)
            if all(node.computes_sizes for node in left):
                break
        best = min(on_cpu, key=on_cpu.__getitem__)
        for opset in (opset for opset in on_cpu if on_cpu[opset] > on_cpu[best]):
            self._notes.append(f"opset {opset} left {on_cpu[opset]} nodes on the CPU")
        if best != self._opset:
            self._start(self._program, best)

    def _left_on_cpu(self) -> list[Any]:
        on_cpu = [node for node in self._nodes if node.provider == CPU_PROVIDER]
        return [] if self._provider.name == CPU_PROVIDER else on_cpu

    def bind(self, inputs: Inputs) -> Bound:
        self._graph.shapes.check(inputs)
        self._latest, given = inputs, inputs.tensors()
        bound = Bound(
            self._session.io_binding(), [self._upload(*pair) for pair in enumerate(given)]
        )
        for position, value in enumerate(bound.inputs):
            self._bind_input(bound, position, value)
        for name, memory in self._outputs.items():
            bound.binding.bind_output(name, *self._provider.place(memory))
        flat = given + self._graph.state()
        bound.spares = [
            None if name in self._in_place else self._upload(i, flat[i])
            for i, name in self._fed_back(list(self._outputs))
        ]
        return bound

    def call(self, bound: Bound) -> ort.IOBinding:
        written, replaced = self._bind_fed_back(bound) if bound.spares else ([], [])
        self._session.run_with_iobinding(bound.binding, (bound.runs or self._runs)[self.waits])
        self._running = bound.binding
        if self.waits:
            self._provider.wait(bound.binding)
        if replaced:
            self._signature.carry(written, bound.inputs, self._state)
            bound.spares = replaced
        return bound.binding

    def wait(self) -> None:
        self._provider.wait(self._running)

    def snippet(self) -> str | None:
        lines = snippets.exporting(self._workload, self._graph)
        is_plain = not (self._target.on_gpu or self._target.transforms.autocast)
        if lines is None or not is_plain or needs_our_translations(self._program):
            return None
        return NO_TELEMETRY + lines + self._options.snippet(self._opset, self._provider)

    def export(self, folder: Path, io_spec: IOSpec) -> Package:
        in_place = [name in self._in_place for _, name in self._fed_back(list(self._outputs))]
        checks = self._signature.value_checks
        settings = write_named_model(self._file, folder, io_spec, in_place, has_flags=bool(checks))
        settings |= self._options.for_loader(self._provider)
        without = ("torch", "jax", "transformers", "onnx")
        return self._graph.package("onnx", standalone.file_of("onnx_loader"), settings, without)

    def as_module(self) -> nn.Module:
        def results(raw: ort.IOBinding) -> tuple[flatten.Signature, list[torch.Tensor]]:
            return self._signature, self._provider.download(raw)

        return stand_in(self, self._workload, self._target, results, self._graph)

    def read(self, raw: ort.IOBinding) -> Outcome:
        return self._signature.outcome(self._provider.download(raw))

    def reset(self) -> None:
        first = len(self._example.tensors())
        state = self._graph.state()
        self._state = [self._upload(*pair) for pair in enumerate(state, first)]

    def facts(self) -> Facts:
        provider = self._provider
        left_on_cpu = self._left_on_cpu()
        where = f"{provider.name}, opset {self._opset}"
        facts = Facts(details={"provider": provider.name, "opset": self._opset})
        if provider.name != CPU_PROVIDER:
            ops = ", ".join(
                f"{n} {op}" for op, n in Counter(node.op for node in left_on_cpu).items()
            )
            where += f", {len(left_on_cpu)} of {len(self._nodes)} nodes on the CPU"
            where += f" ({ops})" if ops else ""
            facts.details["cpu_nodes"] = [f"{node.op} {node.name}" for node in left_on_cpu]
        facts.notes = [f"{where}; weights are constants", *self._notes, *self._graph.notes()]
        if provider.caveat:
            facts.notes.append(provider.caveat)
        if any(node.name.startswith("InsertedPrecisionFreeCast") for node in self._nodes):
            facts.notices.append(
                notice("upcasts", dtype="float16", ops="ops that have no float16 kernel")
            )
        flat = [*self._example.tensors(), *self._graph.state()]
        replaced = (
            flat[at]
            for at, name in self._fed_back(list(self._outputs))
            if name not in self._in_place
        )
        # A counter is not worth a word.
        if copied := sum(
            tensor.is_floating_point() or tensor.numel() > _FEW for tensor in replaced
        ):
            facts.notes.append(f"copies {copied} of its changed tensors whole on each call")
        return facts

    def latest_call(self) -> CallFacts:
        return CallFacts(baked=self._graph.stale_arguments(self._latest))

    def count_kernels(self, bound: Bound) -> KernelCount:
        if not self._nodes:
            raise NotMeasured("ONNX Runtime's profile listed no node")
        return KernelCount(len(self._nodes), "nodes")

    def kernels(self, bound: Bound, stages: bool) -> KernelListing:
        """Saving the optimised graph and profiling both slow a session, so this opens another."""
        options, saved = ort.SessionOptions(), Path(self._folder.name, "optimised.onnx")
        options.optimized_model_filepath = str(saved)
        options.add_session_config_entry(_WEIGHTS_FILE, "optimised.data")
        self._open(self._file, options)
        self.reset()
        bound = self.bind(self._latest.fresh())
        profile = profile_nodes_on_cuda if self._provider.name == Cuda.name else profile_nodes
        ran = profile(self._session, partial(self.call, bound))
        graphs = (onnx.load(file, load_external_data=False).graph for file in (self._file, saved))
        findings = OnnxKernels(self._program, *graphs).findings(ran, self._in_place.values())
        if any(node.milliseconds is None for node in ran):
            findings.notes.append(
                "nodes are not timed: on a GPU the profile has only their dispatch"
            )
        return findings.listing()

    def cpu_memory(self, bound: Bound) -> tuple[int, str]:
        return added_during(self._first_call(self._provider)), "resident memory"

    def gpu_memory(self, bound: Bound) -> tuple[int, str]:
        if self._provider.name != Cuda.name:
            raise NotMeasured(f"{self._provider.name} does not report its GPU memory")
        call = self._first_call(Cuda(self._target, has_tight_arena=True))
        free = torch.cuda.mem_get_info()[0]
        call()
        return max(free - torch.cuda.mem_get_info()[0], 0), "growth of the GPU's memory in use"

    def _first_call(self, provider: Provider) -> Callable[[], object]:
        """A session never gives its arena back, so this opens another."""
        twin = copy.copy(self)
        twin._provider = provider
        twin._open(self._file, ort.SessionOptions())
        twin.reset()
        return partial(twin.call, twin.bind(self._latest.fresh()))

    def _start(self, program: torch.export.ExportedProgram, opset: int) -> None:
        """Loading is not proof that a graph works, so it is run once, and that run is profiled."""
        self._opset = opset
        self._target.enter("export")
        artifact_dir = self._target.artifact_dir or Path(self._folder.name)
        file = artifact_dir / f"{opset}/model.onnx"
        written = self._graph.shapes.build_once(file, lambda new: write_onnx(program, opset, new))
        self._file = self._options.rewritten(written)
        self._in_place = self._find_in_place()
        self._target.enter("compile")
        self._open(self._file, ort.SessionOptions())
        self._target.enter("run")
        self.reset()
        self.call(self.bind(self._example))
        self._nodes = read_profile(Path(self._session.end_profiling()), calls=1)
        self.reset()
        provider = self._provider.name
        if self._nodes and all(node.provider != provider for node in self._nodes):
            raise Unsupported(f"{provider} took no node, so this would only time the CPU")

    def _open(self, file: Path, options: ort.SessionOptions) -> None:
        self._options.apply(options, self._target.threads)
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(self._folder.name, "profile"))
        try:
            session = self._session = self._provider.open(file, options)
        except Exception as error:
            if "NOT_IMPLEMENTED" in str(error) or "Type 'tensor(bfloat16)'" in str(error):
                why = f"ONNX Runtime lacks a kernel in {self._target.dtype}: {_plain(error)}"
                raise UnsupportedDtype(why) from error
            raise
        names = [[x.name for x in xs] for xs in (session.get_inputs(), session.get_outputs())]
        self._inputs = dict(zip(names[0], session.get_input_memory_infos(), strict=True))
        self._outputs = dict(zip(names[1], session.get_output_memory_infos(), strict=True))

    def _upload(self, position: int, tensor: torch.Tensor) -> Any:
        return self._provider.upload(tensor, self._inputs[input_name(position)])

    def _bind_input(self, bound: Bound, position: int, value: Any) -> None:
        bound.binding.bind_ortvalue_input(input_name(position), value)

    def _fed_back(self, outputs: list[str]) -> list[tuple[int, str]]:
        """Each replaced input's position, with the output that replaces it."""
        positions = self._signature.fed_back
        return list(zip(positions, outputs[len(outputs) - len(positions) :], strict=True))

    def _find_in_place(self) -> dict[str, str]:
        if not self._signature.fed_back or not self._provider.scatters_in_place:
            return {}
        graph = onnx.load(self._file, load_external_data=False).graph
        pairs = self._fed_back([output.name for output in graph.output])
        return scatters_in_place(graph, {name: input_name(at) for at, name in pairs})

    def _bind_fed_back(self, bound: Bound) -> tuple[list[Any], list[Any]]:
        """Where the outputs will be written, and the spares for the call after."""
        current, written, spares = bound.inputs + self._state, [], []
        for (at, name), spare in zip(
            self._fed_back(list(self._outputs)), bound.spares, strict=True
        ):
            written.append(current[at] if spare is None else spare)
            spares.append(None if spare is None else current[at])
            self._bind_input(bound, at, current[at])
            bound.binding.bind_ortvalue_output(name, written[-1])
        return written, spares


def _plain(error: Exception) -> str:
    """Without ONNX Runtime's status codes, and the C++ function that raised."""
    return first_line(_CPP_FUNCTION.sub("", str(error).split(" : ", 3)[-1]))
