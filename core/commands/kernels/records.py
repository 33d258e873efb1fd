"""Generating kernels for a chip, which the case has as its device."""

from dataclasses import dataclass
from typing import ClassVar

from crosspath.records.measurements import Inspected, Listed, Verified
from crosspath.runtime.protocol import Open, Request


@dataclass(kw_only=True)
class Generated(Listed, Inspected, Verified):
    """Nothing ran, so most figures stay empty."""


class OpenCrossCompiler(Open, frozen=True):
    handler = "commands.kernels.worker:open_cross_compiler"
    preload = ("crosspath.commands.breaks.worker",)
    # So that the answer is the same on a machine that has a GPU.
    variables: ClassVar[dict[str, str]] = {"CUDA_VISIBLE_DEVICES": ""}


class CrossCompile(Request[Generated], frozen=True):
    handler = "commands.kernels.worker:cross_compile"
    stages: bool
