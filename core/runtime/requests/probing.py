"""Trying the tools, for `doctor`."""

from typing import Literal

from crosspath.runtime.protocol import Open, Request

Tool = Literal["torch", "cpp", "triton", "onnx", "jax", "transformers"]


class OpenProbes(Open, frozen=True):
    pass


class Probe(Request[str], frozen=True):
    tool: Tool
