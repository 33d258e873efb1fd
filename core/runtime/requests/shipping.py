"""Handing over what `Verify` compiled."""

from pathlib import Path
from typing import Any

from crosspath.base.notices import Notice
from crosspath.base.tuning import Described
from crosspath.runtime.protocol import Request
from crosspath.runtime.requests.building import Plan


class Describe(Request[Described], frozen=True):
    pass


class Ship(Request[list[Notice]], frozen=True):
    """Fills the folder, and has its check.py pass in another process."""

    plan: Plan
    folder: Path
    # The reference for the model's calls, if they are to be the samples.
    calls: Path | None
    # The start of the manifest.
    about: dict[str, Any]
