"""`torch.compile` with TorchInductor: Triton on a GPU, C++ on the CPU."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from crosspath.base.notices import Notice, notice
from crosspath.capture.internals import inductor_hooks
from crosspath.capture.internals.compile_options import KEEPING_GRAPHED_OUTPUTS, CompileOptions
from crosspath.capture.internals.host_time import host_seconds
from crosspath.capture.internals.inductor_annotations import Annotating
from crosspath.capture.internals.patching import TorchInternalsChanged
from crosspath.capture.kernels import launches
from crosspath.capture.kernels.inductor_kernels import InductorKernels
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths import snippets, standalone, toolchain
from crosspath.paths.contract import (
    Compiled,
    Facts,
    KernelCount,
    KernelListing,
    NotMeasured,
    Repro,
    Stages,
    Target,
    Unsupported,
)
from crosspath.paths.dynamo import Dynamo, calling_torch_compile, dynamo_stage
from crosspath.paths.inductor.triton_only import plain_convolutions, triton_attention
from crosspath.paths.io_spec import IOSpec, Package
from crosspath.paths.transforms import decode_attention, matvec, submodules
from crosspath.records.case import ModelTransforms

CAPABILITIES = {
    "compiler": "inductor",
    "takes_compile_options": True,
    "takes_draws": True,
    "more_variants": "declared",
    "ranks": "processes",
    "compile_effort": 4,
    "export_kind": "settings",
}
VARIANTS = {
    "inductor:static": {
        "summary": "compiles for each shape (dynamic=False)",
        "strategy": "static",
        "shapes_only": True,
        "compile_effort": 5,
    },
    "inductor": {
        "summary": "torch.compile as it comes",
        "default_on": ("cpu", "cuda"),
        "generates_on": ("cpu",),
        "tune_order": 1,
        "replacing_module": "crosspath.paths.inductor.replaced",
        "remedies": {
            "": "caches",
            "blocks": "caches",
            "precompile": "caches",
            "saved-caches": "files",
        },
        "probes": {
            "cpu": "Install g++ or clang++, and Python's headers (python3-dev).",
            "cuda": "Install torch's wheel for your GPU, which brings Triton.",
        },
        "strategy": "automatic",
    },
    "inductor:dynamic": {
        "summary": "compiles for any shape from the start (dynamic=True)",
        "strategy": "dynamic",
        "shapes_only": True,
    },
    "inductor:cudagraphs": {
        "summary": "replays the kernels as one CUDA graph",
        "default_on": ("cuda",),
        "generates_on": ("cuda",),
        "replacing_module": "crosspath.paths.inductor.replaced",
    },
    "inductor:decode": {
        "summary": "one CUDA graph a step, with joined layers and our kernels for decoding",
        "generates_on": ("cuda",),
        "stands_for": (
            "captured",
            "joined",
            "filled",
            "matvec",
            "dependent-launch",
            "combo-kernels",
        ),
    },
    "inductor:freezing": {"summary": "treats the weights as constants"},
    "inductor:gemv": {
        "summary": "CUDA graphs, with a one-row matmul as a tuned reduction that can be fused",
        "generates_on": ("cuda",),
        "autotunes": True,
    },
    "inductor:max-autotune": {
        "summary": "times candidate kernels and keeps the best",
        "autotunes": True,
    },
    "inductor:triton-only": {
        "summary": "no vendor library: matmuls, convolutions and attention from Triton",
        "autotunes": True,
        "forbids_libraries": True,
        "export_kind": None,
    },
}
_VARIANT_OPTIONS: dict[str, dict[str, Any]] = {
    "static": {"dynamic": False},
    "dynamic": {"dynamic": True},
    "cudagraphs": {"mode": "reduce-overhead"},
    "freezing": {"freezing": True},
    "gemv": {"mode": "reduce-overhead", "coordinate_descent_tuning": True},
    "max-autotune": {"mode": "max-autotune"},
    "triton-only": {
        "max_autotune_gemm": True,
        "max_autotune_gemm_backends": "TRITON",
        "max_autotune_conv_backends": "TRITON",
    },
}
# Random ops stay torch's own, and are called each time, which a CUDA graph's replay would not do.
_EAGERS_DRAWS = {"fallback_random": True, "triton.cudagraphs": False}


_BEFORE_COMPILING = {
    "precompile": "torch._dynamo.config.caching_precompile = True  # for the whole process\n",
    "saved-caches": """\
