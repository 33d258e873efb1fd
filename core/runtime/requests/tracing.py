"""Tracing a model that this worker built."""

from pathlib import Path

from crosspath.base.records import Gated, Traced
from crosspath.runtime.protocol import Open, Request


class OpenTracer(Open, frozen=True):
    preload = ("crosspath.worker.tracing",)


class FindBreaks(Request[Traced], frozen=True):
    pass


class Gate(Request[Gated], frozen=True):
    # Files are named from here.
    root: Path
    gates: tuple[str, ...]
