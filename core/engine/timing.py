"""Times paths in rounds, one path at a time, while the others sleep."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from crosspath.base import stats
from crosspath.base.notices import notice
from crosspath.engine.calibration import Calibration
from crosspath.engine.jobs import Job
from crosspath.records.measurements import Timing
from crosspath.records.row import PassResult
from crosspath.runtime import machine
from crosspath.runtime.protocol import Failure, Request
from crosspath.runtime.requests import TimeBackToBack, TimeRound, WarmUp

_ROUND_S, _LONGEST_WARM_UP_S = 0.02, 0.5
# OpenMP's threads spin for about 11 ms after their last work.
_SETTLE_S = 0.012
_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 5, 12, 60
_PRECISE_WITHIN = 0.025
# The one wait is shared among this many calls, or as many as fill a burst's time.
_BURSTS, _BURST_MS, _FEWEST_IN_A_BURST, _MOST_IN_A_BURST = 7, 30, 3, 200
TOLERATED_FOREIGN_CORES = 0.2
_RETRIES, _LISTENING_S = 1, 0.2


def time_in_rounds(
    jobs: Sequence[Job[Any]], seconds_each: float, step: int | None = None
) -> dict[Job[Any], PassResult[Timing]]:
    """A job that fails is dropped, and the others go on. Timing that was disturbed is redone."""
    if jobs:
        seconds_each = jobs[0].session.settings.seconds or seconds_each
    timed = _time_once(jobs, seconds_each, step)
    for _ in range(_RETRIES):
        if not any(record.notices for record in timed.values()) or not _is_quiet(timed):
            break
        timed = _time_once(list(timed), seconds_each, step)
    return timed


def _is_quiet(jobs: Collection[Job[Any]]) -> bool:
    """Timing again is of no use while the other work goes on."""
    load = _ForeignLoad(jobs)
    time.sleep(_LISTENING_S)
    return not any(_crowds(load.cores(), job) for job in jobs)


def _crowds(foreign_cores: float, job: Job[Any]) -> bool:
    # A worker on the CPU is pinned, so it cannot move to an idle core. One that feeds a GPU can.
    spare = len(machine.allowed_cpus()) - 1 if job.case.on_gpu else 0
    return foreign_cores > spare + TOLERATED_FOREIGN_CORES


def _most_threads(jobs: Iterable[Job[Any]]) -> int:
    return max((job.case.threads for job in jobs), default=1)


def _time_once(
    jobs: Sequence[Job[Any]], seconds_each: float, step: int | None
) -> dict[Job[Any], PassResult[Timing]]:
    timed = {job: Timing() for job in jobs}

    def ask(job: Job[Any], request: Request[Any]) -> Any:
        try:
            return job.ask(request)
        except Failure as failure:
            del timed[job]
            job.drop(failure)
        finally:
            time.sleep(_SETTLE_S)

    # Before the warm-up, because BLAS's threads spin for a while once they are loaded.
    threads = _most_threads(jobs)
    calibration, fixed_work = Calibration(machine.allowed_cpus()[:threads]), defaultdict(list)
    for job in jobs:
        ask(job, WarmUp(min(seconds_each / 3, _LONGEST_WARM_UP_S), step))
    load = _ForeignLoad(timed)
    end = time.monotonic() + seconds_each * len(timed)
    for done in range(_MOST_ROUNDS):
        out_of_time = done >= _FEWEST_ROUNDS and time.monotonic() > end
        if not timed or out_of_time or (done >= _USUAL_ROUNDS and _precise(timed.values(), done)):
            break
        order, shift = list(timed.items()), done % len(timed)  # so that no path is always first
        for job, record in order[shift:] + order[:shift]:
            record.samples_ms.append(ask(job, TimeRound(_ROUND_S, step)))
        if step is None:
            started = time.monotonic()
            for name, milliseconds in calibration.measure().items():
                fixed_work[name].append(milliseconds)
            end += time.monotonic() - started
    foreign, results = load.cores(), {job: PassResult(timing) for job, timing in timed.items()}
    for job, timing in timed.items():
        timing.latency_ms = stats.latency_if_steady(timing.samples_ms)
        timing.calibration_ms = dict(fixed_work)
        if _crowds(foreign, job):
            results[job].notices.append(notice("disturbed", cores=foreign))
        elif timing.latency_ms and not stats.is_steady(timing.latency_ms):
            results[job].notices.append(notice("unsteady"))
    if step is None:
        for job, why in _time_back_to_back(timed).items():
            results[job].missing["back_to_back_ms"] = why
    return results


def _time_back_to_back(timed: dict[Job[Any], Timing]) -> dict[Job[Any], str]:
    """Returns why, for those that it could not time. On the CPU there is nothing to overlap."""
    untimed: dict[Job[Any], str] = {}
    bursts: dict[Job[Any], list[list[float]]] = {
        job: [] for job, record in timed.items() if job.case.on_gpu and record.latency_ms
    }
    for job in [*bursts] * _BURSTS:
        record = timed[job]
        if job in untimed or not record.latency_ms:
            continue
        calls = round(_BURST_MS / record.latency_ms.median)
        try:
            took = job.ask(TimeBackToBack(min(max(calls, _FEWEST_IN_A_BURST), _MOST_IN_A_BURST)))
        except Failure as failure:
            took = f"measuring it failed: {failure.reason}"
        if isinstance(took, str):
            untimed[job], record.back_to_back_ms = took, None
        else:
            bursts[job].append([took])
            record.back_to_back_ms = stats.latency_if_steady(bursts[job])
    return untimed


def _precise(records: Iterable[Timing], done: int) -> bool:
    """Whether each path's speed relative to the first is pinned down. Asked every few rounds."""
    timed = [record.samples_ms for record in records if any(record.samples_ms)]
    if done % 4 or not timed:
        return False
    ratios = (stats.speedup(rounds, timed[0], paired=True) for rounds in timed[1:])
    intervals = ratios if timed[1:] else [stats.latency(timed[0])]
    return all(i.high - i.low <= 2 * _PRECISE_WITHIN * i.median for i in intervals)


class _ForeignLoad:
    """CPU time that went to anything but us, a hypervisor's other agents included."""

    def __init__(self, jobs: Collection[Job[Any]]) -> None:
        self._workers = [job.worker for job in jobs if job.worker]
        pinned = None if any(job.case.on_gpu for job in jobs) else _most_threads(jobs)
        self._cpus = set(machine.allowed_cpus()[:pinned])
        self._started, self._before = time.monotonic(), self._foreign_seconds()

    def cores(self) -> float:
        return (self._foreign_seconds() - self._before) / (time.monotonic() - self._started)

    def _foreign_seconds(self) -> float:
        busy = machine.busy_seconds(self._cpus)
        return busy - time.process_time() - sum(worker.cpu_seconds() for worker in self._workers)