from pathlib import Path
saved = Path('cache.bin').absolute()
if saved.exists():
    torch.compiler.load_cache_artifacts(saved.read_bytes())
def save():  # once, after the warm-up calls; then ship cache.bin
    saved.write_bytes(torch.compiler.save_cache_artifacts()[0])
""",
}


def options_of(target: Target) -> CompileOptions:
    own = _VARIANT_OPTIONS.get(target.variant, {})
    draws = _EAGERS_DRAWS if target.same_draws else {}
    return CompileOptions(target.compile_options, own, target.variant_options, draws)


def _rewrites(target: Target) -> Iterator[Callable[[], Any]]:
    if target.transforms.filled:
        yield decode_attention.over_filled_keys
    if target.transforms.matvec:
        yield matvec.streaming_weights


class Inductor(Dynamo):
    def __init__(self, workload: Workload, target: Target) -> None:
        options = self._options = options_of(target)
        self._regions = submodules.find_regions(workload, target)
        self._effects = self.in_force.enter_context(inductor_hooks.InductorActivity())
        self._cannot_list: str | None = None
        try:
            if target.lists_kernels:
                self.in_force.enter_context(Annotating())
        except TorchInternalsChanged as error:
            self._cannot_list = str(error)
        self._wants_cudagraphs = options.uses_cudagraphs and target.device.type == "cuda"
        self._wants_freezing = bool(options.inductor.get("freezing"))
        if target.variant == "triton-only":
            self.in_force.enter_context(triton_attention())
            self.in_force.enter_context(plain_convolutions())
        for rewriting in _rewrites(target):
            self.in_force.enter_context(rewriting())
        for name in self._regions:
            workload.module.get_submodule(name).compile(**options.arguments)
        function = workload.module if self._regions else options.compile(workload.module)
        super().__init__(workload, target, options, function)

    def call(self, bound: Inputs) -> tuple[Any, Inputs]:
        if self._wants_cudagraphs:
            torch.compiler.cudagraph_mark_step_begin()
        try:
            return super().call(bound)
        except Exception as error:
            inductor_hooks.raise_if_toolchain_is_missing(error)
            raise

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._wants_cudagraphs:
            return super().forward(*args, **kwargs)
        torch.compiler.cudagraph_mark_step_begin()
        # The next replay writes over these.
        return map_tensors(super().forward(*args, **kwargs), torch.clone)

    def snippet(self) -> str | None:
        if self.target.variant == "triton-only":  # its attention is a kernel of ours
            return None
        lines, patches = self.lines_around_calls()
        arguments = [f"{key}={value!r}" for key, value in self._options.arguments.items()]
        if self._regions:
            lines += submodules.regions_snippet(
                self.workload.module, self._regions, ", ".join(arguments)
            )
            lines += "compiled = model\n"
        else:
            lines += f"compiled = torch.compile({', '.join(['model', *arguments])})\n"
        function = "compiled"
        if self._wants_cudagraphs:
            lines, function = lines + KEEPING_GRAPHED_OUTPUTS, "replayed"
        return lines + snippets.calling(
            function, self.workload, self.target, patches, takes_turns=self._wants_cudagraphs
        )

    def lines_around_calls(self) -> tuple[str, list[str]]:
        """Lines that come first, and what each call has to enter."""
        lines, scopes = self._options.applied_as_source()
        for rewriting in _rewrites(self.target):
            lines += f"from {rewriting.__module__} import {rewriting.__name__}\n"
            scopes.append(f"{rewriting.__name__}()")
        return lines, scopes

    def export(self, folder: Path, io_spec: IOSpec) -> Package:
        if saved := torch.compiler.save_cache_artifacts():
            (folder / "cache.bin").write_bytes(saved[0])
        settings = self._options.arguments | self._options.dynamo | self._options.autograd
        return Package("torch", standalone.file_of("torch_loader"), settings)

    def facts(self) -> Facts:
        facts = super().facts()
        facts.notices += toolchain.notices()
        if self._regions:
            facts.details["regions"] = self._regions
        if self._wants_freezing and self._effects.froze:
            facts.notices.append(notice("frozen"))
        for proof in self._shortfalls():
            facts.notices.append(proof)
            facts.took_effect = False
        for idle in self._idle_rewrites():
            facts.notices.append(idle)
            if self.target.variant != "decode":  # which has each only where it applies
                facts.took_effect = False
        if self.target.variant == "max-autotune":
            facts.details["autotuned_ops"] = self._effects.autotuned
        return facts

    def _shortfalls(self) -> Iterator[Notice]:
        """Where a variant did not do what its name says."""
        effects = self._effects
        # A graph that came from a kept cache went through neither pass in this process.
        compiled_here = not effects.cache_hits
        if self._wants_cudagraphs and (effects.cudagraph_skips or not effects.has_cudagraphs()):
            why = "; ".join(dict.fromkeys(effects.cudagraph_skips)) or "none was recorded"
            yield notice(
                "some-cudagraphs" if effects.has_cudagraphs() else "no-cudagraphs", why=why
            )
        if self._wants_freezing and compiled_here and not effects.froze:
            yield notice("not-frozen")
        if self._options.inductor.get("max_autotune") and compiled_here and not effects.autotuned:
            yield notice("not-autotuned")

    def _idle_rewrites(self) -> Iterator[Notice]:
        if self.target.transforms.filled and not decode_attention.calls:
            yield notice("not-filled")
        if self.target.transforms.matvec and not matvec.calls:
            yield notice("no-matvec")

    def host_time(self, ready: Callable[[], Inputs]) -> tuple[float, float, float]:
        if self.workload.effects.python_state or self.tracing.limited_functions():
            raise NotMeasured("its guards choose among graphs, so they cannot be skipped")

        def after_the_last() -> Callable[[], object]:
            self.wait()
            return functools.partial(self.call, ready())

        with self.pipelined():
            return host_seconds(after_the_last)

    def count_kernels(self, bound: Inputs) -> KernelCount:
        return count_kernels(lambda: self.call(bound), self.target)

    def kernels(self, bound: Inputs, stages: bool) -> KernelListing:
        if self._cannot_list:
            raise NotMeasured(self._cannot_list)
        self.refuse_to_list_a_capture()
        reader, call = InductorKernels(self.workload.module), lambda: self.call(bound)
        if self._wants_cudagraphs and self._effects.has_cudagraphs():
            return reader.replayed(call, stages).listing()
        return reader.watched(call, self._on_gpu, stages).listing()


def count_kernels(call: Callable[[], object], target: Target) -> KernelCount:
    if target.on_gpu:
        return launches.on_gpu(call)
    counter = launches.OpCounter()
    with (
        counter,
        inductor_hooks.routing_kernel_calls(lambda _, run, args: counter.run_op(run, (), {})),
    ):
        call()
    return KernelCount(counter.count, "calls")


def prepare(workload: Workload, target: Target) -> Compiled:
    if target.variant in ("cudagraphs", "gemv") and target.device.type != "cuda":
        raise Unsupported("CUDA graphs need a CUDA device")
    if target.variant == "triton-only" and not target.on_gpu:
        raise Unsupported("Triton kernels need a GPU to run on")
    target.enter("compile")
    toolchain.keep_precompiled_headers()
    return Inductor(workload, target)


def probe(device: str) -> str:
    return toolchain.probe_cpp() if device == "cpu" else toolchain.probe_triton()


def stages(details: dict[str, Any]) -> Stages:
    return Stages([dynamo_stage("AOTAutograd", "aot_eager")], "Inductor")


def repro(workload: Workload, target: Target, details: dict[str, Any]) -> Repro:
    return calling_torch_compile(options_of(target), None)


def startup_lines(workload: Workload, target: Target, remedy: str) -> str:
    compiling = "compiled = torch.compile(model)\n"
    if remedy == "blocks":
        transforms = ModelTransforms(regions="blocks")
        blocks = submodules.find_regions(workload, replace(target, transforms=transforms))
        compiling = submodules.regions_snippet(workload.module, blocks, "") + "compiled = model\n"
    calling = snippets.calling("compiled", workload, target)
    return _BEFORE_COMPILING.get(remedy, "") + compiling + calling
