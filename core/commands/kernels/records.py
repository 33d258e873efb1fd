"""Generating kernels for a chip, which the case has as its device."""

from typing import ClassVar

from crosspath.records.measurements import Compilation, KernelList, Profile
from crosspath.records.row import PassResult
from crosspath.runtime.protocol import Open, Request


class OpenCrossCompiler(Open, frozen=True):
    handler = "commands.kernels.worker:open_cross_compiler"
    preload = ("crosspath.commands.breaks.worker",)
    # So that the answer is the same on a machine that has a GPU.
    variables: ClassVar[dict[str, str]] = {"CUDA_VISIBLE_DEVICES": ""}


class CrossCompile(Request[PassResult[Compilation, Profile, KernelList]], frozen=True):
    handler = "commands.kernels.worker:cross_compile"
    stages: bool
