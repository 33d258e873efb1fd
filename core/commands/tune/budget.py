"""How long the search may go on, so that confirming and exporting still fit."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from crosspath.commands.tune.records import TuneResult

# Until the default has compiled, nothing is known of this model's costs.
_UNKNOWN_RESERVE = 0.3
# The share of a compile that warm caches do not save.
_WARM = 0.25
_FINALISTS = 4
# The least that timing a row is taken to need.
_TIMING_S = 1.2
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

    def for_search(self, rows: Sequence[TuneResult], waiting: int, timing_s: float) -> float:
        """`waiting` rows have yet to be timed, which last took `timing_s` a row."""
        default_s = next((row.standing.cost_s for row in rows if row.candidate.is_default), None)
        eager_s = next((row.standing.cost_s for row in rows if row.is_eager), None)
        if default_s is None or eager_s is None:
            return self.left_s - _UNKNOWN_RESERVE * self.seconds
        load_s = min(eager_s, default_s)
        warm_s = load_s + _WARM * (default_s - load_s)
        # The two leaders and the default start again, and so does eager, which only loads.
        restarts_s = max(warm_s, (3 * warm_s + load_s) / self.at_once)
        timing_s = max(timing_s, _TIMING_S) * (waiting + _FINALISTS)
        export_s = warm_s if self.exports else 0
        return self.left_s - restarts_s - timing_s - export_s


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
