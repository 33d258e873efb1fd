"""AOTInductor: Inductor's kernels for the exported graph, called from C++ with no guards."""

import contextlib
import re
import shutil
import tempfile
import textwrap
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from crosspath.base.notices import notice
from crosspath.capture.internals import aot, inductor_hooks
from crosspath.capture.internals.compile_options import CompileOptions
from crosspath.capture.internals.patching import TorchInternalsChanged
from crosspath.capture.kernels import inductor_kernels, launches
from crosspath.paths import snippets, standalone, toolchain
from crosspath.paths.contract import (
    Compiled,
    Facts,
    Inputs,
    KernelCount,
    KernelListing,
    NotMeasured,
    Outcome,
    Target,
    Unsupported,
    Workload,
)
from crosspath.paths.eager import TorchCallable
from crosspath.paths.export import flatten
from crosspath.paths.export.graph import ExportedGraph, stand_in
from crosspath.paths.gpu_generations import is_hopper_or_newer
from crosspath.paths.inductor.path import repro, stages
from crosspath.paths.io_spec import IOSpec, Package
from crosspath.paths.standalone.unpacked import leaving_no_weights

__all__ = ["prepare", "repro", "stages", "startup_lines"]

CAPABILITIES = {
    "compiler": "inductor",
    "takes_compile_options": True,
    "uses_torch_export": True,
    "one_graph": True,
    "trains": False,
    "no_ranks": "an AOTInductor package is built for one device, so it cannot take --ranks",
    "compile_effort": 6,
    "weight_copies": 3,
    "export_kind": "stand-alone",
}
VARIANTS = {
    "inductor:aot": {
        "summary": "AOTInductor: the exported graph as a shared library",
        "tune_order": 4,
        "remedies": {"": "files"},
        "strategy": "one shape",
    }
}
# The extensions of x86 and Arm that a compiler may use, as /proc/cpuinfo names them.
_INSTRUCTIONS = re.compile(
    r"(avx|amx|ss+e|asimd|sve|bmi)\w*|fma|f16c|abm|popcnt|movbe|gfni|bf16|i8mm|fphp|atomics"
)

# cuDNN builds a plan for each new shape, which a timing of warm calls would not show.
_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_WITH_ANY_SHAPE = f"""\
from torch.nn.attention import SDPBackend, sdpa_kernel
with sdpa_kernel([{", ".join(f"SDPBackend.{each.name}" for each in _ANY_SHAPE)}]):
"""


