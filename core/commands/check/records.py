"""The row and request of `check`."""

from dataclasses import dataclass, field
from pathlib import Path

from crosspath.commands.breaks.records import BreaksResult, Traced
from crosspath.records.breaks import Change
from crosspath.runtime.protocol import Request


@dataclass(kw_only=True)
class Gated(Traced):
    # Over the model's calls(); None if it has none.
    compiles: int | None = None
    # The guard that failed before each recompile.
    guards: list[str] = field(default_factory=list)
    exports: bool | None = None
    export_failure: str | None = None
    kernel_count: int | None = None


@dataclass(kw_only=True)
class CheckResult(Gated, BreaksResult):
    passed: bool = False
    changes: list[Change] = field(default_factory=list)


class Gate(Request[Gated], frozen=True):
    handler = "commands.check.worker:gate"
    # Files are named from here.
    root: Path
    gates: tuple[str, ...]
