"""The findings and requests of `doctor`."""

from dataclasses import dataclass

from crosspath.runtime.protocol import Request


@dataclass(frozen=True)
class Finding:
    subject: str
    works: bool
    detail: str
    fix: str = ""


class ProbePath(Request[str], frozen=True):
    handler = "commands.doctor.worker:probe_path"
    module: str


class ProbeTransformers(Request[str], frozen=True):
    handler = "commands.doctor.worker:probe_transformers"
