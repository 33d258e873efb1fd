"""The time of each of XLA's thunks on the CPU, from JAX's profiler."""

import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import jax

from crosspath.capture.kernels.op_profiler import repeated


def thunk_times(call: Callable[[], object]) -> dict[str, float]:
    """Median milliseconds, by the name of the instruction."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    times: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        with jax.profiler.trace(folder, profiler_options=options):
            repeated(call)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        for line in (line for plane in profile.planes for line in plane.lines):
            for event in line.events:
                if dict(event.stats).get("hlo_op") == event.name:
                    times[event.name].append(event.duration_ns / 1e6)
    return {name: median(each) for name, each in times.items()}
