"""PyTorch as written, one op at a time."""

import itertools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from crosspath.base.errors import PathError
from crosspath.capture.internals.names import allocator_events
from crosspath.capture.kernels import launches
from crosspath.capture.kernels.op_profiler import OpProfiler, count_own_ops
from crosspath.models.workload.module_state import SCALARS, Checkpoint
from crosspath.models.workload.tree import Structure
from crosspath.models.workload.workload import Inputs, Outcome, Workload, to_outcome
from crosspath.paths import snippets, standalone
from crosspath.paths.contract import (
    Compiled,
    KernelCount,
    KernelListing,
    NotMeasured,
    QueuesCalls,
    StandIn,
    Target,
    Unsupported,
)
from crosspath.paths.io_spec import IOSpec, Package
from crosspath.paths.standalone.cuda_graph import graphed

CAPABILITIES = {
    "compiler": "eager",
    "ranks": "processes",
    "weight_copies": 1,
    "takes_draws": True,
    "export_kind": "settings",
}
VARIANTS = {
    "eager": {
        "summary": "PyTorch as written, one op at a time",
        "default_on": ("cpu", "cuda"),
        "generates_on": ("cpu", "cuda"),
        "tune_order": 2,
        "remedies": {"": "files"},
        "probes": {
            "cpu": "Run `pip install torch`.",
            "cuda": "It needs an NVIDIA GPU, its driver and a CUDA build of torch.",
        },
        "strategy": "none",
        "compile_effort": 0,
    }
}
KNOBS = (
    {"name": "buckets", "needs": ["cuda"]},  # for `captured`
    "captured",
    "channels-last",
    "joined",
    "checkpoint",
    "threads",
    "tf32",
    "float16",
    "autocast-float16",
    "bfloat16",
    "autocast-bfloat16",
    "int8",
    "int4",
    "fp8",
)


class TorchCallable(QueuesCalls):
    """Anything that is called like the module and keeps its state in the module."""

    uses_the_modules_data = True

    def __init__(self, workload: Workload, target: Target, function: Callable[..., Any]) -> None:
        self.workload, self.target, self.function = workload, target, function
        self._on_gpu = target.on_gpu
        if target.transforms.captured:
            self.function = _graph_captured(function, workload)
        effects = workload.effects
        self._start = Checkpoint(workload.module, effects.state + effects.python_state)
        self._loaded_bytes = torch.accelerator.memory_allocated() if self._on_gpu else 0
        # The latest inputs as they were given, if a call changes their objects.
        self._as_bound: Structure | None = None
        self._is_used = False
        # By the inputs that are timed: those, and the values that they came with.
        self._unvaried: dict[int, tuple[Inputs, list[Tensor]]] = {}

    def bind(self, inputs: Inputs) -> Inputs:
        if self.workload.effects.objects:
            self._as_bound, self._is_used = Structure(inputs), False
        return inputs

    def vary(self, bound: Inputs) -> bool:
        tensors = [x.detach() for x in bound.tensors()]
        if self.workload.effects.changes_inputs or not all(x.is_contiguous() for x in tensors):
            return False
        if id(bound) not in self._unvaried:
            self._unvaried[id(bound)] = bound, [x.clone() for x in tensors]
        has_floats = any(x.is_floating_point() for x in tensors)
        for tensor, values in zip(tensors, self._unvaried[id(bound)][1], strict=True):
            if values.is_floating_point():
                tensor.copy_(values * random.uniform(0.9, 1.0))
            elif not has_floats and values.ndim > 1:
                tensor.copy_(values.roll(random.randrange(values.shape[-1] or 1), -1))
        return True

    def call(self, bound: Inputs) -> tuple[Any, Inputs]:
        if self._as_bound:  # timed calls are bound anew, and so never wait for this
            if self._is_used:
                self._as_bound.restore()
            self._is_used = True
        output = self.workload.step(self.function, bound, self.target.mixed_precision())
        if self.waits:
            self.wait()
        return output, bound

    def wait(self) -> None:
        if self._on_gpu:
            torch.accelerator.synchronize()

    def read(self, raw: tuple[Any, Inputs]) -> Outcome:
        return to_outcome(self.workload.observe(*raw))

    def shared_memory(self, raw: tuple[Any, Inputs]) -> dict[str, str]:
        return self.workload.shared_memory(*raw)

    def reset(self) -> None:
        self._start.restore()

    def as_module(self) -> nn.Module:
        return StandIn(self.workload.module, self.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.target.mixed_precision():
            return self.function(*args, **kwargs)

    def count_kernels(self, bound: Inputs) -> KernelCount:
        if self._on_gpu:
            return launches.on_gpu(lambda: self.call(bound))
        with launches.OpCounter() as counter:
            self.call(bound)
        return KernelCount(counter.count, "ops")

    def refuse_to_list_a_capture(self) -> None:
        if self.target.transforms.captured:
            raise NotMeasured("a captured call runs no op that its kernels could be named after")

    def kernels(self, bound: Inputs, stages: bool) -> KernelListing:
        self.refuse_to_list_a_capture()
        findings = OpProfiler(self.workload.module).findings(lambda: self.call(bound), self._on_gpu)
        count_own_ops(findings, findings.builders)
        return findings.listing()

    def cpu_memory(self, bound: Inputs) -> tuple[int, str] | None:
        """Resident memory would count the holes that glibc leaves, which can be most of it."""
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
            self.call(bound)
        held = itertools.accumulate(allocator_events(profiler), initial=0)
        return max(held), "peak of torch's CPU allocator"

    def gpu_memory(self, bound: Inputs) -> tuple[int, str]:
        torch.accelerator.reset_peak_memory_stats()
        self.call(bound)
        added = torch.accelerator.max_memory_allocated() - self._loaded_bytes
        idle = _idle_in_graph_pools() if self.target.device.type == "cuda" else 0
        return added + idle, "peak of torch's GPU allocator"


def _idle_in_graph_pools() -> int:
    """A CUDA graph works in memory that it holds without allocating, so the peak misses it."""
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if any(segment["segment_pool_id"])
    )


class Eager(TorchCallable):
    def compiles(self) -> int:
        return 0

    def snippet(self) -> str:
        return snippets.calling("model", self.workload, self.target)

    def export(self, folder: Path, io_spec: IOSpec) -> Package:
        return Package("torch", standalone.file_of("torch_loader"))


def prepare(workload: Workload, target: Target) -> Compiled:
    target.enter("run")
    return Eager(workload, target, workload.module)


def _graph_captured(function: Callable[..., Any], workload: Workload) -> Callable[..., Any]:
    if workload.effects.inputs:
        raise Unsupported("a captured call works on copies, and the model changes its inputs")
    if workload.effects.python_state:
        raise Unsupported("a captured call runs no Python, and the model keeps Python state")
    given = (*workload.inputs.args, *workload.inputs.kwargs.values())
    if not all(isinstance(value, (Tensor, *SCALARS)) for value in given):
        raise Unsupported("a captured call takes tensors and numbers, not containers of them")
    return graphed(function)


def probe(device: str) -> str:
    if device == "cpu":
        return f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}"
    if not torch.cuda.is_available():
        raise PathError("torch sees no GPU" if torch.version.cuda else "torch has no CUDA")
    torch.ones(4, device="cuda").sum().item()
    return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"


def startup_lines(workload: Workload, target: Target, remedy: str) -> str:
    return snippets.calling("model", workload, target)
