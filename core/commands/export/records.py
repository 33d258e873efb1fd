"""The row and request of `export`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crosspath.base.notices import Notice
from crosspath.records.measurements import CallChecks, ConsecutiveSteps, VerifiedResult
from crosspath.runtime.protocol import Request


@dataclass(kw_only=True)
class ExportResult(VerifiedResult):
    calls: CallChecks = field(default_factory=CallChecks)
    consecutive: ConsecutiveSteps = field(default_factory=ConsecutiveSteps)
    folder: str | None = None
    """Where the exported files are."""
    files: list[str] = field(default_factory=list)
    """In `folder`. Empty if nothing was exported, and `missing` then says why."""
    passed: bool = False
    """Whether it was exported."""


class Export(Request[list[Notice]], frozen=True):
    """Fills the folder, and has its check.py pass in another process."""

    handler = "commands.export.worker:export"

    folder: Path
    # The reference for the model's calls, if they are to be the samples.
    calls: Path | None
    # The start of the manifest.
    about: dict[str, Any]
    # Whether the loader is to take, and be tried at, no size beyond those of the calls.
    is_narrow: bool = False
