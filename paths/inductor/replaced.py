"""Inductor, with the kernels of the files that `kernels --extract` wrote and someone edited."""

import inspect
import re
import shutil
from pathlib import Path
from types import ModuleType

from crosspath.base.errors import describe
from crosspath.base.notices import notice
from crosspath.capture import kernel_sources
from crosspath.capture.internals import replacing
from crosspath.capture.kernels import launches
from crosspath.models.workload.tree import map_tensors
from crosspath.models.workload.workload import Inputs, Workload
from crosspath.paths.contract import Compiled, Facts, IOSpec, Package, Target
from crosspath.paths.export.dynamic_shapes import input_signature
from crosspath.paths.inductor.path import Inductor
from crosspath.paths.toolchain import keep_precompiled_headers
from crosspath.runtime.protocol import Failure


class Replaced(Inductor):
    def __init__(self, workload: Workload, target: Target) -> None:
        self._files = [*map(Path, target.transforms.kernel_files)]
        kernels, places = [*map(_load, self._files)], dict[str, Path]()
        for file, kernel in zip(self._files, kernels, strict=True):
            if (other := places.setdefault(kernel.REPLACES, file)) is not file:
                raise _refusal(
                    f"{other.name} and {file.name} replace the same kernel.",
                    "Move one of them out.",
                )
        self._replacing = self.in_force.enter_context(replacing.Replacing(kernels))
        self._is_exported = False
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

    def audit(self, bound: Inputs) -> str | None:
        """A CUDA graph cannot hold work on another stream that the call does not wait for."""
        if not self._on_gpu or self._wants_cudagraphs or self.target.transforms.captured:
            return None
        used = launches.streams(lambda: self.call(bound))
        with self._replacing.set_aside():
            used -= launches.streams(lambda: self.call(bound))
        return "an edited kernel launches work on another stream" if used else None

    def lines_around_calls(self) -> tuple[str, list[str]]:
        lines, scopes = super().lines_around_calls()
        texts = (inspect.getsource(each).split('"""', 2)[2] for each in (kernel_sources, replacing))
        lines += re.sub(r"(?m)^from crosspath\..*\n", "", "".join(texts))
        place = "Path(__file__).with_name({0.name!r})" if self._is_exported else "Path({1!r})"
        files = ", ".join(place.format(file, str(file)) for file in self._files)
        lines += f"edited = Replacing([*map(load_kernel, [{files}])], insists=True)\n"
        return lines, [*scopes, "edited"]

    def export(self, folder: Path, io_spec: IOSpec) -> Package:
        self._is_exported = True
        for file in self._files:
            shutil.copyfile(file, folder / file.name)
        return super().export(folder, io_spec)

    def facts(self) -> Facts:
        facts, replaced = super().facts(), self._replacing.replaced
        if unfit := self._replacing.unfit():
            raise _refusal(
                f"{', '.join(unfit)}: this model's graph has no such kernel.",
                "Give the sizes, dtype, device and options with which it was extracted, or extract "
                "again and move your edit over.",
            )
        facts.replaced = [name for names in replaced.values() for name in dict.fromkeys(names)]
        facts.notices.append(notice("replaced", files=[file.name for file in self._files]))
        return facts


def prepare(workload: Workload, target: Target) -> Compiled:
    target.enter("compile")
    keep_precompiled_headers()
    return Replaced(workload, target)


def _load(file: Path) -> ModuleType:
    try:
        module = replacing.load_kernel(file)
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
