"""The findings and requests of `doctor`."""

from dataclasses import dataclass
from typing import Literal

from crosspath.runtime.protocol import Open, Request

Tool = Literal["torch", "cpp", "triton", "onnx", "jax", "transformers"]


@dataclass(frozen=True)
class Finding:
    subject: str
    works: bool
    detail: str
    fix: str = ""


class OpenProbes(Open, frozen=True):
    handler = "commands.doctor.worker:open_probes"


class Probe(Request[str], frozen=True):
    handler = "commands.doctor.worker:probe"
    tool: Tool
