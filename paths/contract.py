"""What a path is: a module with `prepare(workload, target)`, which returns a `Compiled`.

A path only compiles, calls and waits. It never times or judges itself. Its module may also have:

- `CAPABILITIES`, `VARIANTS` and `KNOBS`: literals, whose keys are the fields of `PathInfo`
- `startup_lines(workload, target, remedy) -> str`, for `tune --for startup`
- `probe(device) -> str`, for `doctor`
- `stages(details) -> Stages` and `repro(workload, target, details) -> Repro | None`, for `reduce`.
  `details` are those of its `Facts`.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from crosspath.base.errors import NotMeasured, Unsupported
from crosspath.base.notices import Notice, notice
from crosspath.models.workload.workload import Inputs, Outcome, Workload, to_outcome
from crosspath.paths.io_spec import IOSpec, Package
from crosspath.records.breaks import GraphBreak
from crosspath.records.case import Case, ModelTransforms, threads_a_rank
from crosspath.records.checks import StageListener
from crosspath.records.kernels import Kernel, KernelCount, KernelListing

__all__ = [
    "CallFacts",
    "CannotTell",
    "Compiled",
    "CompilerStage",
    "Facts",
    "IOSpec",
    "Inputs",
    "Kernel",
    "KernelCount",
    "KernelListing",
    "NotMeasured",
    "Outcome",
    "Package",
    "Repro",
    "Stages",
    "StandIn",
    "Target",
    "Unsupported",
    "Workload",
    "to_outcome",
]


@dataclass(frozen=True)
class Target:
    """What to compile for. The workload is already on the device, in the dtype."""

    device: torch.device
    # "float32", "tf32", "bfloat16" or "float16"; "float64" for a model that was built so.
    dtype: str
    autocast: bool = False
    threads: int = 1
    # What follows the colon in the path's name.
    variant: str = ""
    compile_options: dict[str, Any] = field(default_factory=dict)
    # Call this on starting each stage, so that a failure is charged to the right one.
    enter: StageListener = lambda stage: None
    # The settings of a variant from `[tool.crosspath.variants]`.
    variant_options: dict[str, Any] = field(default_factory=dict)
    # As in `Case`. The module has its precision and memory format already.
    transforms: ModelTransforms = field(default_factory=ModelTransforms)
    dynamic_dims: bool = False
    lists_kernels: bool = True
    artifact_dir: Path | None = None
    for_export: bool = False
    same_draws: bool = False
    many_shapes: bool = False

    @classmethod
    def of(cls, case: Case, device: torch.device, dtype: str) -> "Target":
        """`dtype` is the model's own."""
        return cls(
            device=device,
            dtype="tf32" if case.transforms.precision == "tf32" else dtype,
            autocast=case.autocast,
            threads=threads_a_rank(case.threads, case.ranks),
            variant=case.path.variant,
            compile_options=case.compile_options,
            variant_options=case.path.options,
            transforms=case.transforms,
            dynamic_dims=case.dynamic_dims,
            lists_kernels=case.lists_kernels,
            artifact_dir=case.artifact_dir,
            for_export=case.for_export,
            same_draws=case.same_draws,
            many_shapes=case.many_shapes,
        )

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    def mixed_precision(self) -> contextlib.AbstractContextManager[Any]:
        if not self.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, getattr(torch, self.dtype))


