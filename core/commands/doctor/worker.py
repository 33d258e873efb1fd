"""Runs the smallest real use of a tool. A probe returns what it found, or raises."""

import importlib.util

from crosspath.commands.doctor.records import ProbePath, ProbeTransformers
from crosspath.worker.context import WorkerContext


def probe_path(context: WorkerContext, request: ProbePath) -> str:
    return importlib.import_module(request.module).probe(context.case.device)


def probe_transformers(context: WorkerContext, request: ProbeTransformers) -> str:
    import transformers

    return f"transformers {transformers.__version__}"
