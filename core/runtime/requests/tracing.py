"""Tracing a model that this worker built."""

from pathlib import Path

from crosspath.base.break_records import SettingTrial
from crosspath.base.records import Gated, Traced
from crosspath.runtime.protocol import Open, Request


class OpenTracer(Open, frozen=True):
    preload = ("crosspath.worker.tracing",)


class FindBreaks(Request[Traced], frozen=True):
    pass


class TrySettings(Request[SettingTrial], frozen=True):
    """After `FindBreaks`, and with statements that it gave."""

    settings: tuple[str, ...]


class TrySubmodules(Request[SettingTrial | None], frozen=True):
    """After `FindBreaks`, and last, since it leaves them compiled. None if all of them break."""


class Gate(Request[Gated], frozen=True):
    # Files are named from here.
    root: Path
    gates: tuple[str, ...]