class Aot(TorchCallable):
    uses_the_modules_data = False

    def __init__(self, workload: Workload, target: Target) -> None:
        if workload.train:
            raise Unsupported("AOTInductor only runs inference; it has no backward pass")
        self._settings = _inductor_settings(target)
        self._folder, self._recording = tempfile.TemporaryDirectory(), aot.Recording()
        self._cannot_list: str | None = None
        file = (target.artifact_dir or Path(self._folder.name)) / "aot/model.pt2"
        # On older GPUs, torch does not choose it anyway.
        avoids_cudnn = target.many_shapes and is_hopper_or_newer(target.device)
        with sdpa_kernel(_ANY_SHAPE) if avoids_cudnn else contextlib.nullcontext():
            self.graph = graph = ExportedGraph(workload, target, in_place=True, portable=False)
            target.enter("compile")
            self._file = graph.shapes.build_once(file, partial(self._compile, graph.program))
        self._avoided_cudnn = avoids_cudnn and _has_half_attention(graph.program)
        self._start_state = graph.state()
        self._state = [_dense_copy(tensor) for tensor in self._start_state]
        with leaving_no_weights():
            package = aot.load_package(self._file, target.device.index)
        super().__init__(workload, target, package)

    def bind(self, inputs: Inputs) -> Any:
        """The package checks neither sizes nor strides, and would read past a tensor's end."""
        self.graph.shapes.check(inputs)
        return [*map(_dense_copy, inputs.tensors()), *self._state]

    def call(self, bound: Any) -> Any:
        outputs = self.function(*bound)
        if self.waits:
            self.wait()
        return outputs, bound

    def read(self, raw: Any) -> Outcome:
        return self.graph.signature.outcome(self._results(raw)[1])

    def as_module(self) -> nn.Module:
        return stand_in(self, self.workload, self.target, self._results, self.graph)

    def _results(self, raw: Any) -> tuple[flatten.Signature, list[Tensor]]:
        (outputs, bound), signature = raw, self.graph.signature
        return signature, [*outputs, *(bound[at] for at in signature.fed_back)]

    def shared_memory(self, raw: Any) -> dict[str, str]:
        return {}  # the package works on copies of the caller's tensors

    def reset(self) -> None:
        for tensor, start in zip(self._state, self._start_state, strict=True):
            tensor.copy_(start)

    def facts(self) -> Facts:
        facts = Facts(notes=self.graph.notes(), notices=toolchain.notices())
        if self._settings.get("freezing"):
            facts.notices.append(notice("frozen"))
        if self._avoided_cudnn:
            facts.notices.append(notice("no-cudnn-attention"))
        return facts

    def snippet(self) -> str | None:
        if (parts := _exporting_lines(self.workload, self.graph)) is None:
            return None
        exporting, checking = parts
        making = exporting + aot.snippet(self._settings, self.target.device.index)
        if self._avoided_cudnn:
            making = _WITH_ANY_SHAPE + textwrap.indent(making, "    ")
        return checking + snippets.calling_a_package(making, self.target)

    def export(self, folder: Path, io_spec: IOSpec) -> Package:
        shutil.copyfile(self._file, folder / "model.pt2")
        is_native = not (self._settings.get("cpp.march") and self._settings.get("cpp.simdlen"))
        settings = {
            "threads": snippets.chosen_threads(self.target),
            "tf32": self.target.dtype == "tf32",
            "cpu_flags": _cpu_flags() if is_native else [],
            "inductor": self._settings,
        }
        without = ("jax", "onnxruntime", "transformers")
        return self.graph.package("aot", standalone.file_of("aot_loader"), settings, without)

    def count_kernels(self, bound: Any) -> KernelCount:
        if self.target.on_gpu:
            return launches.on_gpu(lambda: self.call(bound))
        return KernelCount(len(inductor_kernels.planned_kernels(self._recorded())), "calls")

    def kernels(self, bound: Any, stages: bool) -> KernelListing:
        call = lambda: self.call(bound)  # noqa: E731
        return inductor_kernels.aot_trace(self._recorded(), call, self.target.on_gpu).listing()

    def _recorded(self) -> aot.Recording:
        if self._cannot_list:
            raise NotMeasured(self._cannot_list)
        return self._recording

    def _compile(self, program: torch.export.ExportedProgram, file: Path) -> None:
        with contextlib.closing(self._recording):
            try:
                self._recording.__enter__()
            except TorchInternalsChanged as error:
                self._cannot_list = str(error)
            try:
                aot.compile_package(program, file, self._settings)
            except Exception as error:
                inductor_hooks.raise_if_toolchain_is_missing(error)
                raise


def _has_half_attention(program: torch.export.ExportedProgram) -> bool:
    """cuDNN takes no other."""
    attention = torch.ops.aten.scaled_dot_product_attention.default
    nodes = program.graph.find_nodes(op="call_function", target=attention)
    return any(node.meta["val"].dtype.itemsize == 2 for node in nodes)


def _exporting_lines(workload: Workload, graph: ExportedGraph) -> tuple[str, str] | None:
    is_dense = all(x.is_contiguous() for x in workload.inputs.tensors())
    return snippets.exporting_parts(workload, graph) if is_dense else None


def _cpu_flags() -> list[str]:
    cpuinfo = Path("/proc/cpuinfo")
    words = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    return sorted(filter(_INSTRUCTIONS.fullmatch, words))


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _inductor_settings(target: Target) -> dict[str, Any]:
    options = CompileOptions(target.compile_options, target.variant_options)
    unread = [*options.keywords, *options.dynamo, *options.autograd]
    if options.uses_cudagraphs:
        unread.append("triton.cudagraphs")
    if unread:
        raise Unsupported(f"AOTInductor does not read the compile option {unread[0]}")
    # Otherwise this machine's number of threads is written into the kernels.
    travels = {"cpp.dynamic_threads": True} if target.for_export and not target.on_gpu else {}
    return travels | options.inductor


def prepare(workload: Workload, target: Target) -> Compiled:
    toolchain.keep_precompiled_headers()
    return Aot(workload, target)


def startup_lines(workload: Workload, target: Target, remedy: str) -> str:
    if workload.train:
        raise Unsupported("AOTInductor only runs inference; it has no backward pass")
    # Compiling can assume more of a dynamic dimension, which the lines then have to check.
    if target.dynamic_dims:
        toolchain.keep_precompiled_headers()
        graph = Aot(workload, target).graph
    else:
        graph = ExportedGraph(workload, target, in_place=True, portable=False)
    if (parts := _exporting_lines(workload, graph)) is None:
        raise Unsupported(
            "plain torch.export would not give this graph; `crosspath export` writes it"
        )
    exporting, checking = parts
    return checking + snippets.calling_a_package(
        aot.snippet_once(exporting, target.device.index), target
    )