@dataclass
class Facts:
    """What a path says about how it ran."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    took_effect: bool = True
    graphs: int | None = None
    breaks: list[GraphBreak] | None = None
    # For what crosspath has a code for. A path's own words go in `notes` and `warnings`.
    notices: list[Notice] = field(default_factory=list)
    # The kernels that edited files took the place of.
    replaced: list[str] = field(default_factory=list)

    def all_notices(self) -> list[Notice]:
        own = (("path-note", self.notes), ("path-warning", self.warnings))
        return [notice(code, text=text) for code, texts in own for text in texts] + self.notices


@dataclass(frozen=True)
class CallFacts:
    """What a path says about its latest call, when shapes change from call to call."""

    # What made it compile, if it did.
    guard: str | None = None
    fell_back: bool = False
    # Where the call was not the one asked for: inputs were padded, or an argument was baked in.
    padding: str | None = None
    baked: str | None = None
    # The guard in words, where it is not already.
    cause: str | None = None


class Compiled(ABC):
    """A workload, ready to be called on one path."""

    # Whether `gpu_memory` is worked out, and not measured.
    estimates_gpu_memory = False
    # Whether each call reads the module's own tensors, and leaves its state in them.
    uses_the_modules_data = False
    # Outputs of the model that it does not have, and says so. Read after `read`.
    unjudged: Collection[str] = ()

    @abstractmethod
    def bind(self, inputs: Inputs) -> Any:
        """Puts inputs where the path wants them, off the clock. They are the path's to change."""

    @abstractmethod
    def call(self, bound: Any) -> Any:
        """Runs and waits. Changes to state and to the bound inputs carry over to the next call."""

    @abstractmethod
    def read(self, raw: Any) -> Outcome:
        """What the latest call returned and changed, named as by `Workload.observe`."""

    @abstractmethod
    def reset(self) -> None:
        """Puts the model's state back to what it was before the first call."""

    def vary(self, bound: Any) -> bool:
        """May give the inputs other values before a timed call, off the clock, and says if so."""
        return False

    def audit(self, bound: Any) -> str | None:
        """A fault that right results can hide. Asked after a trial, so looking may slow it."""
        return None

    def pipelined(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, `call` returns without waiting for the device. Leaving it waits once."""
        raise NotMeasured("this path waits for each call")

    def snippet(self) -> str | None:
        """Plain lines that make `fast` from `model`, `args` and `kwargs`, if there are any."""
        return None

    def export(self, folder: Path, io_spec: IOSpec) -> Package:
        """Writes the files of a path that declares an `export_kind`."""
        raise Unsupported("this path has no files to export")

    def as_module(self) -> nn.Module:
        """Called as the user's module is, it returns what that would, from this path."""
        raise Unsupported("this path cannot stand in for a module")

    def compiles(self) -> int:
        """How often it has compiled so far. A round of timing in which this grows is dropped."""
        return 1

    def shared_memory(self, raw: Any) -> dict[str, str]:
        """As `Workload.shared_memory`, for a path whose results can lie in the caller's tensors."""
        return {}

    def close(self) -> None:
        """Undoes what it changed in the process, before another workload is prepared there."""
        return

    def facts(self) -> Facts:
        return Facts()

    def latest_call(self) -> CallFacts:
        """Asked once after each call that is judged."""
        return CallFacts()

    def host_time(self, ready: Callable[[], Any]) -> tuple[float, float, float]:
        """Seconds in guards, in Python and in graphs. `ready` gives bound inputs for one call."""
        raise NotMeasured("only torch.compile with Inductor is taken apart")

    def count_kernels(self, bound: Any) -> KernelCount:
        raise NotMeasured("this path does not count its kernels")

    def kernels(self, bound: Any, stages: bool) -> KernelListing:
        """Asked last of all. With `stages`, also what lies beneath each kernel's source."""
        raise NotMeasured("this path does not list its kernels")

    def cpu_memory(self, bound: Any) -> tuple[int, str] | None:
        """The most that a call needs, and how that was found. None if it cannot be set apart."""
        return None

    def gpu_memory(self, bound: Any) -> tuple[int, str]:
        """The most GPU memory that a call needs beyond the weights, and how that was found."""
        raise NotMeasured("this path does not report its GPU memory")


class QueuesCalls(Compiled):
    """A path whose `call` waits for the device only while `waits` is set."""

    waits = True

    @abstractmethod
    def wait(self) -> None:
        """For all calls so far."""

    @contextlib.contextmanager
    def pipelined(self) -> Iterator[None]:
        self.waits = False
        try:
            yield
        finally:
            self.waits = True
        self.wait()


class StandIn(nn.Module):
    """Calls `function`, and has every attribute of the module that it stands in for."""

    def __init__(self, original: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.original, self.training, self._function = original, original.training, function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        original = super().__getattr__("original")
        return original if name == "original" else getattr(original, name)


@dataclass(frozen=True)
class CompilerStage:
    """A compiler up to the end of one stage, without the later ones."""

    name: str
    prepare: Callable[[Workload, Target], Compiled]
    # For a script that stops at this stage too.
    repro: "Callable[[Target], Repro] | None" = None


@dataclass(frozen=True)
class Stages:
    """Those that follow tracing, in order. The first that shows a fault is blamed for it."""

    checked: list[CompilerStage]
    # It is blamed if all of those are right.
    last: str


class CannotTell(Exception):
    """The means of checking a stage failed, and not the stage."""


@dataclass(frozen=True)
class Repro:
    """How a script with no crosspath runs `model` on this path."""

    # The body of `compiled(*inputs)`, which returns the results as tensors.
    lines: list[str]
    imports: list[str] = field(default_factory=list)
    # Those whose versions it prints, besides torch.
    packages: list[str] = field(default_factory=list)
