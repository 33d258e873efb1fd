"""ONNX Runtime's profile: which nodes ran, on what shapes, and for how long."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from crosspath.capture.kernels.launches import PROFILED_CALLS, by_the_clock, span_finder
from crosspath.capture.kernels.op_profiler import repeated

CPU_PROVIDER = "CPUExecutionProvider"
_MOST_AXES = 8


class Form(NamedTuple):
    dtype: str
    shape: list[int]

    @property
    def size(self) -> int:
        digits = re.search(r"\d+", self.dtype)
        bits = int(digits[0]) if digits else {"float": 32, "double": 64}.get(self.dtype, 8)
        return math.prod(self.shape) * bits // 8


@dataclass(frozen=True)
class Ran:
    name: str
    op: str
    provider: str
    # None on a GPU, where the profile has only the time that the host took to ask for it.
    milliseconds: float | None
    inputs: list[Form]
    outputs: list[Form]
    # When the host was in it, in microseconds of the profile.
    spans: list[tuple[int, int]]

    @property
    def computes_sizes(self) -> bool:
        """On any device, ONNX Runtime keeps arithmetic on dynamic shapes on the CPU."""
        forms = (*self.inputs, *self.outputs)
        return all(x.dtype == "int64" and math.prod(x.shape) <= _MOST_AXES for x in forms)


def profile_nodes(session: Any, call: Callable[[], object]) -> list[Ran]:
    """It ends the session's profiling."""
    calls = len(repeated(call))
    return read_profile(Path(session.end_profiling()), calls)


def profile_nodes_on_cuda(session: Any, call: Callable[[], object]) -> list[Ran]:
    """Its own profiler has no time of the GPU's, so torch's watches the same calls."""
    call()  # the first searches for algorithms
    seen = by_the_clock(lambda: [call() for _ in range(PROFILED_CALLS)])
    start_ns, calls = session.get_profiling_start_time_ns(), PROFILED_CALLS + 1
    ran = read_profile(Path(session.end_profiling()), calls)
    moments = [((asked_ns - start_ns) / 1000, ms) for asked_ns, ms in seen]
    timed = with_gpu_times(ran, moments, calls) if moments else None
    return timed or ran


def read_profile(file: Path, calls: int) -> list[Ran]:
    """The nodes in the order in which they first ran, each with its time in a typical call."""
    events: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for event in json.loads(file.read_text()):
        if event["cat"] == "Node" and "provider" in event["args"]:
            events[event["name"].removesuffix("_kernel_time")].append(event)
    return [_ran(name, each, calls) for name, each in events.items()]


def _ran(name: str, events: list[dict[str, Any]], calls: int) -> Ran:
    args = events[0]["args"]
    milliseconds = median(event["dur"] for event in events) / 1000 * len(events) / calls
    return Ran(
        name,
        args["op_name"],
        args["provider"],
        milliseconds if args["provider"] == CPU_PROVIDER else None,
        _forms(args.get("input_type_shape", [])),
        _forms(args.get("output_type_shape", [])),
        [(event["ts"], event["ts"] + event["dur"]) for event in events],
    )


def with_gpu_times(
    ran: list[Ran], launches: Sequence[tuple[float, float]], calls: int
) -> list[Ran] | None:
    """Each launch is a moment of the profile with its milliseconds, and belongs to the node that
    the host was in. None if the two profilers' clocks disagree, which leaves some in no node."""
    runs = [(at, *span) for at, node in enumerate(ran) for span in node.spans]
    # The profile cuts a start and a length each to whole microseconds.
    run_at = span_finder([(start, end + 2, number) for number, (_, start, end) in enumerate(runs)])
    times = [0.0] * len(runs)
    for moment, milliseconds in launches:
        if (number := run_at(moment)) is None:
            return None
        times[number] += milliseconds
    by_node = defaultdict(list)
    for (at, *_), milliseconds in zip(runs, times, strict=True):
        by_node[at].append(milliseconds)
    return [
        replace(node, milliseconds=median(by_node[at]) * len(node.spans) / calls)
        if node.milliseconds is None
        else node
        for at, node in enumerate(ran)
    ]


def _forms(listed: list[dict[str, list[int]]]) -> list[Form]:
    return [Form(dtype.lower(), shape) for entry in listed for dtype, shape in entry.items()]
