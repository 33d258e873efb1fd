"""Fixed work, timed between rounds, by which `diff` tells a slower machine from a slower model.

It runs in the parent process and uses no torch, so neither the model nor a compiler can change it,
and it adds nothing to a worker's memory.
"""

import contextlib
import os
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median

_REPEATS = 7
_WAKING_S = 0.01
# Small enough that BLAS keeps each matmul on one thread.
_MATRICES = (8, 48, 48)
_BEYOND_A_CORES_CACHE = 1 << 22


class Calibration:
    """Three kinds of work, since a busy neighbour slows each by another amount."""

    def __init__(self, cpus: Sequence[int]) -> None:
        import numpy as np

        self._cpus = cpus
        left, right, result = np.ones((3, *_MATRICES), np.float32)
        source, sink = np.ones((2, _BEYOND_A_CORES_CACHE), np.uint8)
        self._work: dict[str, Callable[[], object]] = {
            "python": lambda: sum(len(str(number)) for number in range(2000)),
            "matmul": lambda: [np.matmul(left, right, out=result) for _ in range(8)],
            "memory": partial(np.copyto, sink, source),
        }

    def measure(self) -> dict[str, float]:
        """Milliseconds for each kind."""
        with _on(self._cpus):
            # A core that has just slept runs a tight loop up to a fifth slower for a while.
            awake = time.perf_counter() + _WAKING_S
            while time.perf_counter() < awake:
                self._work["matmul"]()
            return {name: _milliseconds(work) for name, work in self._work.items()}


def _milliseconds(work: Callable[[], object]) -> float:
    work()
    return 1000 * median(timeit.repeat(work, repeat=_REPEATS, number=1))


@contextlib.contextmanager
def _on(cpus: Sequence[int]) -> Iterator[None]:
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
