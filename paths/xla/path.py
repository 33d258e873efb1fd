"""JAX and XLA."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import torch
from torch import Tensor, nn

from crosspath.base.notices import notice
from crosspath.capture.kernels import hlo_text, launches
from crosspath.capture.kernels.hlo_kernels import HloKernels
from crosspath.capture.kernels.hlo_thunks import thunk_times
from crosspath.models.workload.training import cotangent
from crosspath.paths import standalone
from crosspath.paths.contract import (
    CallFacts,
    Compiled,
    Facts,
    Inputs,
    KernelCount,
    KernelListing,
    NotMeasured,
    Outcome,
    QueuesCalls,
    Target,
    Workload,
)
from crosspath.paths.export import dynamic_shapes, flatten
from crosspath.paths.export.graph import stand_in
from crosspath.paths.export.padding import Padded
from crosspath.paths.io_spec import IOSpec, Package
from crosspath.paths.xla.arrays import find_device, platform_of, to_jax, to_torch
from crosspath.paths.xla.blame import repro, stages
from crosspath.paths.xla.export import serialize
from crosspath.paths.xla.lowering import Lowering, training_step
from crosspath.runtime.memory import added_during, release_free_memory

__all__ = ["prepare", "probe", "repro", "stages"]

CAPABILITIES = {
    "compiler": "xla",
    "packages": ("jax", "jaxlib"),
    "uses_torch_export": True,
    "more_variants": "declared",
    "ranks": "mesh",
    "mesh_module": "crosspath.paths.xla.mesh",
    "compile_effort": 2,
    "weight_copies": 2.5,
    "export_kind": "stand-alone",
}
VARIANTS = {
    "xla": {
        "summary": "JAX and XLA, through crosspath's lowering of the exported graph",
        "default_on": ("cpu", "cuda"),
        "generates_on": ("cpu", "cuda"),
        "tune_order": 5,
        "probes": {"cpu": "Run `pip install jax`.", "cuda": ""},
        "strategy": "static",
    },
    "xla:buckets": {
        "summary": "pads the axes that change to a power of two, so that fewer shapes compile",
        "strategy": "buckets",
        "shapes_only": True,
    },
}
# No threads, since that count is the whole process's. On the CPU it multiplies in float32 alone.
KNOBS = (
    "buckets",
    "tf32",
    "float16",
    {"name": "bfloat16", "needs": ["gpu"]},
    "int8",
    "int4",
    "fp8",
)


@dataclass
class Executable:
    """The model compiled for one set of shapes."""

    executable: Any
    weights: list[jax.Array]
    signature: flatten.Signature
    draws_random: bool
    graph: torch.fx.GraphModule
    cotangents: list[jax.Array]


@dataclass
class Bound:
    program: Executable
    inputs: list[jax.Array]


class Xla(QueuesCalls):
    estimates_gpu_memory = True

    def __init__(self, workload: Workload, target: Target) -> None:
        self._workload, self._target = workload, target
        self._device = find_device(target.device)
        jax.config.update("jax_default_device", self._device)
        # On a GPU, JAX multiplies float32 matrices in TF32 unless it is told not to.
        precision = "tensorfloat32" if target.dtype == "tf32" else "highest"
        jax.config.update("jax_default_matmul_precision", precision)
        self._programs: dict[str, Executable] = {}
        self._weights: dict[int, tuple[torch.Tensor, jax.Array]] = {}
        self._remarks: dict[str, None] = {}
        self._key: jax.Array | None = None
        self._form: dict[str, str] = {}
        self._guard: str | None = None
        self.reset()

    def bind(self, inputs: Inputs) -> Bound:
        arrays = self._arrays(inputs)
        form = dynamic_shapes.input_signature(self._workload, inputs)
        key = repr(form)
        if key not in self._programs:
            self._guard = dynamic_shapes.first_difference(self._form, form)
            self._programs[key] = self._compile(inputs, arrays)
        self._form = form
        return Bound(self._programs[key], jax.block_until_ready(arrays))

    def call(self, bound: Bound) -> tuple[Executable, list[jax.Array]]:
        program = bound.program
        key = self._key if program.draws_random else None
        outputs, key = program.executable(
            program.weights, bound.inputs, self._state, program.cotangents, key
        )
        if self.waits:
            for output in outputs:
                output.block_until_ready()
        else:
            self._running = outputs
        if key is not None:
            self._key = key
        program.signature.carry(outputs, bound.inputs, self._state)
        return program, outputs

    def wait(self) -> None:
        jax.block_until_ready(self._running)

    def read(self, raw: tuple[Executable, list[jax.Array]]) -> Outcome:
        signature, outputs = _results(raw)
        return signature.outcome(outputs)

    def as_module(self) -> nn.Module:
        return stand_in(self, self._workload, self._target, _results)

    def reset(self) -> None:
        state = [to_jax(tensor, self._device) for tensor in self._workload.state()]
        self._state = jax.block_until_ready(state)

    def compiles(self) -> int:
        return len(self._programs)

    def facts(self) -> Facts:
        facts = Facts(notes=list(self._remarks))
        is_half = self._target.dtype in ("bfloat16", "float16")
        texts = (program.executable.as_text() for program in self._programs.values())
        if (
            is_half
            and self._device.platform == "cpu"
            and any(map(hlo_text.multiplies_in_float32, texts))
        ):
            facts.notices.append(notice("upcasts", dtype=self._target.dtype, ops="matmuls"))
        return facts

    def latest_call(self) -> CallFacts:
        return CallFacts(self._guard)

    def count_kernels(self, bound: Bound) -> KernelCount:
        if self._target.on_gpu:
            return launches.on_gpu(lambda: self.call(bound))
        count = hlo_text.count_instructions(bound.program.executable.as_text())
        if not count:
            raise NotMeasured("no instruction was found in XLA's optimised program")
        return KernelCount(count, "thunks")

    def kernels(self, bound: Bound, stages: bool) -> KernelListing:
        reader = HloKernels(bound.program.executable.as_text(), bound.program.graph)
        if self._target.on_gpu:
            return reader.on_gpu(launches.typical_call(lambda: self.call(bound))).listing()
        return reader.on_cpu(thunk_times(lambda: self.call(bound))).listing()

    def cpu_memory(self, bound: Bound) -> tuple[int, str]:
        return added_during(lambda: self.call(bound)), "resident memory"

    def gpu_memory(self, bound: Bound) -> tuple[int, str]:
        plan = bound.program.executable.memory_analysis()
        needed = plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
        return needed, "estimate from XLA's buffer plan"

    def _compile(self, inputs: Inputs, arrays: list[jax.Array]) -> Executable:
        program, signature = flatten.export(self._workload, inputs, self._target)
        self._target.enter("lowering")
        lowering = Lowering(program, on_gpu=self._device.platform != "cpu")
        # Weights are arguments: as constants, XLA would fold them and compile for minutes.
        weights = [self._weight(tensor) for tensor in lowering.weights]
        if lowering.draws_random and self._key is None:
            self._key = jax.random.key(torch.initial_seed())

        trained = self._trained(lowering, inputs)
        cotangents = [
            to_jax(cotangent(index, tuple(end.shape), end.dtype, "cpu"), self._device)
            for index, end in enumerate(signature.seeded.values())
        ]

        def model(weights: Any, inputs: Any, state: Any, cotangents: Any, key: Any) -> Any:
            if trained:
                given, positions = [*weights, *inputs, *state], list(trained.values())
                outputs = training_step(lowering, signature, positions, given, cotangents, key)
            else:
                outputs = lowering(weights, inputs + state, key)
            return outputs, None if key is None else jax.random.split(key)[0]

        key = self._key if lowering.draws_random else None
        given = (weights, arrays, self._state, cotangents, key)
        # Donating the state lets XLA update it where it lies.
        lowered = jax.jit(self._over_devices(model, given), donate_argnames="state").lower(*given)
        signature.output_names[:0] = trained
        self._remarks |= lowering.remarks | dict.fromkeys(signature.notes)
        self._target.enter("compile")
        release_free_memory()  # what export left, before the compile that is this worker's peak
        executable = lowered.compile(self._target.variant_options or None)
        self._target.enter("run")
        graph = lowering.program.graph_module
        return Executable(executable, weights, signature, lowering.draws_random, graph, cotangents)

    def _trained(self, lowering: Lowering, inputs: Inputs) -> dict[str, list[int]]:
        """For each gradient, its tensor's positions among the weights and inputs."""
        positions = defaultdict(list)
        for position, tensor in enumerate([*lowering.weights, *inputs.tensors()]):
            positions[id(tensor)].append(position)
        sources = self._workload.trainable(inputs)
        return {name: positions[id(tensor)] for name, tensor in sources.items()}

    def _weight(self, tensor: torch.Tensor) -> jax.Array:
        """Copied once, however many names and programs share it."""
        if id(tensor) not in self._weights:
            self._weights[id(tensor)] = tensor, self._placed_weight(tensor)
        return self._weights[id(tensor)][1]

    # A mesh of devices does these three in its own way.

    def _placed_weight(self, tensor: torch.Tensor) -> jax.Array:
        return to_jax(tensor, self._device)

    def _arrays(self, inputs: Inputs) -> list[jax.Array]:
        return [to_jax(tensor, self._device) for tensor in inputs.tensors()]

    def _over_devices(
        self, model: Callable[..., Any], given: tuple[Any, ...]
    ) -> Callable[..., Any]:
        return model


