"""The row and request of `export`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crosspath.base.notices import Notice
from crosspath.records.measurements import Called, Timed, Tried, Verified
from crosspath.records.row import Record, Result
from crosspath.runtime.protocol import Request


@dataclass(kw_only=True)
class Shipped(Record):
    dynamic_axes: dict[str, list[int]] = field(default_factory=dict)
    """For each input, the dimensions that change from call to call."""
    folder: str | None = None
    """Where the exported files are."""


@dataclass(kw_only=True)
class ExportResult(Shipped, Called, Tried, Timed, Verified, Result):
    compile_overlapped: bool | None = None
    """Whether other paths compiled at the same time."""
    complexity: int = 0
    """How much there is to adopting the path, from 0 for eager."""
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
