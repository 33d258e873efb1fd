"""AOTInductor: Inductor's kernels for the exported graph, called from C++ with no guards."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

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
from crosspath.paths.inductor.path import repro, stages
from crosspath.paths.io_spec import IOSpec, Package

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


class Aot(TorchCallable):
    uses_the_modules_data = False

    def __init__(self, workload: Workload, target: Target) -> None:
        if workload.train:
            raise Unsupported("AOTInductor only runs inference; it has no backward pass")
        self._settings = _inductor_settings(target)
        self.graph = graph = ExportedGraph(workload, target, in_place=True, portable=False)
        target.enter("compile")
        self._folder, self._recording = tempfile.TemporaryDirectory(), aot.Recording()
        self._cannot_list: str | None = None
        artifact_dir = target.artifact_dir or Path(self._folder.name)
        file = artifact_dir / "aot/model.pt2"
        self._file = graph.shapes.build_once(file, lambda new: self._compile(graph.program, new))
        self._start_state = graph.state()
        self._state = [_dense_copy(tensor) for tensor in self._start_state]
        super().__init__(workload, target, aot.load_package(self._file, target.device.index))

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
        return facts

    def snippet(self) -> str | None:
        target, lines = self.target, snippets.exporting(self.workload, self.graph)
        if lines is None or not all(x.is_contiguous() for x in self.workload.inputs.tensors()):
            return None
        compiling = aot.snippet(self._settings, target.device.index)
        return lines + snippets.calling_a_package(compiling, target)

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
    parts = snippets.exporting_parts(workload, graph)
    if parts is None or not all(x.is_contiguous() for x in workload.inputs.tensors()):
        raise Unsupported(
            "plain torch.export would not give this graph; `crosspath export` writes it"
        )
    exporting, checking = parts
    return checking + snippets.calling_a_package(
        aot.snippet_once(exporting, target.device.index), target
    )
