"""Counts the calls that go round a compiled module, to the module itself."""

import atexit
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from torch import nn

from crosspath.base.frames import calling_site, file_and_line
from crosspath.commands.watch.records import Event, UncompiledModule

_TELL_EVERY_S = 1.0


class UncompiledCounter:
    def __init__(self, root: Path, tell: Callable[[Event], None]) -> None:
        self._root, self._tell = root, tell
        self._calls = Counter[tuple[str, bool, tuple[str, int] | None]]()
        self._told, self._told_at = self._calls.copy(), 0.0
        atexit.register(self.tell)

    def on_call(self, module: nn.Module) -> None:
        key = (type(module).__name__, module.training, calling_site())
        self._calls[key] += 1
        if key not in self._told or time.monotonic() > self._told_at + _TELL_EVERY_S:
            self.tell()

    def tell(self) -> None:
        calls, told = self._calls.copy(), self._told
        self._told, self._told_at = calls, time.monotonic()
        for (module, training, site), count in calls.items():
            if count != told[module, training, site]:
                line = file_and_line(site, self._root) if site else None
                self._tell(Event(uncompiled=UncompiledModule(module, training, line, count)))
