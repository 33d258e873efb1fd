"""Inductor, with the kernels of the files that `kernels --extract` wrote and someone edited."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from crosspath.base.errors import describe
from crosspath.base.notices import notice
from crosspath.capture.internals.replacing import Replacing
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.contract import Compiled, Facts, Target
from crosspath.paths.export.dynamic_shapes import input_signature
from crosspath.paths.inductor.path import Inductor
from crosspath.paths.toolchain import keep_precompiled_headers
from crosspath.runtime.protocol import Failure


class Replaced(Inductor):
    def __init__(self, workload: Workload, target: Target) -> None:
        self._files: dict[str, Path] = {}
        launches = {}
        for file in map(Path, target.transforms.kernel_files):
            module = _load(file)
            if other := self._files.get(module.REPLACES):
                raise _refusal(
                    f"{other.name} and {file.name} replace the same kernel.",
                    "Move one of them out.",
                )
            self._files[module.REPLACES], launches[module.REPLACES] = file, module.launch
        self._replacing = self.in_force.enter_context(Replacing(launches))
        self._first: Inputs | None = None
        super().__init__(workload, target)
        self._cannot_list = "its kernels are your own files"

    def bind(self, inputs: Inputs) -> Inputs:
        """Into the first call's tensors, so that a result which is kept by address goes stale."""
        first, workload = self._first, self.workload
        if workload.effects.changes_inputs or not all(x.is_contiguous() for x in inputs.tensors()):
            return super().bind(inputs)
        if first is None or input_signature(workload, first) != input_signature(workload, inputs):
            self._first = first or inputs
            return inputs
        held = iter(first.tensors())
        return map_tensors(inputs, lambda new: next(held).copy_(new))

    def facts(self) -> Facts:
        facts, replaced = super().facts(), self._replacing.replaced
        if unfit := [file.name for digest, file in self._files.items() if digest not in replaced]:
            raise _refusal(
                f"{', '.join(unfit)}: this model's graph has no such kernel.",
                "Give the sizes, dtype, device and options with which it was extracted, or extract "
                "again and move your edit over.",
            )
        facts.replaced = [name for names in replaced.values() for name in dict.fromkeys(names)]
        facts.notices.append(notice("replaced", files=[file.name for file in self._files.values()]))
        return facts


def prepare(workload: Workload, target: Target) -> Compiled:
    target.enter("compile")
    keep_precompiled_headers()
    return Replaced(workload, target)


def _load(file: Path) -> ModuleType:
    """As a module, since Triton reads a kernel's source from that."""
    spec = importlib.util.spec_from_file_location(f"replaced_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))  # never a stale .pyc
    except Exception as error:
        raise _refusal(
            f"{file.name} does not load: {describe(error)}.", "Run it by itself to see more."
        ) from error
    if not (isinstance(getattr(module, "REPLACES", None), str) and hasattr(module, "launch")):
        raise _refusal(
            f"{file.name} has no REPLACES or no launch.", "Start from `kernels --extract DIR`."
        )
    return module


def _refusal(cause: str, fix: str) -> Failure:
    return Failure("failed", "compile", cause, notice=notice("kernel-refused", fix=fix))
