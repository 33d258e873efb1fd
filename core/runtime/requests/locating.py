"""Compiling a case once more, with taps on it."""

from crosspath.base.records import Location
from crosspath.runtime.protocol import Request
from crosspath.runtime.requests.building import Plan


class WatchModules(Request[tuple[Location | None, bool]], frozen=True):
    """Where the fault is, if it is still there, and whether lines could say more."""

    plan: Plan


class WatchLines(Request[tuple[Location | None, bool]], frozen=True):
    """The line, if one is found, and whether the fault vanished."""

    plan: Plan
    module: str
