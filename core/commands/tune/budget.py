"""How long the search may go on, so that confirming and exporting still fit."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from crosspath.base.tuning import TuneResult

# Until the default has compiled, nothing is known of this model's costs.
_UNKNOWN_RESERVE = 0.3
# The share of a compile that warm caches do not save.
_WARM = 0.35
_FINALISTS = 3
# The least that timing a row, and checking an export, are taken to need.
_TIMING_S, _CHECK_S = 1.2, 5.0
_POLL_S = 0.25


@dataclass(frozen=True)
class Budget:
    started: float
    seconds: float
    at_once: int
    exports: bool

    @property
    def left_s(self) -> float:
        return self.started + self.seconds - time.monotonic()

    def for_search(
        self, default: TuneResult, eager: TuneResult, waiting: int, timing_s: float
    ) -> float:
        """`waiting` rows have yet to be timed, which last took `timing_s` a row."""
        if default.cost_s is None or eager.cost_s is None:
            return self.left_s - _UNKNOWN_RESERVE * self.seconds
        load_s = min(eager.cost_s, default.cost_s)
        warm_s = load_s + _WARM * (default.cost_s - load_s)
        restarts_s = warm_s * math.ceil(_FINALISTS / self.at_once)
        timing_s = max(timing_s, _TIMING_S) * (waiting + 2 * _FINALISTS)
        return self.left_s - restarts_s - timing_s - (warm_s + _CHECK_S if self.exports else 0)


@contextlib.contextmanager
def stopped_when(is_due: Callable[[], bool], stop: Callable[[], None]) -> Iterator[threading.Event]:
    """Calls `stop` from another thread once `is_due`, and then sets the event."""
    over, stopped = threading.Event(), threading.Event()

    def watch() -> None:
        while not over.wait(_POLL_S):
            if is_due():
                stopped.set()
                stop()
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield stopped
    finally:
        over.set()
        watcher.join()