class ExportedXla(Xla):
    """Runs the very module that is to ship, whose open axes have rules of their own."""

    def __init__(self, workload: Workload, target: Target) -> None:
        super().__init__(workload, target)
        self._files = files = serialize(workload, target)
        self._module = jax.export.deserialize(files.module)
        self._remarks |= files.lowering.remarks | dict.fromkeys(files.graph.signature.notes)

    def bind(self, inputs: Inputs) -> Bound:
        self._files.graph.shapes.check(inputs)
        return super().bind(inputs)

    def facts(self) -> Facts:
        facts = super().facts()
        facts.notices += self._files.notices
        return facts

    def export(self, folder: Path, io_spec: IOSpec) -> Package:
        files, options = self._files, self._target.variant_options
        files.write(folder)
        settings = {"compiler_options": options, "platform": platform_of(self._target.device)}
        without = ("torch", "onnxruntime", "transformers")
        return files.graph.package("jax", standalone.file_of("jax_loader"), settings, without)

    def as_module(self) -> nn.Module:
        return stand_in(self, self._workload, self._target, _results, self._files.graph)

    def _compile(self, inputs: Inputs, arrays: list[jax.Array]) -> Executable:
        def model(weights: Any, inputs: Any, state: Any, cotangents: Any, key: Any) -> Any:
            return self._module.call(weights, inputs, state), None

        files = self._files
        weights = [self._weight(tensor) for tensor in files.weights]
        self._target.enter("compile")
        lowered = jax.jit(model, donate_argnames="state").lower(
            weights, arrays, self._state, [], None
        )
        executable = lowered.compile(self._target.variant_options or None)
        self._target.enter("run")
        graph = files.lowering.program.graph_module
        return Executable(executable, weights, files.graph.signature, False, graph, [])


def _results(raw: tuple[Executable, list[jax.Array]]) -> tuple[flatten.Signature, list[Tensor]]:
    program, outputs = raw
    return program.signature, [to_torch(output) for output in outputs]


def prepare(workload: Workload, target: Target) -> Compiled:
    compiled = (ExportedXla if target.for_export else Xla)(workload, target)
    return Padded(compiled, workload, target) if target.variant == "buckets" else compiled


def probe(device: str) -> str:
    found = find_device(torch.device(device))
    jax.jit(jax.numpy.sin)(jax.device_put(1.0, found)).block_until_ready()
    return f"jax {jax.__version__}, {found.device_kind}"
