"""Times the paths of one model in rounds, one path at a time, while the others sleep."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from crosspath import machine
from crosspath.measure import stats
from crosspath.records import RunResult
from crosspath.settings import Settings
from crosspath.workers.messages import Failure
from crosspath.workers.worker import Worker

ROUND_S = 0.02
# OpenMP's threads spin for about 11 ms after their last work.
_SETTLE_S = 0.012
_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 5, 12, 60
_SECONDS_A_PATH = 2.0
_PRECISE_WITHIN = 0.025
_TOLERATED_FOREIGN_CORES = 0.2


@dataclass
class Entrant:
    row: RunResult
    worker: Worker
    # The worker's caches, which a warm compile starts from.
    folder: Path


def time_in_rounds(
    entrants: Sequence[Entrant], settings: Settings, on_failure: Callable[[Entrant, Failure], None]
) -> None:
    """Fills each row's samples. A row whose worker fails drops out, and the others go on."""
    running = list(entrants)

    def ask(entrant: Entrant, method: str, *arguments: float) -> list[float]:
        try:
            return entrant.worker.ask(method, *arguments, timeout=settings.timeout)
        except Failure as failure:
            running.remove(entrant)
            on_failure(entrant, failure)
            return []
        finally:
            time.sleep(_SETTLE_S)

    for entrant in entrants:
        ask(entrant, "warm_up")
    load = _ForeignLoad([entrant.worker for entrant in entrants])
    end = time.monotonic() + _SECONDS_A_PATH * len(running)
    for done in range(_MOST_ROUNDS):
        out_of_time = done >= _FEWEST_ROUNDS and time.monotonic() > end
        if not running or out_of_time or (done >= _USUAL_ROUNDS and _precise(running, done)):
            break
        shift = done % len(running)  # so that no path is always first
        for entrant in running[shift:] + running[:shift]:
            entrant.row.samples_ms.append(ask(entrant, "time_round", ROUND_S))
    foreign = load.cores()
    for entrant in running:
        _conclude(entrant.row, foreign, settings)


def compare_with_eager(rows: Sequence[RunResult]) -> None:
    eager = next((row for row in rows if row.path == "eager" and row.latency_ms), None)
    for row in rows:
        if row is eager or row.latency_ms is None:
            continue
        if row.status == "wrong":
            row.missing["versus_eager"] = "a wrong answer is not ranked"
        elif eager is None or eager.latency_ms is None:
            row.missing["versus_eager"] = "eager was not timed"
        else:
            row.speedup = stats.speedup(row.samples_ms, eager.samples_ms, bool(row.interleaved))
            row.versus_eager = stats.verdict(row.speedup)
            if row.versus_eager == "faster" and row.compile_s:
                saved_ms = row.latency_ms.median * (row.speedup.median - 1)
                row.payback_calls = math.ceil(1000 * row.compile_s / saved_ms)
            else:
                row.missing["payback_calls"] = "it is not faster than eager"


def _conclude(row: RunResult, foreign_cores: float, settings: Settings) -> None:
    if sum(map(bool, row.samples_ms)) < 3:
        row.missing["latency_ms"] = "it kept compiling while the clock ran"
        return
    row.latency_ms = stats.latency(row.samples_ms)
    needed = settings.threads if row.device == "cpu" else 1
    spare = max(0, len(machine.allowed_cpus()) - needed)
    if foreign_cores > spare + _TOLERATED_FOREIGN_CORES:
        row.warnings.append(
            f"disturbed: other processes kept {foreign_cores:.1f} cores busy during timing"
        )


def _precise(entrants: Sequence[Entrant], done: int) -> bool:
    """Whether each path's speed relative to the first is pinned down. Asked every few rounds."""
    timed = [entrant.row.samples_ms for entrant in entrants if any(entrant.row.samples_ms)]
    if done % 4 or not timed:
        return False
    if len(timed) == 1:
        intervals = [stats.latency(timed[0])]
    else:
        intervals = [stats.speedup(rounds, timed[0], paired=True) for rounds in timed[1:]]
    return all(i.high - i.low <= 2 * _PRECISE_WITHIN * i.median for i in intervals)


class _ForeignLoad:
    """CPU time that went to anything but us, a hypervisor's other guests included."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._started, self._before = time.monotonic(), self._foreign_seconds()

    def cores(self) -> float:
        return (self._foreign_seconds() - self._before) / (time.monotonic() - self._started)

    def _foreign_seconds(self) -> float:
        cpus = set(machine.allowed_cpus())
        busy = sum(
            times.user + times.nice + times.system + getattr(times, "steal", 0.0)
            for cpu, times in enumerate(psutil.cpu_times(percpu=True))
            if cpu in cpus
        )
        return busy - time.process_time() - sum(worker.cpu_seconds() for worker in self._workers)
