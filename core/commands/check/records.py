"""The row and request of `check`."""

from dataclasses import dataclass, field
from pathlib import Path

from crosspath.commands.breaks.records import BreaksResult, BreakTrace
from crosspath.records.breaks import Change
from crosspath.records.row import PassResult, Record
from crosspath.runtime.protocol import Request


@dataclass(kw_only=True)
class GateCounts(Record):
    compiles: int | None = None
    """Over the model's `calls()`. None if it has none."""
    guards: list[str] = field(default_factory=list)
    """The guard that failed before each recompile."""
    exports: bool | None = None
    """With `--gate export`, whether `torch.export` takes the model."""
    export_failure: str | None = None
    """Why it does not."""
    kernel_count: int | None = None
    """With `--gate kernels`, how many kernels Inductor runs."""


@dataclass(kw_only=True)
class CheckResult(BreaksResult):
    counts: GateCounts = field(default_factory=GateCounts)
    passed: bool = False
    """Whether nothing regressed."""
    changes: list[Change] = field(default_factory=list)
    """Each difference from the baseline."""


class Gate(Request[PassResult[BreakTrace, GateCounts]], frozen=True):
    handler = "commands.check.worker:gate"
    # Files are named from here.
    root: Path
    gates: tuple[str, ...]
    # Whether a model that compiles its own submodules is left as it is.
    as_built: bool
