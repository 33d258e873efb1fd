"""Times paths in rounds, one path at a time, while the others sleep."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import psutil

from crosspath import machine
from crosspath.measure import stats
from crosspath.measure.calibration import Calibration
from crosspath.measure.plans import Plan
from crosspath.settings import Settings
from crosspath.workers.messages import Failure
from crosspath.workers.worker import Worker

_ROUND_S = 0.02
# OpenMP's threads spin for about 11 ms after their last work.
_SETTLE_S = 0.012
_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 5, 12, 60
_PRECISE_WITHIN = 0.025
_TOLERATED_FOREIGN_CORES = 0.2


@dataclass(eq=False)
class Runner:
    worker: Worker
    # Each round's milliseconds are added here.
    samples: list[list[float]]
    on_failure: Callable[[Failure], None]
    # If given, the time of the calibration work after each round is added here.
    calibration: dict[str, list[float]] | None = None


def time_in_rounds(
    runners: Sequence[Runner], settings: Settings, plan: Plan, seconds_each: float, *which: int
) -> str | None:
    """A runner that fails drops out, and the others go on. Returns a warning if disturbed."""
    running = list(runners)

    def ask(runner: Runner, method: str, *arguments: float) -> list[float]:
        try:
            return runner.worker.ask(method, *arguments, *which, timeout=settings.timeout)
        except Failure as failure:
            running.remove(runner)
            runner.on_failure(failure)
            return []
        finally:
            time.sleep(_SETTLE_S)

    # Before the warm-up, because BLAS's threads spin for a while once they are loaded.
    calibration = Calibration(machine.allowed_cpus()[: settings.threads])
    for runner in runners:
        ask(runner, "warm_up")
    if not running:
        return None
    load = _ForeignLoad([runner.worker for runner in running])
    end = time.monotonic() + seconds_each * len(running)
    for done in range(_MOST_ROUNDS):
        out_of_time = done >= _FEWEST_ROUNDS and time.monotonic() > end
        if not running or out_of_time or (done >= _USUAL_ROUNDS and _precise(running, done)):
            break
        shift = done % len(running)  # so that no path is always first
        for runner in running[shift:] + running[:shift]:
            runner.samples.append(ask(runner, "time_round", _ROUND_S))
        if records := [r.calibration for r in running if r.calibration is not None]:
            started = time.monotonic()
            for (name, milliseconds), record in product(calibration.measure().items(), records):
                record.setdefault(name, []).append(milliseconds)
            end += time.monotonic() - started
    foreign = load.cores()
    spare = max(0, len(machine.allowed_cpus()) - (1 if plan.on_gpu else settings.threads))
    if foreign > spare + _TOLERATED_FOREIGN_CORES:
        return f"disturbed: other processes kept {foreign:.1f} cores busy during timing"
    return None


def _precise(runners: Sequence[Runner], done: int) -> bool:
    """Whether each path's speed relative to the first is pinned down. Asked every few rounds."""
    timed = [runner.samples for runner in runners if any(runner.samples)]
    if done % 4 or not timed:
        return False
    ratios = (stats.speedup(rounds, timed[0], paired=True) for rounds in timed[1:])
    intervals = ratios if timed[1:] else [stats.latency(timed[0])]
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
