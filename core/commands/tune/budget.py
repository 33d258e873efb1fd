"""How long the search may go on, so that confirming and exporting still fit."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from crosspath.base.tuning import TuneResult

# Until the default has compiled, nothing is known of this model's costs.
_UNKNOWN_RESERVE = 0.3
# The share of a compile that warm caches do not save.
_WARM = 0.35
_FINALISTS = 3
# Timing takes this long a row, or else this many calls.
_TIMING_S, _CALLS = 1.2, 16
_CHECK_S = 8.0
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

    def for_search(self, default: TuneResult, eager: TuneResult, waiting: int) -> float:
        """`waiting` rows have yet to be timed."""
        if default.cost_s is None or eager.cost_s is None:
            return self.left_s - _UNKNOWN_RESERVE * self.seconds
        load_s = min(eager.cost_s, default.cost_s)
        warm_s = load_s + _WARM * (default.cost_s - load_s)
        restarts_s = warm_s * math.ceil(_FINALISTS / self.at_once)
        timing_s = _timing_s([default, eager]) * (waiting + 2 * _FINALISTS)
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


def _timing_s(rows: Sequence[TuneResult]) -> float:
    call_ms = min((row.latency_ms.median for row in rows if row.latency_ms), default=0)
    return max(_TIMING_S, _CALLS * call_ms / 1000)
