"""The host's time in a compiled call: guards, Python around the graphs, and the graphs."""

import contextlib
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

import torch
from torch._inductor.output_code import CompiledFxGraph

from crosspath.base.errors import NotMeasured
from crosspath.capture.internals.patching import wrapped

_SECONDS, _FEWEST_PAIRS, _MOST_PAIRS = 0.15, 3, 100


class HostSeconds(NamedTuple):
    guards: float
    python: float
    graphs: float


@contextlib.contextmanager
def timing_graphs() -> Iterator[list[float]]:
    """Gives the seconds that the host spends in each of Inductor's graphs that runs."""
    spent: list[float] = []

    def timed(original: Any, *args: Any) -> Any:
        start = time.perf_counter()
        try:
            return original(*args)
        finally:
            spent.append(time.perf_counter() - start)

    with wrapped(CompiledFxGraph, "__call__", timed):
        yield spent


def host_seconds(ready: Callable[[], Callable[[], object]]) -> HostSeconds:
    """`ready` gives a call that does not wait. The guards' time is what skipping them saves."""
    checked, skipped = list[tuple[float, float]](), list[tuple[float, float]]()
    end = time.perf_counter() + _SECONDS
    with timing_graphs() as graphs:

        def outside_and_inside(skips_guards: bool) -> tuple[float, float]:
            call = ready()
            with torch.compiler.set_stance(skip_guard_eval_unsafe=skips_guards):
                graphs.clear()
                start = time.perf_counter()
                call()
                whole = time.perf_counter() - start
            if not graphs:
                raise NotMeasured("a call runs no graph of Inductor's by itself")
            return whole - sum(graphs), sum(graphs)

        while len(checked) < _FEWEST_PAIRS or (
            len(checked) < _MOST_PAIRS and time.perf_counter() < end
        ):
            checked.append(outside_and_inside(False))
            skipped.append(outside_and_inside(True))
    guards = max(0.0, median(a[0] - b[0] for a, b in zip(checked, skipped, strict=True)))
    outside, inside = (median(times) for times in zip(*checked, strict=True))
    return HostSeconds(guards, outside - guards, inside)
